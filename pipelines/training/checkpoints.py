"""A run's newest checkpoints. Each carries its digest in its name."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pipelines.services.storage import Store

KEPT = 2


def _ending(content: bytes) -> str:
    return f"-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


class Checkpoints:
    def __init__(self, store: Store, identity: str) -> None:
        self.store, self.folder = store, f"checkpoints/{identity}"
        self.writer = ThreadPoolExecutor(1)
        self.writes: list[Future[None]] = []

    def newest(self, say: Callable[[str], None]) -> bytes | None:
        for key in reversed(self.store.names(self.folder)):
            content = self.store.read(key)
            if content is not None and key.endswith(_ending(content)):
                return content
            say(f"note: {key} is damaged; falling back to the checkpoint before it, if any")
            self.store.delete(key)
        return None

    def keep(self, step: int, content: bytes) -> None:
        """In the background, so an outage does not stop training. Only the newest one waits."""
        self.writes = [write for write in self.writes if not write.cancel()]
        while self.writes and self.writes[0].done():
            self.writes.pop(0).result()
        self.writes.append(self.writer.submit(self._write, step, content))

    def clear(self) -> None:
        self.writer.shutdown(cancel_futures=True)
        for key in self.store.names(self.folder):
            self.store.delete(key)

    def _write(self, step: int, content: bytes) -> None:
        self.store.write(f"{self.folder}/{step:09}{_ending(content)}", content)
        for key in self.store.names(self.folder)[:-KEPT]:
            self.store.delete(key)
