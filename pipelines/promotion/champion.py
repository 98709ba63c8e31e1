"""The `champion` alias: moving it under the lock, and mirroring it in release/."""

import getpass
import socket
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from pipelines.promotion.history import Event, true_history
from pipelines.services.locking import RegistryLock
from pipelines.services.registry import WEIGHTS_TAG, Registry
from pipelines.swap import replace_folder
from pipelines.training.lineage import git

ALIAS = "champion"


class Champion:
    def __init__(self, registry: Registry) -> None:
        self.registry, self.workspace = registry, registry.workspace

    def history(self) -> list[Event]:
        tags, aliases = self.registry.state()
        return [self._filled(event) for event in true_history(tags, aliases.get(ALIAS))]

    def move(self, seen: list[Event], action: str, version: int, reason: str) -> bool:
        """False, and nothing is changed, if the champion is no longer the one last `seen`."""
        with RegistryLock(self.registry) as lock:
            events = self._settled(lock)
            if current(events) != current(seen):
                return False
            event = Event(len(events) + 1, action, version, current(events), self._who())  # type: ignore[arg-type]
            event = self._filled(replace(event, when=_now(), reason=reason))
            self._record(lock, event)
            lock.verify()
            self.registry.set_alias(ALIAS, version)
            self._record(lock, event.confirm())
        return True

    def release(self) -> int | None:
        """Brings the history and release/ into line with the alias, whoever moved it."""
        if not all(event.confirmed for event in self.history()):
            with RegistryLock(self.registry) as lock:
                self._settled(lock)
        state, target = self.workspace.state, self.workspace.release
        state.mkdir(exist_ok=True)
        with FileLock(state / "release.lock"), tempfile.TemporaryDirectory(dir=state) as scratch:
            version = self.registry.with_alias(ALIAS)
            if version and not self.registry.is_copy(version, target):
                replace_folder(self.registry.download(version, Path(scratch)), target)
        if not version and target.exists():
            print(f"note: the registry has no champion; {target} still holds an earlier one")
        return version.number if version else None

    def _settled(self, lock: RegistryLock) -> list[Event]:
        events = self.history()
        for event in events:
            if not event.confirmed:
                self._record(lock, replace(event, when=event.when or _now()).confirm())
        return events

    def _record(self, lock: RegistryLock, event: Event) -> None:
        lock.verify()
        self.registry.tag_model(*event.tag)

    def _filled(self, event: Event) -> Event:
        """An event keeps its own copy of the lineage, for a version can be deleted."""
        if event.confirmed or event.weights or event.version is None:
            return event
        tags = self.registry.get(event.version).tags
        origin = {key: tags.get(key) for key in ("data_hash", "commit")}
        return replace(event, weights=tags.get(WEIGHTS_TAG), **origin)  # type: ignore[arg-type]

    def _who(self) -> str:
        email = git(self.workspace, "config", "user.email")
        return email or f"{getpass.getuser()}@{socket.gethostname()}"


def current(events: list[Event]) -> int | None:
    return events[-1].version if events else None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
