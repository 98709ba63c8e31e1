"""A job's driver for test_autoscaler.py. It prints what it finds."""

import contextlib
import logging
import os
import sys
import time
from functools import partial

import psutil
import ray
import torch

from pcb_models.errors import InputError, log
from pcb_models.training import distributed
from pcb_models.training.hardware import Hardware
from pcb_models.training.history import LogEntry
from pipelines.services.ray import watchdog
from pipelines.services.ray.cluster import connect_cluster
from pipelines.services.ray.train import train


def sums_on_gpu_nodes(report):
    hardware = Hardware.detect(gpu=True)
    own = ray.get_runtime_context().get_node_id()
    [node] = [node for node in ray.nodes() if node["NodeID"] == own]
    gpus = torch.tensor(node["Resources"].get("GPU", 0), device=hardware.device)
    nodes = len(set(distributed.all_gather([own])))
    log.info("%d nodes with %d GPUs", nodes, distributed.all_reduce_sum(gpus).item())


def second_rank_hangs(report):
    report([LogEntry(10, 0, 1, 1, {})])
    time.sleep(1000 * distributed.rank())
    distributed.all_reduce_sum(torch.ones(1))


def _arrive():
    if "RayTrainWorker" in " ".join(psutil.Process().cmdline()):
        os._exit(1)
    return KillsWorkers()


class KillsWorkers:
    def __reduce__(self):
        return _arrive, ()


@contextlib.contextmanager
def printing_errors():
    try:
        yield
    except InputError as error:
        print("error:", error)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    log.setLevel(logging.INFO)
    watchdog.MAX_WAIT_SECONDS, watchdog.MAX_STARTS_WITHOUT_PROGRESS = 8, 2
    work = {
        "sum": sums_on_gpu_nodes,
        "hang": second_rank_hangs,
        "die": partial(print, KillsWorkers()),
    }[sys.argv[1]]
    workers = int(sys.argv[2])
    with printing_errors(), connect_cluster(workers) as cluster:
        if problem := cluster.shortage(workers):
            raise InputError(problem)
        train(work, cluster, workers, workers, lambda _: None)
