"""MLflow's model registry: versions, their files and tags, the aliases, and a lock over them."""

import contextlib
import random
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pcb_models.errors import InputError
from pcb_models.files import Format, NewerFormat, file_digests, json_digest, write_json
from pcb_models.inspection.bundle import REGISTERED, WEIGHTS, Bundle
from pipelines.services.mlflow.tracking import TrackedRun, connect, relocate
from pipelines.workspace import Workspace

LEASE_SECONDS = 30  # it is held for a few requests; whoever holds it this long has crashed
LOCK_PREFIX = "lock_"
FORMAT = Format()  # of a version's tags
BUNDLE_TAG, WEIGHTS_TAG = "bundle", "weights_sha256"
FILES_TAG, BUNDLE_FILES_TAG = "files_sha256", "bundle_files_sha256"
BUNDLE = "data/bundle"  # where MLflow puts it in the model's folder
UNFUSED = "training.safetensors"  # beside it, to fine-tune from
# Added after registration: the version's number, and what MLflow and Python write on loading it.
NOT_IN_DIGEST = {REGISTERED, "registered_model_meta", "__pycache__"}


@contextlib.contextmanager
def ignore_races() -> Iterator[None]:
    """Ignore "exists" and "does not exist": another process may have been a moment earlier."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "RESOURCE_DOES_NOT_EXIST"):
            raise


class RegistryLock:
    """A lock for laptops and clusters alike, which needs only the right to edit the model.

    Each contender sets a tag of its own, and holds the lock if it then sees no other.
    """

    def __init__(self, client: MlflowClient, model: str) -> None:
        self.client, self.model = client, model
        self.key = f"{LOCK_PREFIX}{uuid.uuid4().hex}"

    def __enter__(self) -> Self:
        first_seen: dict[str, float] = {}  # by our own clock, since a holder's may be set wrong
        while (keys := self._keys()) != {self.key}:
            if not keys:
                self.client.set_registered_model_tag(self.model, self.key, "held for a moment")
                continue
            if self.key in keys:  # two came at once; after a random pause, one comes first
                self._remove(self.key)
                self.key = f"{LOCK_PREFIX}{uuid.uuid4().hex}"  # so that no waiter takes it for old
            for key in keys:
                if time.monotonic() - first_seen.setdefault(key, time.monotonic()) > LEASE_SECONDS:
                    self._remove(key)
            time.sleep(random.uniform(0.05, 0.5))
        return self

    def verify(self) -> None:
        if self.key not in self._keys():
            raise InputError("the registry was so slow that our lock expired; run this again")

    def __exit__(self, *_: object) -> None:
        self._remove(self.key)

    def _keys(self) -> set[str]:
        tags = self.client.get_registered_model(self.model).tags
        return {key for key in tags if key.startswith(LOCK_PREFIX)}

    def _remove(self, key: str) -> None:
        with ignore_races():
            self.client.delete_registered_model_tag(self.model, key)


class DamagedVersion(InputError):
    """A version is gone or has changed, not just unreachable for now."""


class Version(NamedTuple):
    number: int
    source: str
    tags: dict[str, str]
    bundle: str | None  # its identity
    weights: str | None  # this and the next are digests
    bundle_files: str | None


def _version(entry: Any) -> Version:
    digests = map(entry.tags.get, (BUNDLE_TAG, WEIGHTS_TAG, BUNDLE_FILES_TAG))
    return Version(int(entry.version), entry.source, entry.tags, *digests)


def folder_digest(folder: Path) -> str:
    files = (file for file in folder.rglob("*") if file.is_file())
    kept = [file for file in files if NOT_IN_DIGEST.isdisjoint(file.relative_to(folder).parts)]
    return json_digest(file_digests(folder, kept))


class Registry:
    """One registered model."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.client = connect(workspace)
        self.workspace = workspace
        self.name = name

    def lock(self) -> RegistryLock:
        return RegistryLock(self.client, self.name)

    def state(self) -> tuple[dict[str, str], dict[str, int]]:
        """Return the model's tags and aliases, from one request."""
        try:
            model = self.client.get_registered_model(self.name)
        except MlflowException as error:
            is_refused = error.error_code == "PERMISSION_DENIED"
            if error.error_code != "RESOURCE_DOES_NOT_EXIST" and (not is_refused or self._exists()):
                raise
            return {}, {}
        return model.tags, {alias: int(number) for alias, number in model.aliases.items()}

    def _exists(self) -> bool:
        """Ask by a search: to read a missing model is forbidden where rights are given by name."""
        return bool(self.client.search_registered_models(f"name = '{self.name}'"))

    def get(self, number: int) -> Version:
        with ignore_races():
            return _version(self.client.get_model_version(self.name, str(number)))
        raise DamagedVersion(f"{self.name} has no version {number}")

    def with_alias(self, alias: str) -> Version | None:
        # Asking for a missing alias gives the same error as a bad request, so list them instead.
        number = self.state()[1].get(alias)
        return None if number is None else self.get(number)

    def with_bundle(self, identity: str) -> Version | None:
        if not re.fullmatch("[0-9a-f]+", identity):  # it may come from an edited file
            return None
        query = f"name = '{self.name}' and tags.{BUNDLE_TAG} = '{identity}'"
        found = self.client.search_model_versions(query)
        return _version(found[0]) if found else None

    def add(
        self, folder: Path, unfused: Path | None, run: TrackedRun, tags: dict[str, str], about: str
    ) -> Version:
        """Register a bundle, unless someone else has just done so."""
        from pipelines.services.mlflow.packaging import package  # slow to import

        bundle = Bundle.read(folder)
        with tempfile.TemporaryDirectory() as scratch:
            package(folder, model := Path(scratch, "model"))
            if unfused:
                shutil.copyfile(unfused, (model / BUNDLE).with_name(UNFUSED))
            files = folder_digest(model)
            source = run.upload(model, f"model-{files[:12]}")
            tags = tags | {
                "format": str(FORMAT.version),
                BUNDLE_TAG: bundle.identity,
                WEIGHTS_TAG: bundle.digests[WEIGHTS],
                FILES_TAG: files,
                BUNDLE_FILES_TAG: folder_digest(folder),
            }
            if not self._exists():
                with ignore_races():
                    self.client.create_registered_model(self.name)
            with self.lock():
                if existing := self.with_bundle(bundle.identity):
                    return existing
                create = self.client.create_model_version
                return _version(create(self.name, source, run.id, tags, None, about))

    def sign(self, version: Version) -> None:
        """Add the version's number to its files, for `mlflow.pyfunc` to report."""
        if "signed" not in version.tags:
            with tempfile.TemporaryDirectory() as scratch:
                self._write_number(version, Path(scratch))
                store = get_artifact_repository(self._location(version), self.client.tracking_uri)
                store.log_artifacts(scratch, BUNDLE)
            self.tag(version, signed="true")

    def set_alias(self, alias: str, number: int) -> None:
        self.client.set_registered_model_alias(self.name, alias, str(number))

    def tag(self, version: Version, **tags: str) -> None:
        for key, value in tags.items():
            self.client.set_model_version_tag(self.name, str(version.number), key, value)

    def tag_model(self, key: str, value: str) -> None:
        self.client.set_registered_model_tag(self.name, key, value)

    def download(self, version: Version, scratch: Path) -> Path:
        """Return the bundle's folder. Files can be changed in storage, so all are verified."""
        label = f"version {version.number} of {self.name}"
        text = version.tags.get("format", "")
        stored = version.tags | {"format": int(text) if text.isdecimal() else None}
        tags = FORMAT.migrated(stored, label)
        folder = Path(tempfile.mkdtemp(dir=scratch))
        try:
            # With the slash, the files land in the folder itself rather than in one below it.
            source = f"{self._location(version)}/"
            download_artifacts(source, dst_path=str(folder), tracking_uri=self.client.tracking_uri)
            Bundle.read(folder / BUNDLE)
        except (MlflowException, OSError, InputError) as error:
            cause = str(error).replace(f"{folder}/", "")
            # A later format is no damage if its files are those that were registered.
            later = isinstance(error, NewerFormat) and folder_digest(folder) == tags.get(FILES_TAG)
            kind = DamagedVersion if isinstance(error, InputError) and not later else InputError
            raise kind(f"{label}: cannot be read from {version.source}: {cause}") from error
        if folder_digest(folder) != tags.get(FILES_TAG):
            raise DamagedVersion(f"{label}: the files at {version.source} are not those registered")
        self._write_number(version, folder / BUNDLE)
        return folder / BUNDLE

    def _location(self, version: Version) -> str:
        """A copy's source is its original, which may be gone. Both have the same files."""
        uri = version.source
        if uri.startswith("models:/"):
            uri = self.client.get_model_version_download_uri(self.name, str(version.number))
        return relocate(self.workspace, uri)

    def _write_number(self, version: Version, folder: Path) -> None:
        write_json(folder / REGISTERED, {"name": self.name, "version": version.number})


def download_model(workspace: Workspace, uri: str, scratch: Path) -> Path:
    """Download the bundle that a `models:/` URI names, and return its folder."""
    match = re.fullmatch(r"models:/([^/@]+)(?:/(\d+)|@([\w-]+))", uri)
    if not match:
        raise InputError(f"{uri}: expected models:/NAME@ALIAS or models:/NAME/VERSION")
    name, number, alias = match.groups()
    registry = Registry(workspace, name)
    version = registry.get(int(number)) if number else registry.with_alias(alias)
    if version is None:
        raise InputError(f"{uri}: no version of {name} has the alias {alias}")
    return registry.download(version, scratch)
