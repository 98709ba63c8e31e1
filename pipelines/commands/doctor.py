"""`pcb doctor`."""

import os
import socket
import subprocess
import uuid
from collections.abc import Callable

import torch
from pydantic import BaseModel

from pcb_models.errors import InputError
from pcb_models.training.hardware import Hardware
from pipelines.messages import is_for_users, without_passwords
from pipelines.params import load_params, read_yaml
from pipelines.services import on_cluster
from pipelines.services.cluster import connected, on_each_node
from pipelines.services.storage import Bucket, Remote
from pipelines.services.tracking import probe_tracking
from pipelines.services.versioning import VersionedData, s3_remote, shared_secrets
from pipelines.training.dispatch import jobs_address
from pipelines.training.sites import OBJECTS, RUNS, Blob, public
from pipelines.workspace import Workspace

FAILED = "FIX "


class Checkup(BaseModel):
    workers: int
    remote: Remote | None


def doctor(workspace: Workspace) -> None:
    """This machine first; then the cluster, whose nodes have settings of their own."""
    lines = [
        _checked("GPUs", _gpus),
        _checked("MLflow", lambda: probe_tracking(workspace)),
        _checked("DVC remote", lambda: _dvc_remote(workspace)),
    ]
    try:
        remote = s3_remote(workspace)
        lines.append(_checked("bucket", lambda: _bucket(remote)))
        shared = public(remote)
    except InputError:
        shared = None
    print(*lines, sep="\n")
    checkup = Checkup(workers=load_params(workspace.params).train.workers, remote=shared)
    print(last := _checked("Ray", lambda: _ray(checkup)))
    if any(line.startswith(FAILED) for line in (*lines, last)):
        raise InputError(f"see the lines marked {FAILED.strip()}")


def _checked(name: str, check: Callable[[], str]) -> str:
    try:
        return f"ok  {name}: {without_passwords(check())}"
    except Exception as error:
        if not is_for_users(error):
            raise
        return f"{FAILED}{name}: {without_passwords(' '.join(str(error).split()))}"


def _gpus() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} × {Hardware.detect(gpu=True)}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if not hidden and subprocess.getoutput("nvidia-smi --list-gpus").startswith("GPU"):
        raise InputError(
            f"there is a GPU, but torch {torch.__version__} cannot use it: "
            "install torch's CUDA build, or a driver that is new enough for it"
        )
    return "none in use"


def _dvc_remote(workspace: Workspace) -> str:
    if secrets := shared_secrets(workspace):
        raise InputError(
            f".dvc/config holds {', '.join(secrets)}, and is committed and uploaded: "
            "move them with 'dvc remote modify --local'"
        )
    try:
        remote = s3_remote(workspace)
    except InputError:
        if on_cluster():
            raise
        return "none on S3, which only a cluster needs"
    data = VersionedData(workspace)
    if data.pointer.exists() and not data.is_sample():
        # DVC uploads a folder's listing after its files.
        listing = Blob(read_yaml(data.pointer)["outs"][0]["md5"], 0)
        if Bucket(remote, OBJECTS, patient=False).size(listing.key) is None:
            raise InputError(f"{remote['url']} lacks the data of data.dvc: dvc push data.dvc")
    return remote["url"]


def _bucket(remote: Remote) -> str:
    key = f"doctor/{uuid.uuid4()}"
    try:
        bucket = Bucket(remote, RUNS, patient=False)
        bucket.write(key, key.encode())
        whole = bucket.read(key) == key.encode() and key in bucket.names("doctor")
        bucket.delete(key)
    except InputError as error:
        raise InputError(
            f"{error}; check AWS_ENDPOINT_URL and the AWS credentials, and that the bucket exists"
        ) from None
    if not whole:
        raise InputError(f"{bucket.url} did not give back what was written; use another store")
    return f"can write, read, list and delete in {bucket.url}"


def _ray(checkup: Checkup) -> str:
    if address := jobs_address():
        from pipelines.services.ray_jobs import Jobs

        Jobs(address).run(f"doctor-{uuid.uuid4().hex[:8]}", check_cluster, checkup)
        return f"{address} runs jobs"
    check_cluster(checkup, None)
    return "it runs work"


def check_cluster(checkup: Checkup, _: Workspace | None) -> None:
    with connected() as cluster:
        cores, gpus = map(sum, zip(*cluster.nodes, strict=True))
        print(f"    {len(cluster.nodes)} nodes with {cores} cores and {gpus} GPUs")
        nodes = [] if cluster.private else on_each_node(_check_node, checkup.remote)
    lines = [line for node in nodes for line in node]
    for line in lines:
        print(line)
    if problem := cluster.lacks(checkup.workers):
        raise InputError(f"{problem}; lower it, or add nodes")
    if any(line.startswith(FAILED) for line in lines):
        raise InputError("set those variables where each node runs 'ray start'")


def _check_node(remote: Remote | None, head: bool) -> list[str]:
    def tracking() -> str:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise InputError("set MLFLOW_TRACKING_URI; 'pcb job' and live curves need it")
        return probe_tracking(Workspace())

    checks: dict[str, Callable[[], str]] = {"GPUs": _gpus}
    checks |= {"bucket": lambda: _bucket(remote)} if remote else {}
    checks |= {"MLflow": tracking} if head else {}
    return [_checked(f"{name} on {socket.gethostname()}", check) for name, check in checks.items()]
