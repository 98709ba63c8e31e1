"""Independent calls, scheduled by Ray on this machine: one per GPU, or one per core."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import ray
import torch

from pcb_models.errors import InputError
from pipelines.services.cluster import this_machine


def run_all(
    calls: Sequence[Callable[[], None]],
) -> Generator[tuple[int, str | None], None, None]:
    """Yields each call's index as it ends, with its error if it has one."""
    if not calls:
        return
    with this_machine() as cluster:
        threads = cluster.threads(len(calls))  # small steps scale poorly over threads
        task = ray.remote(num_cpus=threads, num_gpus=int(cluster.has_gpus), max_calls=1)(_call)
        # Ray keeps no order among waiting tasks, so it is given only as many as can run.
        slots = cluster.room(cluster.nodes, threads)
        waiting, running = list(enumerate(calls)), dict[Any, int]()
        while waiting or running:
            while waiting and len(running) < slots:
                index, call = waiting.pop(0)
                running[task.remote(call, threads)] = index
            [done], _ = ray.wait(list(running))
            try:
                error = ray.get(done)
            except ray.exceptions.RayError as crash:  # out of memory, for one
                error = str(crash)
            yield running.pop(done), error


def _call(call: Callable[[], None], threads: int) -> str | None:
    torch.set_num_threads(threads)
    try:
        call()
    except InputError as error:
        return str(error)
    return None
