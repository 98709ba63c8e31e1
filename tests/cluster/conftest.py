import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from .lab import Lab, own_network
from .team import Team


@pytest.fixture(scope="package")
def lab():
    if missing := [name for name in ("weed", "postgres", "ip") if not shutil.which(name)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_network())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lab", dir="/var/tmp"))
        lab = Lab(Path(folder))
        stack.callback(lab.stop)
        lab.start()
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in lab.variables.items():
            patch.setenv(name, value)
        yield lab


@pytest.fixture(scope="package")
def team(lab, boards):
    """A workspace whose pipeline has run once, undisturbed, by `ray job submit`."""
    team = Team(lab, boards)
    team.submit()
    return team
