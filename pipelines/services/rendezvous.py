"""Ray Train's torch backend for one machine, where the workers find each other through a file.

torch's usual store listens on every interface, without authentication, and sends DNS queries.
"""

import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


def _join(file: str, rank: int, size: int, config: TorchConfig) -> None:
    store, timeout = dist.FileStore(file, size), timedelta(seconds=config.timeout_s)
    dist.init_process_group(
        config.backend, store=store, rank=rank, world_size=size, timeout=timeout
    )


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        if size > 1:
            file = f"{backend_config.folder}/rendezvous-{uuid.uuid4()}"  # new after each restart
            start = worker_group.execute_single_async
            ray.get([start(rank, _join, file, rank, size, backend_config) for rank in range(size)])


@dataclass
class LocalTorchConfig(TorchConfig):
    folder: str = "."

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend
