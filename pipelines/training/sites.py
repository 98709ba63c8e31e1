"""Where a run finds its prepared data, and where it leaves checkpoints and results."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock
from pydantic import BaseModel

from pcb_models.errors import InputError
from pcb_models.files import file_digest, json_digest
from pipelines.services.storage.stores import (
    BucketStore,
    FolderStore,
    Remote,
    Store,
    without_secrets,
)

OBJECTS, RUNS = "files/md5", "pcb"  # in the remote: DVC's own files, and ours beside them
TRANSFERS = 8
MIN_FREE_FRACTION = 0.1  # of the disk; Ray warns, and Kubernetes evicts, at about this


class Blob(NamedTuple):
    md5: str
    size: int

    @property
    def key(self) -> str:
        return f"{self.md5[:2]}/{self.md5[2:]}"


class LocalSite(BaseModel):
    """Folders of this machine, as absolute paths: workers run in another folder."""

    prepared: Path
    state: Path

    def store(self) -> Store:
        return FolderStore(self.state)

    def fetch(self, pixels: bool = True) -> Path:
        return self.prepared


class RemoteSite(BaseModel):
    """Files in the DVC remote. It holds no credentials: each node uses its own."""

    remote: Remote
    files: dict[str, Blob]

    @classmethod
    def publish(cls, prepared: Path, remote: Remote) -> Self:
        """Upload what the remote lacks, to where `dvc push` would put it."""
        objects = BucketStore(remote, OBJECTS)

        def upload(file: Path) -> tuple[str, Blob]:
            blob = Blob(file_digest(file, "md5"), file.stat().st_size)
            if objects.size(blob.key) != blob.size:
                with file.open("rb") as content:
                    objects.put(blob.key, content)
            return file.relative_to(prepared).as_posix(), blob

        with ThreadPoolExecutor(TRANSFERS) as pool:
            files = dict(pool.map(upload, sorted(filter(Path.is_file, prepared.rglob("*")))))
        return cls(remote=without_secrets(remote), files=files)

    def store(self) -> Store:
        return self.bucket(RUNS)

    def bucket(self, folder: str) -> BucketStore:
        from pipelines.services.storage.versioning import with_own_options  # DVC is slow to import

        return BucketStore(with_own_options(self.remote), folder)

    def fetch(self, pixels: bool = True) -> Path:
        """Return the data's folder in this node's cache. One worker fills it; the others wait."""
        cache = node_cache()
        folder = cache / json_digest(self.files)[:16]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            os.utime(folder)
            missing = {
                folder / name: blob
                for name, blob in self.files.items()
                if (pixels or name.endswith(".json")) and not _has_size(folder / name, blob.size)
            }
            if missing:
                _make_room(folder, sum(blob.size for blob in missing.values()))
                objects = self.bucket(OBJECTS)
                with ThreadPoolExecutor(TRANSFERS) as pool:
                    list(pool.map(lambda item: _download(objects, *item), missing.items()))
        return folder


Site = LocalSite | RemoteSite


def node_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pcb-trainer", "data")


def _has_size(file: Path, size: int) -> bool:
    return file.is_file() and file.stat().st_size == size


def _download(objects: BucketStore, file: Path, blob: Blob) -> None:
    partial = file.with_name(f".{file.name}")
    file.parent.mkdir(exist_ok=True)
    with partial.open("wb") as content:
        objects.get(blob.key, content)
    if file_digest(partial, "md5") != blob.md5:
        partial.unlink()
        raise InputError(
            f"{objects.url}/{blob.key}: damaged (it does not match its hash); "
            f"delete it, and the next run uploads {file.name} again"
        )
    partial.replace(file)


def _make_room(folder: Path, size: int) -> None:
    """Delete the least recently used data sets. Files that are still mapped stay readable."""
    others = [other for other in folder.parent.iterdir() if other.is_dir() and other != folder]
    for other in sorted(others, key=os.path.getmtime):
        disk = shutil.disk_usage(folder)
        if disk.free - size < MIN_FREE_FRACTION * disk.total:
            shutil.rmtree(other)
    if (free := shutil.disk_usage(folder).free) < size:
        raise InputError(
            f"{folder.parent}: the data needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB are free;"
            " point XDG_CACHE_HOME at a larger disk on each node"
        )
