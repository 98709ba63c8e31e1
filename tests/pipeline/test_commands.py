import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from running import SCRIPTS, run

from pcb_models.inspection.images import read_image
from pcb_models.inspection.inspector import Inspector
from pcb_models.inspection.merging import pairwise_iou
from pipelines.datasets.reading import read_labels


def pcb_json(*arguments):
    return json.loads(subprocess.check_output([SCRIPTS / "pcb", *arguments, "--json"]))


def test_help_imports_nothing_heavy():
    code = "import sys, pipelines.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded
    assert not {"torch", "numpy", "cv2", "mlflow", "ray", "dvc", "pydantic"} & set(loaded)


def test_models():
    listed = pcb_json("models")
    assert listed[0] == {
        "name": "yolo-ums",
        "parameters": 2_665_091,
        "fused_parameters": 2_642_515,
        "gflops": 7.41,
    }
    assert {"yolo-dhgc", "yolo11n", "yolov5s"} < {row["name"] for row in listed}


def test_predict_finds_the_defects_by_folder_registry_and_array(workspace):
    arguments = ["data/images", "--reference", "data/references"]
    results = pcb_json("predict", "release", *arguments, "--draw", "pictures")
    assert results == pcb_json("predict", "models:/pcb-defects@champion", *arguments)
    assert len(list(workspace.glob("pictures/*.png"))) == len(results) == 40

    dataset, hits = read_labels(workspace / "data"), []
    for image, result in zip(dataset.images, results, strict=True):
        boxes = np.array([found["box"] for found in result["detections"]]).reshape(-1, 4)
        hits += (pairwise_iou(dataset.arrays(image)[0], boxes) > 0.5).any(1).tolist()
        assert (result["verdict"] == "reject") == bool(len(boxes))
    assert np.mean(hits) > 0.5

    pair = map(read_image, dataset.images[0].paths(workspace / "data"))
    boxes = Inspector(workspace / "release").inspect(*pair).detections.boxes
    assert boxes == pytest.approx(np.array([d["box"] for d in results[0]["detections"]]), abs=0.02)


def test_predict_never_passes_what_it_cannot_judge(workspace):
    (workspace / "new").mkdir()
    for name in ("board000_a.jpg", "board001_a.jpg", "stranger.jpg"):
        shutil.copy("data/references/board000.jpg", workspace / "new" / name)
    (workspace / "new/board002_a.jpg").write_text("no picture")
    results = pcb_json("predict", "release", "new", "--reference", "data/references")
    assert [result["verdict"] for result in results[1:]] == ["review"] * 3
    reasons = ["does not match", "broken image", "no reference"]
    assert all(
        reason in result["reason"] for reason, result in zip(reasons, results[1:], strict=True)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict release data/images", "give --reference"),
        ("predict release lost", "lost: no such file"),
        ("predict data data/images", "not a model bundle"),
        ("predict models:/pcb-defects@nobody data/images", "has the alias nobody"),
        ("init .", "not an empty folder"),
    ],
)
def test_mistakes_give_one_line(first_run, arguments, message):
    [line] = run(first_run.root, "pcb", *arguments.split(), status=1).output.splitlines()
    assert message in line


def test_heatmap(workspace):
    run(
        workspace,
        "pcb",
        "heatmap",
        "release",
        "data/images/board000_0.jpg",
        "--reference",
        "data/references",
    )
    assert read_image(workspace / "board000_0.jpg.heat.png").shape == (160, 192, 3)
