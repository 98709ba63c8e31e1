"""MLflow's model registry: versions, their tags and the aliases."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from pcb_models.errors import InputError
from pcb_models.inspection.bundle import Bundle
from pipelines.services.tracking import connect, relocated
from pipelines.workspace import Workspace

FORMAT = 1  # of a version's tags
BUNDLE_TAG = "bundle"


class Version(NamedTuple):
    number: int
    source: str
    tags: dict[str, str]


def _version(entry: Any) -> Version:
    return Version(int(entry.version), entry.source, entry.tags)


class Registry:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.client = connect(workspace)
        self.workspace = workspace
        self.name = name

    def get(self, number: int) -> Version:
        return _version(self.client.get_model_version(self.name, str(number)))

    def with_alias(self, alias: str) -> Version | None:
        # Asking for a missing alias gives the same error as a bad request, so list them instead.
        number = self.client.get_registered_model(self.name).aliases.get(alias)
        return None if number is None else self.get(int(number))

    def with_bundle(self, identity: str) -> Version | None:
        query = f"name = '{self.name}' and tags.{BUNDLE_TAG} = '{identity}'"
        found = self.client.search_model_versions(query)
        return _version(found[0]) if found else None

    def add(self, source: str, run_id: str, tags: dict[str, Any], description: str) -> Version:
        if not self.client.search_registered_models(f"name = '{self.name}'"):
            self.client.create_registered_model(self.name)
        texts = {key: str(value) for key, value in (tags | {"format": FORMAT}).items()}
        return _version(
            self.client.create_model_version(
                self.name, source, run_id, texts, description=description
            )
        )

    def set_alias(self, alias: str, version: Version) -> None:
        self.client.set_registered_model_alias(self.name, alias, str(version.number))

    def tag(self, version: Version, **tags: str) -> None:
        for key, value in tags.items():
            self.client.set_model_version_tag(self.name, str(version.number), key, value)

    def download(self, version: Version, folder: Path) -> Bundle:
        """Files can be changed after registration, so they are checked against the version."""
        label = f"version {version.number} of {self.name}"
        try:
            # With the slash, the files land in the folder itself rather than in one below it.
            source = f"{relocated(self.workspace, version.source)}/"
            download_artifacts(source, dst_path=str(folder), tracking_uri=self.client.tracking_uri)
            bundle = Bundle.read(folder)
        except (MlflowException, OSError, InputError) as error:
            raise InputError(f"{label}: cannot be read from {version.source}: {error}") from None
        if bundle.identity != version.tags.get(BUNDLE_TAG):
            raise InputError(f"{label}: the files at {version.source} are not those registered")
        return bundle


def download_model(workspace: Workspace, uri: str, folder: Path) -> None:
    match = re.fullmatch(r"models:/([^/@]+)(?:/(\d+)|@([\w-]+))", uri)
    if not match:
        raise InputError(f"{uri}: expected models:/NAME@ALIAS or models:/NAME/VERSION")
    name, number, alias = match.groups()
    try:
        registry = Registry(workspace, name)
        version = registry.get(int(number)) if number else registry.with_alias(alias)
    except MlflowException as error:
        raise InputError(f"{uri}: {error.message}") from None
    if version is None:
        raise InputError(f"{uri}: no version of {name} has the alias {alias}")
    registry.download(version, folder)
