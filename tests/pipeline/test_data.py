"""The sample, a team's own data, and that neither destroys the other."""

import shutil
import subprocess
import time

import boto3
import botocore.config
import botocore.exceptions
import pytest
from running import bundle_files, contents, free_ports, run

from pcb_models.errors import InputError
from pipelines.commands.workspaces import init, provide_data
from pipelines.params import Params, Promote
from pipelines.services.registry import Registry
from pipelines.services.tracking import connect
from pipelines.services.versioning import VersionedData
from pipelines.stages import promote, register
from pipelines.training.sites import InRemote
from pipelines.workspace import Workspace


def test_the_sample_never_replaces_a_teams_data(tmp_path, boards):
    workspace, pointer = Workspace.at(tmp_path / "w"), tmp_path / "w/data.dvc"
    init(workspace.root, None)
    versioned, sample_pointer = VersionedData(workspace), pointer.read_text()
    assert versioned.is_sample()

    # A user's own `dvc add` keeps the file's meta section, but the mark no longer holds.
    (workspace.data / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="changes that DVC has not stored"):
        provide_data(workspace, boards)
    run(workspace.root, "dvc", "add", "data")
    assert not versioned.is_sample()

    provide_data(workspace, boards)
    team_pointer = pointer.read_text()
    assert "generated_sample" not in team_pointer

    pointer.write_text(sample_pointer)  # as `git checkout` of an older commit would
    provide_data(workspace, None)
    assert pointer.read_text() == sample_pointer
    assert len(contents(workspace.data / "references")) == 80

    pointer.write_text(team_pointer)
    provide_data(workspace, None)
    assert contents(workspace.data / "images") == contents(boards / "images")

    for folder in (workspace.data, workspace.root / ".dvc/cache"):
        shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"your team's data.*remote"):
        provide_data(workspace, None)
    assert pointer.read_text() == team_pointer
    assert not workspace.data.exists()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A real S3 server with the bucket `team`; the environment points to it."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not installed")
    names = [
        f"-{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(8), strict=True))
    settings = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "only-for-this-test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "s3").mkdir()
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port.iceberg=0 -master.telemetry=false"
    options += " -master.volumeSizeLimitMB=64 -volume.max=0 -master.raftHashicorp"
    command = [
        "weed",
        "server",
        f"-dir={tmp_path}/s3",
        *options.split(),
        *(f"{k}={v}" for k, v in ports.items()),
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            client = boto3.client("s3", config=botocore.config.Config(retries={"max_attempts": 0}))
            for _ in range(120):
                try:
                    client.create_bucket(Bucket="team")
                    break
                except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                    time.sleep(0.5)
            yield client, settings
        finally:
            server.kill()


def test_a_teams_data_and_models_live_in_s3(workspace, bucket, boards):
    client, settings = bucket
    run(workspace, "dvc", "remote", "add", "--default", "team", "s3://team/dvc")
    run(workspace, "dvc", "push", "data.dvc", env=settings)
    for folder in ("data", ".dvc/cache", "release"):
        shutil.rmtree(workspace / folder)
    here, params = Workspace(), Params(promote=Promote(min_ap50=0))
    provide_data(here, None)
    assert contents(here.data / "images") == contents(boards / "images")

    (workspace / "mlflow.db").unlink()
    connect(here).create_experiment("pcb-defects", "s3://team/mlflow")
    register.run(here, params)
    promote.run(here, params)
    assert Registry(here, "pcb-defects").with_alias("champion").source.startswith("s3://team/")
    stored = client.list_objects_v2(Bucket="team", Prefix="mlflow")["Contents"]
    assert any(entry["Key"].endswith("model.onnx") for entry in stored)
    assert bundle_files(here.release) == contents(here.bundle)


def test_a_node_fetches_shards_by_hash_once_and_refuses_a_damaged_one(
    workspace, bucket, monkeypatch
):
    client, _ = bucket
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace / "node"))
    prepared, remote = Workspace().prepared, {"url": "s3://team/dvc", "secret_access_key": None}
    site = InRemote.publish(prepared, remote)
    assert site.remote == {"url": "s3://team/dvc"}
    shard = site.files["train/pixels-0000.bin"]
    assert (workspace / ".dvc/cache/files/md5" / shard.key).stat().st_size == shard.size
    assert not list(site.fetch(pixels=False).rglob("*.bin"))

    place = {"Bucket": "team", "Key": f"dvc/files/md5/{shard.key}"}
    client.put_object(**place, Body=bytes(shard.size))
    with pytest.raises(InputError, match=f"{shard.key}: damaged"):
        site.fetch()
    client.delete_object(**place)
    cached = InRemote.publish(prepared, remote).fetch()
    client.delete_object(**place)
    assert site.fetch() == cached
    assert contents(cached / "train") == contents(prepared / "train")
