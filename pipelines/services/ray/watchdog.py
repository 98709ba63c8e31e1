"""Telling, from what the workers say, that a run will never end: it keeps failing, or it hangs."""

import time
from typing import NamedTuple

from pcb_models.errors import InputError

MAX_STARTS_WITHOUT_PROGRESS = 5
HEARTBEAT_SECONDS, MAX_WAIT_SECONDS = 5, 300


class Started(NamedTuple):
    workers: int


class StartFailed(NamedTuple):
    cause: str


class Heartbeat(NamedTuple):
    rank: int
    host: str
    collectives: int  # how many it has entered


class Watchdog:
    """Spot nodes may be lost any number of times, so only starts that get no further count."""

    def __init__(self) -> None:
        self.failure = "a worker was killed; is it out of memory?"
        self.furthest_step = self.starts = self.workers = 0
        self.is_training = False  # before that, one rank may long be fetching its data
        self.ranks: dict[int, Heartbeat] = {}
        self.changed = time.monotonic()

    def started(self, workers: int) -> None:
        takes_in_nodes = 0 < self.workers < workers
        self.workers, self.is_training, self.ranks = workers, False, {}
        if not takes_in_nodes:
            self._count_start()

    def start_failed(self, cause: str) -> None:
        self.failure = cause
        self._count_start()

    def reached(self, step: int) -> None:
        self.is_training = True
        if step > self.furthest_step:
            self.furthest_step, self.starts = step, 1

    def heard(self, beat: Heartbeat) -> None:
        """Raise if ranks have long been waiting in a collective that others have not entered."""
        if self.ranks.get(beat.rank) != beat or not self.is_training:
            self.ranks[beat.rank], self.changed = beat, time.monotonic()
        ahead = max(other.collectives for other in self.ranks.values())
        late = [other for other in self.ranks.values() if other.collectives < ahead]
        if late and time.monotonic() - self.changed > MAX_WAIT_SECONDS:
            names = ", ".join(f"rank {other.rank} on {other.host}" for other in sorted(late))
            raise InputError(
                f"training hangs: the others have waited {MAX_WAIT_SECONDS} s for {names}; "
                "check that node, and the same command resumes"
            )

    def _count_start(self) -> None:
        self.starts += 1
        if self.starts > MAX_STARTS_WITHOUT_PROGRESS:
            tries = MAX_STARTS_WITHOUT_PROGRESS
            raise InputError(f"training failed {tries} times at one place: {self.failure}")
