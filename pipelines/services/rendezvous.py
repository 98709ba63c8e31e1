"""Ray Train's torch backend, with a rendezvous that listens on the node's own address alone.

torch's default store listens on every interface, without authentication.
"""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

_listeners: list[socket.socket] = []  # in rank 0's process, from `_listen` to `_join`


def _listen() -> tuple[str, int]:
    _listeners.append(socket.create_server((ray.util.get_node_ip_address(), 0)))
    return _listeners[-1].getsockname()[:2]


def _join(host: str, port: int, rank: int, size: int, config: TorchConfig) -> None:
    timeout = timedelta(seconds=config.timeout_s)
    listener = _listeners.pop().detach() if rank == 0 else None
    store = dist.TCPStore(host, port, size, rank == 0, timeout, master_listen_fd=listener)
    dist.init_process_group(
        config.backend, store=store, rank=rank, world_size=size, timeout=timeout
    )


class _PrivateBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        if size > 1:
            host, port = worker_group.execute_single(0, _listen)
            joins = [
                worker_group.execute_single_async(
                    rank, _join, host, port, rank, size, backend_config
                )
                for rank in range(size)
            ]
            ray.get(joins)


@dataclass
class PrivateTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _PrivateBackend
