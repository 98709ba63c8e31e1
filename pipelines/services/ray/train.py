"""Running a function on every rank under Ray Train, and again whenever a worker is lost."""

import contextlib
import logging
import logging.handlers
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from uuid import uuid4

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

# No public callback hears of workers that die as they start. Ray's minor version is pinned.
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.util.queue import Empty, Queue

from pcb_models.errors import InputError, log
from pcb_models.training import distributed
from pcb_models.training.hardware import gpu_problem
from pcb_models.training.history import LogEntry
from pipelines.folders import scratch_folder
from pipelines.services.ray.cluster import Cluster, live_nodes
from pipelines.services.ray.watchdog import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    Started,
    StartFailed,
    Watchdog,
)

REMINDER_SECONDS = 60

Report = Callable[[list[LogEntry]], None]
Work = Callable[[Report], None]
Address = str | tuple[str, int]  # a file on this machine, or the first rank's address and port

_listeners: list[socket.socket] = []


def train(work: Work, cluster: Cluster, workers: int, min_workers: int, report: Report) -> None:
    """Run `work` on each rank. What rank 0 reports and logs arrives in this process."""
    os.environ.update(
        RAY_TRAIN_METRICS_ENABLED="0",
        # After a loss Ray first asks for the old number of workers, and would wait a minute.
        RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="15",
    )
    threads = cluster.threads(workers)
    min_workers = workers if cluster.private else min_workers
    # Ray's own reports are barriers that reach only its controller, so metrics go by a queue.
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    messages = Queue(actor_options={"num_cpus": 0, "label_selector": this_node})
    # The work keeps its own checkpoints, so only Ray's controller, on this node, uses the folder.
    with scratch_folder() as folder:
        trainer = TorchTrainer(
            _run_rank,
            train_loop_config={"work": work, "threads": threads, "messages": messages},
            torch_config=Rendezvous(
                "nccl" if cluster.has_gpus else "gloo",
                folder=str(folder) if cluster.private else None,
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=(min_workers, workers) if min_workers < workers else workers,  # type: ignore[arg-type]
                use_gpu=cluster.has_gpus,
                resources_per_worker={"CPU": cluster.reserved_cores(threads)},
            ),
            run_config=ray.train.RunConfig(
                storage_path=str(folder),
                callbacks=[_ReportFailedStarts(messages)],  # type: ignore[list-item]
                failure_config=ray.train.FailureConfig(-1, controller_failure_limit=-1),  # type: ignore[call-arg]
            ),
        )
        result = _in_background(trainer.fit)
        _relay(messages, result, report, lambda: cluster.room(live_nodes(), threads) >= min_workers)
        result.result()


def _relay(
    messages: Queue, result: Future[Any], report: Report, has_room: Callable[[], bool]
) -> None:
    """Handle the workers' messages until training ends."""
    watchdog, last_reminder = Watchdog(), 0.0
    while not (result.done() and messages.empty()):
        try:
            message = messages.get(timeout=0.5)
        except Empty:
            if time.monotonic() - last_reminder > REMINDER_SECONDS:
                last_reminder = time.monotonic()
                if not has_room():
                    log.info("waiting for nodes: the cluster has no room for train.min_workers")
            continue
        match message:
            case InputError():
                raise message
            case RuntimeError():
                watchdog.failure = str(message)
            case logging.LogRecord():
                log.handle(message)
            case Started(workers):
                watchdog.started(workers)
            case StartFailed(cause):
                watchdog.start_failed(cause)
            case Heartbeat():
                watchdog.heard(message)
            case [*_, LogEntry(step=step)]:
                watchdog.reached(step)
                report(message)


class _ReportFailedStarts(ControllerCallback):
    """Ray tries these again for ever, as it does while it waits for nodes."""

    def __init__(self, messages: Queue) -> None:
        self.messages, self.last = messages, None

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        error = getattr(current_state, "training_failed_error", None)
        cause: Any = getattr(error, "controller_failure", None)
        if isinstance(cause, WorkerGroupStartupFailedError) and cause is not self.last:
            self.last = cause  # type: ignore[assignment]
            self.messages.put_nowait(StartFailed(" ".join(str(cause).split())))


def _in_background(function: Callable[[], Any]) -> Future[Any]:
    """Call it on a daemon thread. After Ctrl-C, Python would wait for an executor's thread."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _run_rank(config: dict[str, Any]) -> None:
    torch.set_num_threads(config["threads"])
    messages = config["messages"]
    is_first = distributed.rank() == 0
    if distributed.world_size() > 1:
        threading.Thread(target=_send_heartbeats, args=(messages,), daemon=True).start()
    if is_first:
        messages.put_nowait(Started(distributed.world_size()))
        log.setLevel(logging.INFO)
        log.addHandler(logging.handlers.QueueHandler(messages))
    try:
        config["work"](messages.put_nowait if is_first else lambda _: None)
    except InputError as error:
        messages.put_nowait(error)  # if it were raised, Ray would retry and fail in the same way
    except Exception:
        with contextlib.suppress(ray.exceptions.RayError):
            messages.put_nowait(RuntimeError(traceback.format_exc()))
        raise


def _send_heartbeats(messages: Queue) -> None:
    rank, host = distributed.rank(), socket.gethostname()
    with contextlib.suppress(ray.exceptions.RayError):  # the run has ended
        while True:
            messages.put_nowait(Heartbeat(rank, host, distributed.collectives_entered))
            time.sleep(HEARTBEAT_SECONDS)


def _open_port() -> Address:
    own_ip = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in own_ip else socket.AF_INET
    _listeners.append(socket.create_server((own_ip, 0), family=family))
    return _listeners[-1].getsockname()[:2]


def _join(address: Address, rank: int, size: int, config: TorchConfig) -> None:
    """Make this worker a rank of the process group."""
    own_ip = ray.util.get_node_ip_address()
    timeout = timedelta(seconds=config.timeout_s)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_ip for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if config.backend == "nccl":
        torch.cuda.set_device(get_device())
    store: dist.Store
    if isinstance(address, str):
        store = dist.FileStore(address, size)
    else:
        opened = _listeners.pop().detach() if rank == 0 else None
        store = dist.TCPStore(*address, size, rank == 0, timeout, master_listen_fd=opened)
    dist.init_process_group(config.backend, None, timeout, size, rank, store)


class _Backend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size, folder = len(worker_group), backend_config.folder
        if size == 1:
            return
        if backend_config.backend == "nccl" and any(worker_group.execute(gpu_problem)):
            backend_config = replace(backend_config, backend="gloo")  # all train on their CPUs
        address = f"{folder}/{uuid4()}" if folder else worker_group.execute_single(0, _open_port)
        start = worker_group.execute_single_async
        ray.get([start(rank, _join, address, rank, size, backend_config) for rank in range(size)])


@dataclass
class Rendezvous(TorchConfig):
    """How ranks meet. Ray's own backend listens on every interface, and lets gloo find its
    interface by the host's name, which on many systems stands for the loopback address.
    """

    folder: str | None = None  # if all workers share one: then no port is opened for meeting

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend
