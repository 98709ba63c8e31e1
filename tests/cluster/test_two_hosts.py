"""Both ways in, on two hosts that share nothing but S3 and MLflow."""

import json
import re
import shutil
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient
from running import Running, contents, press_ctrl_c, run, write_params

from pcb_models.inspection.bundle import Bundle

from .lab import SERVER, until
from .team import SECRET, SETTINGS, Rerun

pytestmark = pytest.mark.slow


def test_a_submitted_job_ends_with_a_champion_in_the_shared_registry(team):
    champion = MlflowClient().get_model_version_by_alias("pcb-defects", "champion")
    assert champion.tags["commit"] == team.commit
    tracked = MlflowClient().get_run(champion.run_id)
    assert tracked.info.run_name.startswith("yolo11n, 160 steps, seed 0, ")
    assert tracked.data.tags["mlflow.source.git.commit"] == team.commit
    [data] = tracked.inputs.dataset_inputs
    assert f"{data.dataset.digest}.dir" == champion.tags["data_hash"]
    assert "2 × (CPU ×1" in team.log
    for host in (team.lab.head, team.lab.second):
        disk = Path(host.disk())
        assert not (disk / "laptop").exists()
        assert len(list(disk.glob(".cache/pcb-trainer/data/*/train/*.bin"))) == 1


def test_a_second_clone_gets_the_data_the_bundle_and_the_champion(team, boards):
    clone = team.lab.folder / "clone"
    team.run("git", "clone", team.root, clone)
    team.run("dvc", "pull", root=clone)
    assert contents(clone / "data/images") == contents(boards / "images")
    assert contents(clone / "outputs/bundle") == contents(team.root / "outputs/bundle")
    arguments = ["data/images", "--reference", "data/references", "--json"]
    registry, bundle = (
        json.loads(team.run("pcb", "predict", model, *arguments, root=clone).output)
        for model in ("models:/pcb-defects@champion", "outputs/bundle")
    )
    assert [image["detections"] for image in registry] == [image["detections"] for image in bundle]
    assert any(image["verdict"] == "reject" for image in registry)


@pytest.mark.exhaustive
def test_dvc_repro_outlives_its_laptop_a_worker_and_mlflow(team):
    """The quick faults, all in one run."""
    rerun, lab = Rerun(team), team.lab
    with rerun.start() as first:
        step = rerun.wait_for_checkpoint()
        lab.mlflow.stop(grace=0)
        first.kill()
    rerun.wait_for_checkpoint(step + 20)  # with neither laptop nor MLflow
    lab.second.processes("ray::RayTrainWorker")[0].kill()
    lab.mlflow.start()
    with rerun.start("promote") as second:
        output = second.finish().output
    assert "picking up Ray job" in output
    assert int(re.search(r"resuming after step (\d+)", output)[1]) > step
    assert [job["status"] for job in rerun.jobs()] == ["SUCCEEDED"]
    rerun.assert_whole()
    assert (
        Bundle.read(rerun.root / "release").identity
        == Bundle.read(team.root / "outputs/bundle").identity
    )


def test_no_secret_reaches_an_upload_a_log_or_mlflow(team):
    jobs, client = team.ray("/api/jobs/"), MlflowClient()
    logs = [team.ray(f"/api/jobs/{job['submission_id']}/logs") for job in jobs]
    runs = client.search_runs([found.experiment_id for found in client.search_experiments()])
    uploads = Path(team.lab.head.disk()).glob("ray/session_2*/runtime_resources/**/*")
    files = [file.read_bytes() for file in uploads if file.is_file()]
    assert any(b"stages:" in file for file in files)
    everything = str([jobs, logs, runs, client.search_model_versions(), files])
    assert [key for key in (SECRET, *team.lab.keys.values()) if key in everything] == []


def test_every_service_asks_for_credentials(team):
    for url in (
        f"{team.variables['RAY_ADDRESS']}/api/jobs/",
        f"http://{SERVER}:5000/api/2.0/mlflow/experiments/get?experiment_id=0",
        f"http://{SERVER}:8333/pcb/",
        "http://127.0.0.1:8335/buckets/pcb/pcb/",
    ):
        assert requests.get(url, timeout=30).status_code in (401, 403), url


@pytest.mark.exhaustive
def test_ctrl_c_stops_the_job_and_a_stopped_job_is_no_success(team):
    rerun = Rerun(team, steps=5000)
    with rerun.start() as process:
        rerun.wait_for_checkpoint()
        press_ctrl_c(process.process)
        assert process.finish(status=None).status != 0
    until(lambda: rerun.jobs()[-1]["status"] == "STOPPED", "the job to stop")
    until(lambda: not team.lab.second.processes("ray::RayTrainWorker"), "the workers to end")
    assert rerun.tracked()[0].info.status == "KILLED"

    with rerun.start() as process:
        process.wait_for("resuming after step")
        team.run("ray", "job", "stop", rerun.jobs()[-1]["submission_id"])
        assert "was stopped" in process.finish(status=255).errors[-1]
    assert not (rerun.root / "outputs/trained").exists()


@pytest.mark.exhaustive
def test_more_workers_than_the_cluster_can_have(team):
    with Rerun(team, workers=5).start() as process:
        errors = process.finish(status=255).errors
    assert errors[0] == "error: train.workers is 5, but the cluster can have at most 2 cores"


def test_the_doctor_names_what_to_fix(team):
    healthy = team.run("pcb", "doctor").output
    assert {"ok  bucket on host2", "ok  bucket on host3", "ok  MLflow on host2", "ok  Ray"} <= {
        line.partition(":")[0] for line in healthy.splitlines()
    }
    wrong = dict.fromkeys(
        ("AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "RAY_AUTH_TOKEN"), "x"
    )
    sick = run(team.root, "pcb", "doctor", env=team.variables | wrong, status=1)
    assert re.findall(r"^FIX (.*?):", sick.output, re.M) == [
        "MLflow",
        "DVC remote",
        "bucket",
        "Ray",
    ]
    assert len(sick.errors) == 1


@pytest.mark.exhaustive
def test_a_search_runs_on_the_cluster(team):
    rerun = Rerun(team)
    write_params(rerun.root, SETTINGS | {"train.steps": 40})
    shutil.rmtree(rerun.root / "outputs/prepared")
    with Running(rerun.root, "pcb", "tune", "augment.copies=0,2", env=rerun.variables) as process:
        output = process.finish().output
    assert "submitted Ray job pcb-tune" in output
    assert len(rerun.tracked()) == 4
