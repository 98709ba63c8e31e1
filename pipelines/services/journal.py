"""A run's live curves. A thread of their own writes them, so training never waits for MLflow."""

import threading
from typing import Any

from pipelines.services.tracking import Run, status_after
from pipelines.training.record import History
from pipelines.workspace import Workspace

PAUSE_SECONDS = 5  # a write takes a core from training for a moment
LAST_WRITE_SECONDS = 10  # whatever is missing then is filled in from the run's record


class Journal:
    """Without a workspace, as in a job on a cluster that knows no server, it writes nothing."""

    def __init__(
        self,
        workspace: Workspace | None,
        identity: str,
        name: str,
        params: dict[str, Any],
        tags: dict[str, Any],
    ) -> None:
        self.workspace, self.identity, self.name = workspace, identity, name
        self.params, self.tags = params, tags
        self.history: History = []
        self.status, self.ended = "RUNNING", threading.Event()
        self.writer = threading.Thread(target=self._write, daemon=True)

    def __enter__(self) -> None:
        self.writer.start()

    def add(self, history: History) -> None:
        self.history += history

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.status = status_after(error)
        self.ended.set()
        self.writer.join(LAST_WRITE_SECONDS)

    def _write(self) -> None:
        run, sent, warned = None, 0, False
        while self.workspace:
            status, history = self.status, self.history[sent:]
            try:
                if run is None:
                    run = Run(self.workspace, self.identity, self.name)
                    run.describe(self.params, self.tags)
                    run.set_status("RUNNING")
                run.log_history(history)
                sent += len(history)
                if status != "RUNNING":
                    run.set_status(status)
            except Exception as error:  # whatever is wrong with MLflow, it must not end the run
                run = None  # the write may have landed, so ask again what the server has
                if not warned:
                    print(f"note: MLflow fails ({type(error).__name__}); the curves follow later")
                warned = True
            if status != "RUNNING":
                return
            self.ended.wait(PAUSE_SECONDS)
