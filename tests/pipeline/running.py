"""Running the real commands, as a user would."""

import contextlib
import os
import re
import signal
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil
import yaml

from pipelines.params import Params

SCRIPTS = Path(sysconfig.get_path("scripts"))
SMALL = {
    "train.steps": 120,
    "train.batch": 12,
    "train.crop": 64,
    "augment.copies": 1,
    "promote.min_ap50": 0.1,
}


@dataclass
class Outcome:
    status: int
    output: str
    survivors: list[str]

    @property
    def stages(self):
        return re.findall(r"Running stage '(\w+)'", self.output)

    @property
    def errors(self):
        assert "Traceback" not in self.output
        return [line for line in self.output.splitlines() if line.startswith("error:")]


def run(folder, program, *arguments, wrapper=(), env=None, status=0, on=None):
    """`on` is a text and a function to call, with the process, once the output shows it."""
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW", "RAY", "AWS", "DVC_NO"))
    }
    inherited.pop("CI", None)  # it would hide telemetry, which libraries turn off under CI
    command = [*wrapper, str(SCRIPTS / program), *map(str, arguments)]
    with NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=inherited | (env or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        seen, deadline = set(), time.monotonic() + 900
        try:
            while process.poll() is None:
                assert time.monotonic() < deadline, "the command hangs"
                with contextlib.suppress(psutil.Error):
                    seen |= set(psutil.Process(process.pid).children(recursive=True))
                if on and on[0] in Path(log.name).read_text(errors="replace"):
                    on, action = None, on[1]
                    action(process)
                time.sleep(0.2)
            survivors = [" ".join(child.cmdline()) for child in seen if _alive(child)]
        finally:
            process.kill()
            for child in filter(_alive, seen):
                child.kill()
        outcome = Outcome(process.returncode, Path(log.name).read_text(errors="replace"), survivors)
    assert status in (None, outcome.status), outcome.output
    return outcome


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


def write_params(folder, changes=None):
    """The defaults, made small, whatever the checkout's own params.yaml now says."""
    content = Params().model_dump(mode="json")
    content["augment"]["style"] = "auto"
    for key, value in (SMALL | (changes or {})).items():
        section, name = key.split(".")
        content[section][name] = value
    (folder / "params.yaml").write_text(yaml.safe_dump(content))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
