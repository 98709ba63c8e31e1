"""What a run decides about its cluster and its services."""

import socket
from types import SimpleNamespace

import pytest
import torch
from mlflow import MlflowClient

from infra.services import POSTGRES_PORT
from pcb_models.errors import InputError
from pcb_models.training.hardware import Hardware, gpu_problem
from pipelines.services.mlflow.tracking import TrackedRun, check_artifact_location
from pipelines.services.ray import train, watchdog
from pipelines.services.ray.cluster import Cluster, Resources
from pipelines.services.ray.watchdog import Heartbeat, Watchdog
from pipelines.workspace import Workspace


def test_eight_gpus_beside_four_cores_have_eight_workers():
    node = Resources(4, 8)
    cluster = Cluster([node], node, private=False)
    assert (cluster.threads(8), cluster.room([node], 1), cluster.reserved_cores(1)) == (1, 8, 0)


@pytest.mark.parametrize(
    ("has_driver", "capability", "problem"),
    [
        (False, (9, 0), "driver for CUDA 13.0"),
        (True, (7, 0), "no code for the V100"),
        (True, (8, 9), None),
    ],
)
def test_a_gpu_that_torch_cannot_run_is_named(monkeypatch, caplog, has_driver, capability, problem):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {
        "is_available": has_driver,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "get_device_capability": capability,
        "get_device_name": "V100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if problem is None:
        assert gpu_problem() is None
    else:
        assert Hardware.detect(gpu=True).device.type == "cpu"
        assert problem in caplog.text


def test_only_starts_that_get_no_further_and_take_in_no_node_count():
    dog = Watchdog()
    for workers in range(1, 20):
        dog.started(workers)
    for step in range(10, 200, 10):
        dog.started(2)
        dog.reached(step)
    for _ in range(4):
        dog.start_failed("a worker died")
    with pytest.raises(InputError, match="failed 5 times at one place: a worker died"):
        dog.start_failed("a worker died")


def test_a_rank_that_keeps_the_others_waiting_is_named(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watchdog, "time", clock)
    dog = Watchdog()

    def hear_for_an_hour(*counts):
        for _ in range(36):
            clock.now += 100
            for rank, count in enumerate(counts):
                dog.heard(Heartbeat(rank, f"host{rank}", count))

    dog.started(3)
    hear_for_an_hour(1, 0, 1)  # one is fetching its data
    dog.reached(10)
    hear_for_an_hour(50, 50, 50)  # all are in a long validation
    with pytest.raises(InputError, match=r"waited 300 s for rank 1 on host1;"):
        hear_for_an_hour(61, 60, 61)


def test_ranks_can_meet_at_an_ipv6_address(monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    monkeypatch.setattr(train.ray.util, "get_node_ip_address", lambda: "::1")
    address = train._open_port()
    with train._listeners.pop(), socket.create_connection(address):
        assert address[0] == "::1"


def test_a_shared_database_must_say_where_models_go(lab, monkeypatch):
    address = f"mlflow:{lab.keys['PGPASSWORD']}@127.0.0.1:{POSTGRES_PORT}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql://{address}/mlflow")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "direct")
    with pytest.raises(InputError, match="mlflow experiments create -n direct"):
        check_artifact_location(Workspace())
    MlflowClient().create_experiment("direct", "s3://pcb/direct")
    assert TrackedRun(Workspace(), "d4", "run").artifact_uri.startswith("s3://pcb/direct/")
