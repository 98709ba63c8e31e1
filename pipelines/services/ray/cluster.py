"""The Ray cluster that work runs on: a shared one, or a private one on this machine.

A private cluster contacts nothing and leaves nothing running.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
import torch

# No public API gives a dead node's resources without the dashboard. Ray's minor version is pinned.
from ray._raylet import GcsClient  # type: ignore[attr-defined]

from pcb_models.cpu import core_count
from pcb_models.errors import InputError, log
from pcb_models.training.hardware import gpu_problem
from pipelines.folders import scratch_folder
from pipelines.services import RAY_LISTENS_OUTSIDE, on_cluster
from pipelines.services.ray.autoscaler import Autoscaler

THREADS_PER_GPU = 4
TOKEN = secrets.token_hex(32)  # Ray reads it once in a process


class Resources(NamedTuple):
    cores: int
    gpus: int

    @classmethod
    def from_ray(cls, resources: dict[str, Any]) -> "Resources":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Cluster:
    nodes: list[Resources]  # of the nodes that are alive
    capacity: Resources  # the most that it can have; with an autoscaler, up to what is needed
    private: bool  # started by us, on this machine
    autoscales: bool = False

    @property
    def has_gpus(self) -> bool:
        return self.capacity.gpus > 0

    def shortage(self, workers: int) -> str | None:
        """Say why this many workers can never start, or return None. Ray would wait for ever."""
        cores, gpus = self.capacity
        count, kind = (gpus, "GPUs") if gpus else (cores, "cores")
        if workers <= count:
            return None
        place = "this machine has" if self.private else "the cluster can have at most"
        return f"train.workers is {workers}, but {place} {count} {kind}"

    def room(self, nodes: list[Resources], threads: int) -> int:
        """Count the workers with this many threads that fit on the nodes."""
        if not self.reserved_cores(threads):
            return sum(node.gpus for node in nodes)
        if self.has_gpus:
            return sum(min(node.cores // threads, node.gpus) for node in nodes)
        return sum(node.cores // threads for node in nodes)

    def reserved_cores(self, threads: int) -> int:
        """A GPU's worker with one thread reserves no core, so that few cores leave no GPU idle."""
        return 0 if self.has_gpus and threads == 1 else threads

    def threads(self, workers: int) -> int:
        """Return the most threads that each worker can have. Ray's default is one."""
        # One thread is enough beside a GPU, so it does not matter that nodes may start later.
        limit = THREADS_PER_GPU if self.has_gpus else max(node.cores for node in self.nodes)
        return next((n for n in range(limit, 1, -1) if self.room(self.nodes, n) >= workers), 1)


def live_nodes() -> list[Resources]:
    return [Resources.from_ray(node["Resources"]) for node in ray.nodes() if node["Alive"]]


@contextlib.contextmanager
def connect_cluster(workers: int = 1) -> Iterator[Cluster]:
    """Join the cluster at RAY_ADDRESS, or else start a private one on this machine."""
    if on_cluster():
        with ray.init(log_to_driver=False, logging_level=logging.ERROR):
            autoscaler, (cores, gpus) = Autoscaler(), _known_resources()
            if not (gpus := autoscaler.most("GPU", gpus, workers)):
                cores = autoscaler.most("CPU", cores, workers)
            yield Cluster(live_nodes(), Resources(cores, gpus), False, autoscaler.exists)
        return
    with private_ray():
        [node] = live_nodes()
        # Ray knows a container's quota, but neither `taskset` nor which cores are physical.
        physical = psutil.cpu_count(logical=False) or sys.maxsize
        node = node._replace(cores=min(node.cores, core_count(), physical))
        yield Cluster([node], node, private=True)


def _known_resources() -> Resources:
    """Count lost nodes too, which may come back."""
    known = GcsClient(ray.get_runtime_context().gcs_address).get_all_node_info().values()
    alive = {node.node_manager_address for node in known if node.state == node.ALIVE}
    lost = {
        node.node_manager_address: Resources.from_ray(node.resources_total)
        for node in known
        if node.node_manager_address not in alive
    }
    nodes = [*live_nodes(), *lost.values()]
    return Resources(sum(node.cores for node in nodes), sum(node.gpus for node in nodes))


def on_each_node(work: Callable[[bool], Any]) -> list[Any]:
    """Call `work(is_head)` on every live node. It sees the node's GPUs, busy or not."""
    all_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    task: Any = ray.remote(num_cpus=0, runtime_env=all_gpus)(lambda is_head: work(is_head))
    results = []
    for node in ray.nodes():
        if node["Alive"]:
            there = task.options(label_selector={"ray.io/node-id": node["NodeID"]})
            results.append(there.remote("node:__internal_head__" in node["Resources"]))
    return ray.get(results)


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    if RAY_LISTENS_OUTSIDE not in os.environ:
        raise RuntimeError("call pipelines.services.configure_libraries() before importing Ray")
    before = set(psutil.Process().children(recursive=True))
    # Not under TMPDIR: Ray's socket paths must stay below about 100 bytes.
    with scratch_folder(Path("/tmp"), "pcb-ray-", keep_after_bug=True) as scratch:
        try:
            _start(scratch)
            yield
        except Exception as error:
            error.add_note(f"Ray's logs are in {scratch} until the next run")
            raise
        finally:
            _stop(set(psutil.Process().children(recursive=True)) - before)


def _usable_gpus() -> int:
    if (count := torch.cuda.device_count()) and (problem := gpu_problem()):
        log.warning("training on the CPU: %s", problem)
        return 0
    return count


def _start(scratch: Path) -> None:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=TOKEN,
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="1",  # the end of a run waits for the next check
        RAY_worker_niceness="0",  # else every background process interrupts the step
        # Nobody reads these reports, and each one makes all of the step's threads wait.
        RAY_enable_metrics_collection="0",
        RAY_task_events_report_interval_ms="0",
        RAY_raylet_report_resources_period_milliseconds="1000",
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        # Python finds packages installed with --user through HOME, which changes below.
        PYTHONUSERBASE=site.getuserbase(),
    )
    # Even with usage statistics off, a head asks the clouds' metadata addresses where it runs,
    # unless this file is in its home folder.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ["HOME"] = str(scratch)
    try:
        ray.init(
            "local",
            num_gpus=_usable_gpus(),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=100 * 2**20,
            _temp_dir=str(scratch),
        )
    except Exception as error:  # Ray gives its time-outs no class of their own
        cause = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
        raise InputError(f"Ray did not start ({cause}); if the machine is busy, retry") from error
    finally:
        os.environ["HOME"] = home


def _stop(started: set[psutil.Process]) -> None:
    """End Ray's processes. Its own shutdown leaves agents and workers to exit some time later."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        ray.shutdown()
    finally:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(started), timeout=1)
        signal.signal(signal.SIGINT, handler)
