"""The training loop under Ray Train. Workers train; the driver hears their reports."""

import contextlib
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray.train
import torch
from ray.train.torch import TorchTrainer
from ray.train.v2.api.config import FailureConfig
from ray.util.queue import Empty, Queue

from pcb_models.errors import InputError
from pipelines.job import Job
from pipelines.services.cluster import Resources, local_cluster
from pipelines.services.rendezvous import LocalTorchConfig

Listener = Callable[[dict[str, float]], None]

FEWEST_IN_A_QUILT = 12


def train(job: Job, workers: int, storage: Path, listener: Listener) -> Path:
    """Runs the job, or what is left of it, and returns its last checkpoint."""
    storage = storage.resolve()
    if workers > job.recipe.batch:
        raise InputError(f"train.workers is {workers}, but train.batch is only {job.recipe.batch}")
    if job.recipe.batch // workers < min(FEWEST_IN_A_QUILT, job.recipe.quilt**2) and workers > 1:
        print(f"note: under {FEWEST_IN_A_QUILT} crops a worker cost accuracy; raise train.batch")
    with local_cluster() as resources:
        threads = threads_per_worker(workers, resources)
        # Ray's own reports are barriers that reach only its controller, so metrics go by a queue.
        messages = Queue(actor_options={"num_cpus": 0})
        trainer = TorchTrainer(
            _work,
            train_loop_config={"job": job, "threads": threads, "messages": messages},
            torch_config=LocalTorchConfig(
                "nccl" if resources.gpus else "gloo", folder=str(storage / job.identity)
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers,
                use_gpu=resources.gpus > 0,
                resources_per_worker={"CPU": threads},
            ),
            run_config=ray.train.RunConfig(
                name=job.identity,
                storage_path=str(storage),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
                failure_config=FailureConfig(max_failures=2, controller_failure_limit=2),
            ),
        )
        result = _in_background(trainer.fit)
        while not (result.done() and messages.empty()):
            with contextlib.suppress(Empty):
                message = messages.get(timeout=0.5)
                if isinstance(message, InputError):
                    raise message
                print(message) if isinstance(message, str) else listener(message)
        return Path(result.result().checkpoint.path)


def threads_per_worker(workers: int, resources: Resources) -> int:
    """Ray would give each worker one thread, whatever the machine has."""
    available, kind = (resources.gpus, "GPUs") if resources.gpus else (resources.cores, "cores")
    if workers > available:
        raise InputError(f"train.workers is {workers}, but this machine has {available} {kind}")
    return max(1, resources.cores // workers)


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """On a daemon thread, unlike an executor's: after Ctrl-C nothing waits for it."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _work(config: dict[str, Any]) -> None:
    torch.set_num_threads(config["threads"])
    context = ray.train.get_context()
    leads = context.get_world_rank() == 0

    def tell(message: object) -> None:
        if leads:
            config["messages"].put_nowait(message)

    trainer = config["job"].trainer()
    tell(f"{context.get_world_size()} × ({trainer.hardware})")
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.load(Path(folder))
        tell(f"resuming after step {trainer.progress.step}")
    try:
        for metrics, save in trainer.run():
            tell(metrics)
            if save:
                with tempfile.TemporaryDirectory() as folder:
                    if leads:
                        trainer.save(Path(folder))
                    ray.train.report(metrics, ray.train.Checkpoint(folder) if leads else None)
    except InputError as error:
        tell(error)  # rather than raise it: Ray would retry, to the same end
