"""A run's identity follows its resolved settings and its own model's code, and nothing else."""

import shutil
from pathlib import Path

import pytest

from pcb_models.data.shards import write_shards
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.training import recipe
from pipelines import fingerprint
from pipelines.experiments import trials
from pipelines.params import Params
from pipelines.services.storage.stores import FolderStore
from pipelines.training.minutes import fit_to_minutes
from pipelines.training.prepared import Prepared
from pipelines.training.spec import Pretrained, RunPlan, specify_run
from pipelines.workspace import Workspace

MODELS = ("yolo-ums", "yolov5s", "pcb-lite")


@pytest.fixture
def workspace(tmp_path, examples):
    workspace = Workspace.at(tmp_path)
    prepare(workspace, examples[:8])
    workspace.manifest.touch()
    (tmp_path / "data.dvc").write_text("outs: [{md5: none}]")
    return workspace


def prepare(workspace, examples, classes="abcdef"):
    shutil.rmtree(workspace.prepared, ignore_errors=True)
    digests = [
        write_shards(workspace.prepared / name, examples) for name in ("train", "validation")
    ]
    ids = {name: ord(name) for name in classes}
    Prepared(ids, Preprocessing(False, True), True, digests, []).write(workspace.prepared)


@pytest.fixture
def keys(tmp_path, workspace, monkeypatch):
    """Gives each model's key, from a copy of the source."""
    for package in fingerprint.PACKAGES:
        shutil.copytree(Path(__file__).parents[2] / package, tmp_path / package)
    monkeypatch.setattr(fingerprint, "SOURCE", tmp_path)

    def of_each(pretrained=None, **train):
        fingerprint._parse.cache_clear()
        settings = {name: Params(model={"name": name}, train=train) for name in MODELS}
        return {n: specify_run(workspace, p, pretrained, set()).key for n, p in settings.items()}

    return of_each


def changed(before, after):
    return {name for name in MODELS if before[name] != after[name]}


@pytest.mark.parametrize(
    ("file", "models"),
    [
        ("training/optimisers.py", MODELS),
        ("layers/conv.py", MODELS),
        ("heads/anchor_free.py", ["yolo-ums", "pcb-lite"]),
        ("necks/umsfpn.py", ["yolo-ums"]),
        ("layers/transformer.py", ["yolo-ums"]),
        ("heads/anchor_based.py", ["yolov5s"]),
        ("heads/anchors.py", ["yolov5s"]),
        ("backbones/lite.py", ["pcb-lite"]),
        ("backbones/dense_hrnet.py", []),
    ],
)
def test_only_a_models_own_code_counts(keys, tmp_path, file, models):
    before, path = keys(), tmp_path / "pcb_models" / file
    path.write_text(path.read_text() + "X = 1")
    assert changed(before, keys()) == set(models)


@pytest.mark.parametrize(
    ("default", "train", "models"),
    [
        ("FINE_TUNING_RATE", {"init": 1}, MODELS),
        ("FINE_TUNING_RATE", {}, []),
        ("MIN_VALIDATION_BOXES", {}, MODELS),
    ],
)
def test_a_default_counts_where_it_is_used(keys, monkeypatch, default, train, models):
    before = keys(**train)
    monkeypatch.setattr(recipe, default, 1)
    assert changed(before, keys(**train)) == set(models)


def test_a_setting_counts_by_its_value_and_the_placement_does_not(keys):
    placement = {"workers": 4, "min_workers": 2, "checkpoint_seconds": 5, "compile": True}
    assert changed(keys(), keys(steps=2200, **placement)) == {"pcb-lite"}
    assert changed(keys(), keys(seed=1)) == set(MODELS)


def test_pixels_labels_and_the_order_of_classes_count_and_the_commit_does_not(
    keys, workspace, examples, monkeypatch
):
    before, first = keys(), examples[0]
    for other in (first._replace(pixels=first.pixels ^ 1), first._replace(boxes=first.boxes + 1)):
        prepare(workspace, [other, *examples[1:8]])
        assert changed(before, keys()) == set(MODELS)
    prepare(workspace, examples[:8], "bacdef")
    assert changed(before, keys()) == set(MODELS)

    prepare(workspace, examples[:8])
    monkeypatch.setenv("PCB_COMMIT", "another")
    assert keys() == before


def test_pretrained_weights_count_by_their_content_and_not_by_their_name(keys):
    def start(version, digest):
        return keys(Pretrained(version=version, sha256=digest, classes=[], anchors=None), init=1)

    assert start("a/1", "1") == start("b/2", "1")
    assert changed(start("a/1", "1"), start("a/1", "2")) == set(MODELS)


def test_a_gpus_larger_batch_has_checkpoints_of_its_own(workspace):
    def identities(**train):
        spec = specify_run(workspace, Params(train=train), None, set())
        return {RunPlan.resolve(spec, gpu).identity for gpu in (False, True)}

    assert (len(identities(steps=1)), len(identities(steps=1, batch=24))) == (2, 1)


def test_minutes_are_turned_into_steps_once(workspace, monkeypatch):
    timings = []

    def on_workers(work):
        timings.append(work(None))

    def planned(minutes):
        params = Params(model={"name": "pcb-lite"}, train={"minutes": minutes, "batch": 4})
        plan = RunPlan.resolve(specify_run(workspace, params, None, set()), gpu=False)
        return fit_to_minutes(plan, on_workers)

    monkeypatch.setattr("pipelines.training.minutes.MIN_TIMED_SECONDS", 0.05)
    short, again, long = planned(1), planned(1), planned(100)
    assert (len(timings), again.identity, again.recipe) == (2, short.identity, short.recipe)
    assert 1 < short.recipe.steps < long.recipe.steps
    assert long.spec.key != short.spec.key
    assert short.recipe.plain_steps == min(3000, round(0.4 * short.recipe.steps))
    planned(None)
    assert len(timings) == 2


def test_a_trial_is_not_taken_for_the_run_that_fits_the_minutes(workspace, monkeypatch):
    monkeypatch.setattr(trials, "_with_data", lambda place, _: place)  # it is prepared already
    timed = Params(train={"minutes": 1})
    [trial] = trials.plan_trials(workspace, [timed], FolderStore(workspace.state))
    assert trial.spec.key == specify_run(workspace, Params(), None, set()).key
    assert trial.spec.key != specify_run(workspace, timed, None, set()).key
