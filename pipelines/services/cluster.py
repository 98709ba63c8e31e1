"""A private Ray cluster on this machine, which contacts nothing and leaves nothing running."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import ray
import torch

from pcb_models.errors import InputError
from pcb_models.inspection.runtime import core_count


class Resources(NamedTuple):
    cores: int
    gpus: int


@contextlib.contextmanager
def local_cluster() -> Iterator[Resources]:
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        raise InputError(
            "RAY_ADDRESS is set, but this release trains on one machine only: unset it"
        )
    # Not under TMPDIR: Ray's socket paths must stay below about 100 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="pcb-ray-", dir="/tmp"))
    before = set(psutil.Process().children(recursive=True))
    keep_logs = False
    try:
        _start(scratch)
        # Ray knows a container's quota, but neither `taskset` nor which cores are physical.
        physical = psutil.cpu_count(logical=False) or sys.maxsize
        cores = min(int(ray.cluster_resources()["CPU"]), core_count(), physical)
        yield Resources(cores, torch.cuda.device_count())
    except InputError:
        raise
    except Exception as error:
        keep_logs = True
        error.add_note(f"Ray's logs are in {scratch}")
        raise
    finally:
        _stop(set(psutil.Process().children(recursive=True)) - before)
        if not keep_logs:
            shutil.rmtree(scratch, ignore_errors=True)


def _start(scratch: Path) -> None:
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="1",  # a checkpoint waits for the next check
        RAY_worker_niceness="0",  # else every background process interrupts the step
        RAY_TRAIN_METRICS_ENABLED="0",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        NCCL_SOCKET_IFNAME="lo",
        # Python finds packages installed with --user through HOME, which changes below.
        PYTHONUSERBASE=site.getuserbase(),
    )
    # Even with usage statistics off, a head asks the clouds' metadata addresses where it runs,
    # unless this file is in its home folder.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home, os.environ["HOME"] = str(Path.home()), str(scratch)
    try:
        ray.init(
            "local",
            num_gpus=torch.cuda.device_count(),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=100 * 2**20,
            _temp_dir=str(scratch),
        )
    finally:
        os.environ["HOME"] = home


def _stop(started: set[psutil.Process]) -> None:
    """Ray's own shutdown leaves its agents and workers to notice and exit some time later."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        ray.shutdown()
    finally:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(started), timeout=1)
        signal.signal(signal.SIGINT, handler)
