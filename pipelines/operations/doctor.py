"""`pcb doctor`: checks this machine, and then the cluster, whose nodes have their own settings."""

import os
import socket
import subprocess
import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from pydantic import BaseModel

from pcb_models.errors import InputError, log
from pcb_models.training.hardware import Hardware, gpu_problem
from pipelines.messages import is_user_error, without_passwords
from pipelines.params import load_params
from pipelines.services import on_cluster
from pipelines.services.mlflow.tracking import probe_tracking
from pipelines.services.ray.cluster import connect_cluster, on_each_node
from pipelines.services.ray.jobs import JobClient
from pipelines.services.storage.stores import BucketStore, Remote, without_secrets
from pipelines.services.storage.versioning import (
    VersionedData,
    committed_secrets,
    s3_remote,
    with_own_options,
)
from pipelines.training.launch import jobs_address
from pipelines.training.sites import OBJECTS, RUNS, Blob
from pipelines.workspace import Workspace


class Finding(NamedTuple):
    name: str
    ok: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok ' if self.ok else 'FIX'} {self.name}: {without_passwords(self.detail)}"


class ClusterNeeds(BaseModel):
    workers: int
    remote: Remote | None


def run_doctor(workspace: Workspace) -> None:
    try:
        remote = s3_remote(workspace)
    except InputError:  # the check of the DVC remote says whether that matters
        remote = None
    workers = load_params(workspace.params).train.workers
    needs = ClusterNeeds(workers=workers, remote=without_secrets(remote) if remote else None)
    checks: dict[str, Callable[[], str]] = {
        "GPUs": _check_gpus,
        "MLflow": partial(probe_tracking, workspace),
        "DVC remote": partial(_check_remote, workspace, remote),
    }
    if remote:
        checks["bucket"] = partial(_check_bucket, remote)
    checks["Ray"] = partial(_check_ray, needs)
    findings = []
    for name, check in checks.items():
        findings.append(_run_check(name, check))
        log.info(findings[-1])
    if not all(finding.ok for finding in findings):
        raise InputError("see the lines marked FIX")


def _run_check(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except Exception as error:
        if not is_user_error(error):
            raise
        return Finding(name, False, " ".join(str(error).split()))


def _check_gpus() -> str:
    if not (problem := gpu_problem()):
        return f"{torch.cuda.device_count()} × {Hardware.detect(gpu=True)}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if not hidden and subprocess.getoutput("nvidia-smi --list-gpus").startswith("GPU"):
        raise InputError(f"there is a GPU, but {problem}")
    return "none in use"


def _check_remote(workspace: Workspace, remote: Remote | None) -> str:
    if secrets := committed_secrets(workspace):
        raise InputError(
            f".dvc/config holds {', '.join(secrets)}, and is committed and uploaded: "
            "move them with 'dvc remote modify --local'"
        )
    if not (remote or on_cluster()):
        return "none on S3, which only a cluster needs"
    remote, data = remote or s3_remote(workspace), VersionedData(workspace)
    if data.pointer.exists() and not data.is_sample():
        listing = Blob(data.md5(), 0)  # DVC uploads a folder's listing after its files
        if BucketStore(remote, OBJECTS, wait=False).size(listing.key) is None:
            raise InputError(f"{remote['url']} lacks the data of data.dvc: dvc push data.dvc")
    return remote["url"]


def _check_bucket(remote: Remote) -> str:
    key = f"doctor/{uuid.uuid4()}"
    try:
        bucket = BucketStore(remote, RUNS, wait=False)
        bucket.write(key, key.encode())
        consistent = bucket.read(key) == key.encode() and key in bucket.keys("doctor")
        bucket.delete(key)
    except InputError as error:
        raise InputError(
            f"{error}; check AWS_ENDPOINT_URL and the AWS credentials, and that the bucket exists"
        ) from error
    if not consistent:
        raise InputError(f"{bucket.url} did not give back what was written; use another store")
    return f"can write, read, list and delete in {bucket.url}"


def _check_ray(needs: ClusterNeeds) -> str:
    if address := jobs_address():
        JobClient(address).run(f"doctor-{uuid.uuid4().hex[:8]}", check_cluster, needs)
        return f"{address} runs jobs"
    check_cluster(needs, None)
    return "it runs work"


def check_cluster(needs: ClusterNeeds, _: Workspace | None) -> None:
    with connect_cluster(needs.workers) as cluster:
        cores, gpus = map(sum, zip(*cluster.nodes, strict=True))
        log.info("    %d nodes with %d cores and %d GPUs", len(cluster.nodes), cores, gpus)
        by_node = [] if cluster.private else on_each_node(partial(_check_node, needs.remote))
    findings = [finding for node in by_node for finding in node]
    for finding in findings:
        log.info(finding)
    if problem := cluster.shortage(needs.workers):
        raise InputError(f"{problem}; lower it, or add nodes")
    if cluster.autoscales and not cluster.has_gpus:
        raise InputError("the autoscaler can add no GPU, so training would run on CPUs")
    if not all(finding.ok for finding in findings):
        raise InputError("set those variables where each node runs 'ray start'")


def _check_node(remote: Remote | None, is_head: bool) -> list[Finding]:
    def check_tracking() -> str:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise InputError("set MLFLOW_TRACKING_URI; 'pcb job' and live curves need it")
        return probe_tracking(Workspace())

    checks: dict[str, Callable[[], str]] = {"GPUs": _check_gpus}
    if remote:
        checks["bucket"] = partial(_check_bucket, with_own_options(remote))
    if is_head:
        checks["MLflow"] = check_tracking
    return [_run_check(f"{name} on {socket.gethostname()}", f) for name, f in checks.items()]
