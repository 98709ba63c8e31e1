"""data/, data.dvc and the DVC remote.

DVC's public API cannot add, compare or check out data, so pyproject.toml pins its minor version.
"""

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

SAMPLE_KEY, SOURCE_KEY = "generated_sample", "copied_from_sha256"  # in the `meta` of data.dvc
SECRET_OPTIONS = {"secret_access_key", "session_token", "sse_customer_key", "password"}


class VersionedData:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.pointer = (workspace.root / "data.dvc").resolve()
        self.last_synced = workspace.state / "data-md5"

    def is_sample(self) -> bool:
        """Whether data.dvc names the sample. The mark holds a hash, as `dvc add` keeps `meta`."""
        return self.pointer.exists() and self._meta().get(SAMPLE_KEY) == self.md5()

    def md5(self) -> str:
        return read_yaml(self.pointer)["outs"][0].get("md5", "")

    @property
    def source(self) -> str | None:
        """The digest of the folder that data/ began as a copy of."""
        return self._meta().get(SOURCE_KEY) if self.pointer.exists() else None

    def _meta(self) -> dict[str, str]:
        return read_yaml(self.pointer).get("meta", {})

    def state(self) -> State:
        """Compare data/ with data.dvc. If they differ, the one that was changed last counts.

        "stale" means that data.dvc is newer, as after `git pull`, and that the cache holds data/.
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
                self.mark_synced()
                return "current"
        if self.pointer.stat().st_mtime_ns > self._last_change():
            return "stale"
        # A file browser or a copy also leaves new times, so they alone do not show an edit.
        unchanged = self.last_synced.exists() and self.last_synced.read_text() == on_disk.value
        if unchanged and self._is_committed():
            raise InputError(
                f"{self.workspace.data}: is an earlier version than data.dvc names; run "
                "'dvc checkout data.dvc' for that one, or 'dvc add data' to keep this one"
            )
        return "edited"

    def mark_synced(self) -> None:
        """Note that data/ is now what data.dvc names."""
        self.last_synced.parent.mkdir(exist_ok=True)
        self.last_synced.write_text(self.md5())

    def _is_committed(self) -> bool:
        compare = ["git", "diff", "--quiet", "HEAD", "--", self.pointer.name]
        return not subprocess.run(compare, cwd=self.pointer.parent, capture_output=True).returncode

    def _last_change(self) -> int:
        """Return the newest `ctime`. It also shows deletions, and files restored with old dates."""
        return max(
            os.lstat(path).st_ctime_ns
            for folder, _, names in os.walk(self.workspace.data)
            for path in (folder, *(os.path.join(folder, name) for name in names))
        )

    def add(self, sample: bool = False, source: str | None = None) -> None:
        """Run `dvc add data`, and note whether it is the sample or a copy of a `source`."""
        with self._repo("dvc add data") as repo:
            repo.add(str(self.workspace.data.absolute()))
        content = read_yaml(self.pointer)
        before = content.pop("meta", {})
        meta = {key: value for key, value in before.items() if key != SAMPLE_KEY}
        if sample:
            meta.pop(SOURCE_KEY, None)
            meta[SAMPLE_KEY] = content["outs"][0]["md5"]
        elif source:
            meta[SOURCE_KEY] = source
        if meta != before:
            content |= {"meta": meta} if meta else {}
            self.pointer.write_text(yaml.safe_dump(content, sort_keys=False))
        self.mark_synced()

    def pull(self) -> None:
        """Check out data/. Data that is in the cache needs no remote."""
        with self._repo("data.dvc is your team's data, but 'dvc pull data.dvc' failed") as repo:
            output = repo.stage.load_one(str(self.pointer)).outs[0]
            if output.changed_cache():
                repo.fetch(
                    [str(self.pointer)],
                    remote=repo.cloud.get_remote().name if not output.remote else None,
                )
            repo.checkout([str(self.pointer)])
        self.mark_synced()

    @contextlib.contextmanager
    def _repo(self, action: str) -> Iterator[Repo]:
        logging.getLogger("dvc").setLevel(logging.CRITICAL)
        try:
            with Repo(str(self.workspace.root)) as repo:
                yield repo
        except (DvcException, sqlite3.Error) as error:
            raise InputError(f"{action}: {' '.join(str(error).split())}") from error


def s3_remote(workspace: Workspace) -> dict[str, Any]:
    """Return the default remote's options. It is all that a cluster's nodes share."""
    config = _config(workspace)
    remote = config["remote"].get(config["core"].get("remote", ""), {})
    if not remote.get("url", "").startswith("s3://"):
        raise InputError("a cluster needs an S3 remote: dvc remote add -d team s3://BUCKET/dvc")
    return dict(remote)


def with_own_options(remote: dict[str, Any]) -> dict[str, Any]:
    """Add what this machine's global DVC settings have for a remote of that URL, such as a key."""
    # Not validated whole: another remote there may have its URL in a workspace's settings.
    for options in Config(validate=False).get("remote", {}).values():
        if options.get("url") == remote["url"]:
            typed = Config.validate({"remote": {"own": options}})["remote"]["own"]
            return remote | {key: typed[key] for key in options}
    return remote


def committed_secrets(workspace: Workspace) -> list[str]:
    """List the secret options in .dvc/config. They belong in .dvc/config.local."""
    remotes = _config(workspace).read("repo").get("remote", {}).values()
    return sorted(SECRET_OPTIONS & {option for remote in remotes for option in remote})


def _config(workspace: Workspace) -> Config:
    try:
        return Config(str(workspace.root / ".dvc"))
    except ConfigError as error:
        raise InputError(f"{workspace.root / '.dvc/config'}: {error}") from error
