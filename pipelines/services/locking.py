"""One lock for laptop and cluster alike: a registered model's name, which only one can create."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from mlflow.exceptions import MlflowException

from pcb_models.errors import InputError

if TYPE_CHECKING:
    from pipelines.services.registry import Registry

LEASE_SECONDS = 30  # it is held for a few requests; whoever holds it this long has crashed
DAY = 86_400_000


@contextlib.contextmanager
def unless_overtaken() -> Iterator[None]:
    """Another process may have created, or removed, the same thing a moment before."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "RESOURCE_DOES_NOT_EXIST"):
            raise


class RegistryLock:
    def __init__(self, registry: "Registry") -> None:
        self.client, self.name = registry.client, f"{registry.name}.lock"
        self.token = uuid.uuid4().hex

    def __enter__(self) -> Self:
        # Timed by our own clock, since the holder's may be set wrong.
        watched, since = None, time.monotonic()
        while (holder := self._holder()) != self.token:
            if holder is None:
                with unless_overtaken():
                    self.client.create_registered_model(self.name, description=self.token)
            elif holder != watched:
                watched, since = holder, time.monotonic()
            elif time.monotonic() - since > LEASE_SECONDS:
                self._break(holder)
            else:
                time.sleep(0.2)
        return self

    def verify(self) -> None:
        if self._holder() != self.token:
            raise InputError("the registry was so slow that our lock ran out; run this again")

    def __exit__(self, *_: object) -> None:
        if self._holder() == self.token:
            with unless_overtaken():
                self.client.delete_registered_model(self.name)

    def _holder(self) -> str | None:
        with unless_overtaken():
            return self.client.get_registered_model(self.name).description
        return None

    def _break(self, holder: str) -> None:
        """Renamed, not deleted: the new name is then taken, so no second waiter breaks the next."""
        with unless_overtaken():
            self.client.rename_registered_model(self.name, f"{self.name}.broken-{holder}")
        for old in self.client.search_registered_models(f"name LIKE '{self.name}.broken-%'"):
            if old.last_updated_timestamp < 1000 * time.time() - DAY:
                with unless_overtaken():
                    self.client.delete_registered_model(old.name)
