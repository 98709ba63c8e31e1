"""Ray's Jobs API: submit work, or find it running, and follow it to its end."""

import contextlib
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from pcb_models.errors import InputError
from pipelines.fingerprint import PACKAGES, SOURCE

ORDER = "order.json"
MOST_CRASHES = 5
OWN_FAILURES = (1, 2, 126, 127)  # exit statuses: an error, or no Python to start
OUT_OF_REACH_SECONDS = 600


class Jobs:
    def __init__(self, address: str) -> None:
        try:
            self.client = JobSubmissionClient(address)
        except (AuthenticationError, ConnectionError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"RAY_ADDRESS {address}: {cause} Check that Ray's dashboard listens there, and "
                "that RAY_AUTH_MODE=token and RAY_AUTH_TOKEN are set to the cluster's"
            ) from None

    def run(self, name: str, work: Callable[..., None], order: BaseModel) -> None:
        """Only a job that succeeded returns. One whose driver was killed is submitted again."""
        for _ in range(MOST_CRASHES):
            job, running = self._latest(name)
            try:
                if running:
                    print(f"picking up Ray job {job}")
                else:
                    self._submit(job, work, order)
                    print(f"submitted Ray job {job}; Ctrl-C stops it, a lost connection does not")
                end = self._follow(job)
            except KeyboardInterrupt:
                self._stop(job)
                raise
            if end and end.status == JobStatus.SUCCEEDED:
                return
            if end and end.status == JobStatus.STOPPED:
                raise InputError(f"Ray job {job} was stopped; the same command resumes it")
            if end and end.driver_exit_code in OWN_FAILURES:
                raise InputError(f"Ray job {job} failed with exit status {end.driver_exit_code}")
            print(f"note: Ray job {job} was lost: {_first_line(end)}")
        raise InputError(f"{MOST_CRASHES} Ray jobs were lost in a row; is the head out of memory?")

    def _details(self, job: str) -> JobDetails | None:
        try:
            return self.client.get_job_info(job)
        except RuntimeError as error:
            if "status code 404" in str(error):
                return None
            raise

    def _latest(self, name: str) -> tuple[str, bool]:
        """The id of the job that runs under this name, or else a new one: Ray never reuses one."""
        for number in itertools.count(1):
            job = f"pcb-{name}-{number}"
            details = self._details(job)
            if details is None or not details.status.is_terminal():
                break
        return job, details is not None

    def _submit(self, job: str, work: Callable[..., None], order: BaseModel) -> None:
        """Sends our own code and the order. Nothing else of this machine or its environment."""
        with tempfile.TemporaryDirectory() as folder:
            for file in (f for package in PACKAGES for f in (SOURCE / package).rglob("*.py")):
                copy = folder / file.relative_to(SOURCE)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            Path(folder, ORDER).write_text(order.model_dump_json())
            function = f"{work.__module__}:{work.__name__}"
            passed = {k: v for k, v in os.environ.items() if k == "MLFLOW_EXPERIMENT_NAME"}
            self.client.submit_job(
                submission_id=job,
                entrypoint=f"python -m pipelines carry-out {function} {ORDER}",
                runtime_env={"working_dir": folder, "env_vars": passed},
            )

    def _follow(self, job: str) -> JobDetails | None:
        """Prints the log as it grows. None means that the cluster no longer knows the job."""
        shown, heard = 0, time.monotonic()
        while True:
            try:
                if (details := self._details(job)) is None:
                    return None
                lines = self.client.get_job_logs(job).split("\n")[:-1]
            except (OSError, RuntimeError):
                if time.monotonic() - heard > OUT_OF_REACH_SECONDS:
                    raise InputError(
                        f"Ray job {job} is out of reach; the same command picks it up again"
                    ) from None
            else:
                for line in lines[shown:]:
                    print(line)
                shown, heard = max(shown, len(lines)), time.monotonic()
                if details.status.is_terminal():
                    return details
            time.sleep(2)

    def _stop(self, job: str) -> None:
        with contextlib.suppress(RuntimeError):  # it was not submitted yet
            self.client.stop_job(job)
            print(f"stopped Ray job {job}")


def _first_line(details: JobDetails | None) -> str:
    return str(details.message).partition("\n")[0][:200] if details else "the cluster restarted"
