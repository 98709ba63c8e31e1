"""Every run finishes, with the weights of the undisturbed one. `make test-faults` runs these."""

import re
import time

import pytest

from .lab import until
from .team import Rerun

pytestmark = pytest.mark.exhaustive

WORKER, DRIVER = "ray::RayTrainWorker", "pipelines execute"


def resumed_at(output):
    return [int(step) for step in re.findall(r"resuming after step (\d+)", output)]


def kill(processes):
    assert processes
    for process in processes:
        process.kill()


def test_the_driver_is_killed_and_the_newest_checkpoint_is_damaged(team):
    rerun, lab = Rerun(team), team.lab
    with rerun.start() as process:
        rerun.wait_for_checkpoint(30)
        kill(lab.head.processes(DRIVER))
        until(lambda: not lab.head.processes(WORKER) + lab.second.processes(WORKER), "their end")
        *_, before, newest = rerun.checkpoints()
        content = bytearray(rerun.store.read(newest))
        content[-5] ^= 1
        rerun.store.write(newest, content)
        output = process.finish().output
    assert f"{newest} is damaged; falling back" in output
    assert f"/{resumed_at(output)[0]:09}-" in before
    assert [job["status"] for job in rerun.jobs()] == ["FAILED", "SUCCEEDED"]
    rerun.assert_whole()


@pytest.mark.parametrize("victim", [WORKER, DRIVER])
def test_a_kill_in_the_middle_of_a_checkpoint(team, victim):
    rerun, lab = Rerun(team), team.lab
    with rerun.start() as process:
        step = rerun.wait_for_checkpoint()
        with lab.frozen(lab.s3):  # the next upload begins, and cannot end
            process.wait_for_step(step + 40)
            kill(lab.head.processes(victim) + lab.second.processes(victim))
        output = process.finish().output
    assert step <= resumed_at(output)[0] < step + 40
    assert "damaged" not in output
    rerun.assert_whole()


def test_s3_and_mlflow_stop_for_a_while(team):
    """Training goes on to its last step without either, and then waits five minutes."""
    rerun, lab = Rerun(team), team.lab
    lab.mlflow.stop(grace=0)
    with rerun.start() as process:
        rerun.wait_for_checkpoint()
        lab.s3.stop(grace=0)
        process.wait_for("step 160/160")
        time.sleep(300)
        for service in (lab.s3, lab.mlflow):
            service.start()
        assert resumed_at(process.finish().output) == []
    rerun.assert_whole()


def test_a_node_is_lost_and_comes_back_empty(team):
    rerun = Rerun(team)
    with rerun.start() as process:
        step = rerun.wait_for_checkpoint(30)
        team.lab.second.lose()
        team.wait_for_nodes(1)
        team.lab.second.start()
        assert resumed_at(process.finish().output)[0] >= step
    rerun.assert_whole()


def test_a_run_goes_on_with_fewer_workers_and_then_with_more(team):
    rerun = Rerun(team, min_workers=1, steps=2000, checkpoint_seconds=5)
    with rerun.start() as process:
        rerun.wait_for_checkpoint()
        team.lab.second.lose()
        process.wait_for("1 × (")
        team.lab.second.start()
        output = process.finish().output
    assert re.findall(r"(\d) × \(", output) == ["2", "1", "2"]
    rerun.assert_whole(exact=False, steps=2000)


def test_the_head_is_lost_with_the_whole_cluster(team):
    rerun, lab = Rerun(team), team.lab
    with rerun.start() as process:
        step = rerun.wait_for_checkpoint(30)
        lab.second.lose()
        lab.head.lose()
        lab.head.start()
        lab.second.start()
        output = process.finish().output
    assert "the cluster restarted" in output
    assert resumed_at(output)[0] >= step
    rerun.assert_whole()
