"""Differences from the reference that are of no known class."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from tiny_bundle import defective_pair, good_pair

from pcb_models.inspection.bundle import Bundle
from pcb_models.inspection.drawing import draw
from pcb_models.inspection.images import write_image
from pcb_models.inspection.inspector import Inspector
from pcb_models.inspection.postprocessing import pairwise_overlap
from pcb_models.inspection.quality import GROSS_DIFFERENCES
from pipelines.datasets.dataset import Box, Image
from pipelines.evaluation.differences import MIN_LIMITS, fit_difference_limits
from pipelines.prediction.outputs import write_coco_results
from pipelines.synthesis.scanning import rescan


@pytest.fixture
def blind(tiny_bundle, tmp_path):
    """Make inspectors whose network reports nothing."""

    def make(limits=MIN_LIMITS, **preprocessing):
        folder = shutil.copytree(tiny_bundle, tmp_path / "blind", dirs_exist_ok=True)
        bundle = Bundle.read(folder)
        replace(
            bundle,
            thresholds=dict.fromkeys(bundle.classes, 2),
            limits=replace(bundle.limits, max_differences=limits and list(limits)),
            preprocessing=replace(bundle.preprocessing, **preprocessing),
        ).write(folder)
        return Inspector(folder)

    return make


def damaged(kind):
    """Return a rescan with damage, its reference, and the damage's box."""
    _, reference = good_pair()
    image = reference.copy()
    box = {"particle": (200, 150, 208, 158), "corner": (0, 0, 90, 70)}.get(kind, (90, 90, 250, 220))
    part = image[box[1] : box[3], box[0] : box[2]]
    part[:] = {"particle": 255 - part, "stain": 0.7 * part}.get(kind, 0)
    return rescan(image, np.random.default_rng(0)), reference, np.array([box], float)


@pytest.mark.parametrize("tile", [640, 192])
@pytest.mark.parametrize("kind", ["particle", "corner", "hole", "stain"])
def test_damage_of_any_size_gets_one_box_and_does_not_pass(blind, kind, tile):
    image, reference, box = damaged(kind)
    result = blind(tile=tile, overlap=64).inspect(image, reference)
    assert result.verdict == "review"
    assert result.anomaly_score > 1
    [(label, score, found)] = result.detections
    assert (label, score > 0.5) == ("unknown", True)
    assert pairwise_overlap(np.array([found]), box).item() > 0.5 * np.prod(box[0, 2:] - box[0, :2])


def test_rescans_of_a_good_board_show_no_difference(blind):
    inspector, (_, reference) = blind(), good_pair()
    for seed in range(10):
        result = inspector.inspect(rescan(reference, np.random.default_rng(seed)), reference)
        assert (result.detections, result.anomaly_score < 1) == ([], True)


def test_a_bundle_without_fitted_limits_still_finds_gross_damage(blind, tiny_bundle):
    inspector = blind(Bundle.read(tiny_bundle).limits.max_differences)
    assert inspector.inspect(*damaged("hole")[:2]).detections[0].label == "unknown"


def test_it_can_be_turned_off(blind):
    result = blind(None).inspect(*damaged("particle")[:2])
    assert (result.detections, result.anomaly_score) == ([], None)


def test_a_known_defect_is_not_listed_twice(tiny_bundle):
    result = Inspector(tiny_bundle).inspect(*defective_pair()[:2])
    assert result.anomaly_score > 1
    assert "unknown" not in [found.label for found in result.detections]


def test_unknown_boxes_are_drawn_but_have_no_coco_id(blind, tmp_path):
    inspector, (image, reference, _) = blind(), damaged("particle")
    result = inspector.inspect(image, reference)
    assert "differs from a good board near x 2" in result.reason
    assert (draw(image, result.detections, inspector.bundle.classes) == (220, 0, 0)).all(2).any()
    write_coco_results(tmp_path / "boxes.json", {tmp_path: result}, inspector.bundle, None)
    assert json.loads((tmp_path / "boxes.json").read_text()) == []


def test_limits_allow_what_training_images_show_outside_their_defects(tiny_bundle, tmp_path):
    image, reference, [box] = damaged("particle")
    write_image(tmp_path / "a.png", image)
    write_image(tmp_path / "golden.png", reference)
    preprocessing = Bundle.read(tiny_bundle).preprocessing

    def speck_limit(boxes):
        images = [Image("a.png", boxes, reference="golden.png", width=4000, height=4000)]
        return fit_difference_limits(images, tmp_path, preprocessing, ["label"])[0]

    assert speck_limit([Box(*box, "spur")]) == MIN_LIMITS[0]
    assert speck_limit([Box(*box, "label")]) == speck_limit([]) > 2 * MIN_LIMITS[0]


@pytest.mark.parametrize(("unlabelled", "highest"), [(1, MIN_LIMITS), (4, GROSS_DIFFERENCES)])
def test_unlabelled_damage_does_not_blind_the_check(tiny_bundle, tmp_path, unlabelled, highest):
    image, reference, _ = damaged("hole")
    write_image(tmp_path / "bad.png", image)
    write_image(tmp_path / "golden.png", reference)
    names = ["bad.png"] * unlabelled + ["golden.png"] * 16
    images = [Image(name, [], reference="golden.png", width=4000, height=4000) for name in names]
    limits = fit_difference_limits(images, tmp_path, Bundle.read(tiny_bundle).preprocessing, [])
    assert limits[:2] == list(highest[:2])
    assert limits[2] <= GROSS_DIFFERENCES[2]


def test_neighbouring_differences_get_a_tight_box_each(blind):
    _, reference = good_pair()
    image, boxes = reference.copy(), np.array([[100, 100, 130, 130], [180, 100, 210, 130]])
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255 - image[y1:y2, x1:x2]
    found = sorted(call.box for call in blind().inspect(image, reference).detections)
    assert np.array(found) == pytest.approx(boxes, abs=16)


def test_the_worst_generated_scans_do_not_widen_the_limits(tiny_bundle, tmp_path):
    image, reference, _ = damaged("particle")
    write_image(tmp_path / "hard.png", image)
    write_image(tmp_path / "golden.png", reference)
    real = [
        Image(n, [], "", 4000, 4000, "golden.png") for n in ["hard.png"] * 4 + ["golden.png"] * 9
    ]
    generated = [replace(image, generated=True) for image in real]
    preprocessing = Bundle.read(tiny_bundle).preprocessing
    limits = [
        fit_difference_limits(own, tmp_path, preprocessing, [])[0] for own in (generated, real)
    ]
    assert limits[0] == MIN_LIMITS[0] < limits[1]
