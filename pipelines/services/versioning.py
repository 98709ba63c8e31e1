"""data/, data.dvc and the DVC remote."""

import contextlib
import logging
import os
import sqlite3
import subprocess
from collections.abc import Iterator
from typing import Any, Literal

import yaml
from dvc.config import Config, ConfigError
from dvc.exceptions import DvcException
from dvc.repo import Repo

from pcb_models.errors import InputError
from pipelines.params import read_yaml
from pipelines.workspace import Workspace

State = Literal["absent", "current", "stale", "edited"]

MARK, SOURCE = "generated_sample", "copied_from_sha256"  # in the `meta` of data.dvc
SECRET_OPTIONS = {"secret_access_key", "session_token", "sse_customer_key", "password"}


class VersionedData:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.pointer = (workspace.root / "data.dvc").resolve()
        self.synced = workspace.state / "data-md5"

    def is_sample(self) -> bool:
        """`dvc add` keeps a file's `meta`, so the mark names the one hash that it is true of."""
        if not self.pointer.exists():
            return False
        content = read_yaml(self.pointer)
        mark = content.get("meta", {}).get(MARK)
        return mark is not None and mark == content["outs"][0].get("md5")

    @property
    def source(self) -> str | None:
        """The digest of the folder that data/ began as a copy of."""
        return (
            read_yaml(self.pointer).get("meta", {}).get(SOURCE) if self.pointer.exists() else None
        )

    def state(self) -> State:
        """Where data/ and data.dvc differ, the one that was changed last is what the user wants.

        Stale means that this is data.dvc, as after `git pull`, and that the cache holds data/.
        """
        if not self.workspace.data.exists():
            return "absent"
        if not self.pointer.exists():
            return "edited"
        with self._repo("reading data.dvc") as repo:
            output = repo.stage.load_one(str(self.pointer)).outs[0]
            on_disk = output.get_hash()
            if not output.cache.exists(on_disk.value):
                return "edited"
            if on_disk.value == output.hash_info.value:
                self.remember()
                return "current"
        if self.pointer.stat().st_mtime_ns > self._last_change():
            return "stale"
        # A file browser or a copy also leaves new times, so they alone do not show an edit.
        unchanged = self.synced.exists() and self.synced.read_text() == on_disk.value
        if unchanged and self._is_committed():
            raise InputError(
                f"{self.workspace.data}: is an earlier version than data.dvc names; run "
                "'dvc checkout data.dvc' for that one, or 'dvc add data' to keep this one"
            )
        return "edited"

    def remember(self) -> None:
        """Notes that data/ is now what data.dvc names."""
        self.synced.parent.mkdir(exist_ok=True)
        self.synced.write_text(read_yaml(self.pointer)["outs"][0]["md5"])

    def _is_committed(self) -> bool:
        compare = ["git", "diff", "--quiet", "HEAD", "--", self.pointer.name]
        return not subprocess.run(compare, cwd=self.pointer.parent, capture_output=True).returncode

    def _last_change(self) -> int:
        """A folder's time tells of a deletion; `ctime`, of a file restored with its old date."""
        return max(
            os.lstat(path).st_ctime_ns
            for folder, _, names in os.walk(self.workspace.data)
            for path in (folder, *(os.path.join(folder, name) for name in names))
        )

    def add(self, sample: bool = False, source: str | None = None) -> None:
        """Stores data/, as the sample, as a copy of a `source`, or as a change of what it was."""
        with self._repo("dvc add data") as repo:
            repo.add(str(self.workspace.data.absolute()))
        content = read_yaml(self.pointer)
        before = content.pop("meta", {})
        meta = {key: value for key, value in before.items() if key != MARK}
        if sample:
            meta.pop(SOURCE, None)
            meta[MARK] = content["outs"][0]["md5"]
        elif source:
            meta[SOURCE] = source
        if meta != before:
            content |= {"meta": meta} if meta else {}
            self.pointer.write_text(yaml.safe_dump(content, sort_keys=False))
        self.remember()

    def pull(self) -> None:
        """From the cache if it can, so that no remote is needed for data added here."""
        with self._repo("data.dvc is your team's data, but 'dvc pull data.dvc' failed") as repo:
            output = repo.stage.load_one(str(self.pointer)).outs[0]
            if output.changed_cache():
                repo.fetch(
                    [str(self.pointer)],
                    remote=repo.cloud.get_remote().name if not output.remote else None,
                )
            repo.checkout([str(self.pointer)])
        self.remember()

    @contextlib.contextmanager
    def _repo(self, doing: str) -> Iterator[Repo]:
        logging.getLogger("dvc").setLevel(logging.CRITICAL)
        try:
            with Repo(str(self.workspace.root)) as repo:
                yield repo
        except (DvcException, sqlite3.Error) as error:
            raise InputError(f"{doing}: {' '.join(str(error).split())}") from None


def s3_remote(workspace: Workspace) -> dict[str, Any]:
    """The default remote's options. A cluster's nodes share nothing else."""
    config = _config(workspace)
    remote = config["remote"].get(config["core"].get("remote", ""), {})
    if not remote.get("url", "").startswith("s3://"):
        raise InputError(
            "a cluster needs a default DVC remote on S3: dvc remote add -d team s3://BUCKET/dvc"
        )
    return dict(remote)


def shared_secrets(workspace: Workspace) -> list[str]:
    """The secret options in .dvc/config, as opposed to the private .dvc/config.local."""
    remotes = _config(workspace).read("repo").get("remote", {}).values()
    return sorted(SECRET_OPTIONS & {option for remote in remotes for option in remote})


def _config(workspace: Workspace) -> Config:
    try:
        return Config(str(workspace.root / ".dvc"))
    except ConfigError as error:
        raise InputError(f"{workspace.root / '.dvc/config'}: {error}") from None
