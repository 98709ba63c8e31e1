"""The register and promote stages, against a real MLflow store."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from running import contents

from pcb_models.errors import InputError
from pcb_models.inspection.bundle import Bundle
from pipelines.params import Params, Promote
from pipelines.services.registry import Registry
from pipelines.services.tracking import Run, metric_key
from pipelines.stages import promote, register
from pipelines.workspace import Workspace

HERE = Workspace()


@pytest.fixture
def registry(workspace):
    """A new, empty store, with the workspace's bundle as its first champion."""
    (workspace / "mlflow.db").unlink()
    for folder in ("mlruns", "release"):
        shutil.rmtree(workspace / folder)
    assert submit()["verdict"] == "promoted"
    return Registry(HERE, "pcb-defects")


def submit(**rules):
    params = Params(promote=Promote(min_ap50=0, **rules))
    register.run(HERE, params)
    promote.run(HERE, params)
    return json.loads(HERE.decision.read_text())


def change_thresholds():
    bundle = Bundle.read(HERE.bundle)
    dataclasses.replace(bundle, thresholds=dict.fromkeys(bundle.classes, 0.123)).write(HERE.bundle)


def test_a_refusal_stands_until_the_rules_change(registry):
    first = contents(HERE.release)
    change_thresholds()
    decision = submit(min_gain=0.05)
    assert (decision["version"], decision["verdict"], decision["champion"]) == (2, "refused", 1)
    assert submit(min_gain=0.05)["reason"].startswith("judged earlier")
    assert contents(HERE.release) == first

    assert submit()["champion"] == 2 == registry.with_alias("champion").number
    assert contents(HERE.release) == contents(HERE.bundle) != first

    # An alias moved by hand is followed, and the newer version does not come back by itself.
    registry.set_alias("champion", registry.get(1))
    assert submit()["champion"] == 1
    assert contents(HERE.release) == first

    # A damaged release is mended, and other lineage makes no other model.
    (HERE.release / "model.onnx").write_text("damaged")
    dataclasses.replace(Bundle.read(HERE.bundle), lineage={}).write(HERE.bundle)
    assert submit()["version"] == 2
    assert contents(HERE.release) == first


def test_a_version_that_was_tampered_with_is_not_promoted(registry):
    first = contents(HERE.release)
    change_thresholds()
    register.run(HERE, Params())
    Path(registry.get(2).source.removeprefix("file://"), "model.onnx").write_text("changed")
    with pytest.raises(InputError, match=r"version 2 .*model.onnx"):
        submit()
    assert registry.with_alias("champion").number == 1
    assert contents(HERE.release) == first


def test_a_moved_workspace_goes_on_promoting(registry, workspace, monkeypatch):
    moved = workspace.rename(workspace.with_name("moved"))
    monkeypatch.chdir(moved)
    change_thresholds()
    assert submit()["champion"] == 2
    assert not workspace.exists()


def test_any_class_name_can_be_logged(workspace):
    names = ["a,b", "a;b", "a 2c b", "a/b", "..", "mAP@50 (B)", "短路"]
    tracked = Run(HERE, "names", "names")
    tracked.log_scores({name: number for number, name in enumerate(names)})
    logged = tracked.client.get_run(tracked.id).data.metrics
    assert [logged[metric_key("final", name)] for name in names] == list(range(len(names)))
