"""Defects that are larger than a crop."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcb_models.config import ARCHITECTURES, ModelConfig
from pcb_models.data.augmentation import box_sizes, with_copies
from pcb_models.data.scales import at_each_scale, choose_shrinks
from pcb_models.data.shards import Example, read_shards, write_shards
from pcb_models.inspection.postprocessing import Detections, pairwise_iou
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.scales import add_large_defects, shrunk_copy
from pcb_models.inspection.verdicts import apply_thresholds
from pcb_models.network import IGNORED, Outputs, ignored_class
from pcb_models.training.hardware import Hardware
from pcb_models.training.loop import Trainer, Validation
from pcb_models.training.recipe import Choices, choose_crop, choose_recipe

SPOT, SCRATCH = 0, 1
LONG = Preprocessing(False, False, shrinks=((16, 1),), max_side=96)


def strip(seed):
    """Return 1600×256 pixels with three spots and a scratch of up to 1,400 px."""
    rng = np.random.default_rng(seed)
    pixels = rng.normal(110, 6, (256, 1600, 1)).astype(np.uint8)
    left, length, y, slant = rng.integers([10, 1000, 50, -20], [180, 1400, 200, 20]).tolist()
    cv2.line(pixels, (left, y), (left + length, y + slant), 200, 3)
    boxes = [[left, min(y, y + slant) - 8, left + length, max(y, y + slant) + 8]]
    for x, y in rng.integers(20, [1580, 236], (3, 2)).tolist():
        cv2.circle(pixels, (x, y), 8, 40, -1)
        boxes.append([x - 10, y - 10, x + 10, y + 10])
    return Example(pixels, np.array(boxes, float), np.array([SCRATCH, SPOT, SPOT, SPOT]))


def sized(*sizes):
    return np.array([[0, 0, *size] for size in sizes], float)


@pytest.mark.slow
def test_a_long_scratch_among_spots_is_found_as_one_box():
    strips, held_out = [strip(seed) for seed in range(60)], [strip(100 + n) for n in range(10)]
    boxes = np.concatenate([example.boxes for example in strips])
    crop = choose_crop(boxes, np.concatenate([example.labels for example in strips]), 1600)
    assert (crop, choose_shrinks(boxes, crop)) == (LONG.max_side, LONG.shrinks)
    examples = [copy for example in strips for copy in at_each_scale(example, LONG)]
    architecture, found = ARCHITECTURES["pcb-lite"], []
    recipe = choose_recipe("fast", examples, Choices(steps=300, crop=crop), architecture)
    validation = Validation(held_out, LONG, lambda images: found.extend(images) or {"ap": 1})
    config = ModelConfig(architecture, 2, colour=False)
    list(Trainer(config, recipe, examples, validation, Hardware.detect(gpu=False)).run())
    whole = 0
    for candidates, example in zip(found, held_out, strict=True):
        calls = apply_thresholds(candidates, np.full(2, 0.3))
        overlaps = pairwise_iou(calls.boxes[calls.labels == SCRATCH], example.boxes[:1])
        whole += len(overlaps) == 1 and overlaps.item() > 0.5
    assert whole >= 9


def test_only_several_boxes_that_no_crop_holds_add_a_scale():
    spots = [(20, 20)] * 50
    assert choose_shrinks(sized(*spots, *[(180, 40)] * 9), 96) == ()
    assert choose_shrinks(sized(*spots, *[(1400, 30)] * 2), 96) == ()
    assert choose_shrinks(sized(*spots, *[(1400, 30), (300, 300)] * 3), 96) == ((4, 4), (16, 1))
    rare_shapes = (1400, 30), (30, 300), (300, 300)
    assert choose_shrinks(sized(*spots, *rare_shapes), 96) == ((1, 4), (4, 4), (16, 1))


@given(st.lists(st.tuples(st.integers(4, 1500), st.integers(4, 250)), min_size=1, max_size=6))
def test_every_box_is_learnt_at_some_scale_and_is_background_at_none(sizes):
    boxes, labels = sized(*sizes), np.arange(len(sizes))
    settings = Preprocessing(
        False, False, shrinks=choose_shrinks(boxes.repeat(3, 0), 96), max_side=96
    )
    copies = at_each_scale(Example(np.zeros((256, 1600, 1), np.uint8), boxes, labels), settings)
    is_learnt = np.array([copy.labels == labels for copy in copies])
    is_ignored = np.array([copy.labels == ignored_class(labels) for copy in copies])
    assert is_learnt.any(0).all()
    assert (is_learnt | is_ignored).all()
    assert max(box_sizes(copy.without_ignored().boxes).max(initial=0) for copy in copies) <= 2 * 96


def test_shrunk_copies_and_ignored_areas_survive_the_shards(tmp_path):
    example = strip(0)._replace(labels=np.array([SCRATCH, SPOT, SPOT, IGNORED]))
    write_shards(tmp_path / "shards", at_each_scale(example, LONG))
    full, shrunk = read_shards(tmp_path / "shards")
    assert (full.shrunk, shrunk.shrunk, shrunk.pixels.shape) == (False, True, (256, 100, 1))
    assert full.labels.tolist() == [ignored_class(SCRATCH), SPOT, SPOT, IGNORED]
    assert shrunk.labels.tolist() == [SCRATCH, ignored_class(SPOT), ignored_class(SPOT), IGNORED]


def test_a_shrunk_copy_is_the_mean_of_each_cell_across_blocks():
    pixels = np.random.default_rng(0).integers(0, 256, (1100, 2050, 6), np.uint8)
    shrunk = shrunk_copy(pixels, (16, 4))
    assert shrunk.shape == (275, 129, 6)
    means = pixels[:, :2048].reshape(275, 4, 128, 16, 6).mean((1, 3))
    assert np.abs(shrunk[:, :128] - means).max() <= 0.5


def test_an_augmented_copy_keeps_a_long_box_thin():
    example = strip(0)
    copies = with_copies(example, "fast", 10, np.random.default_rng(0))
    assert (
        max(box_sizes(copy.boxes)[0, 1] for copy in copies) < 1.2 * box_sizes(example.boxes)[0, 1]
    )


@pytest.mark.parametrize(
    ("score", "kept", "left"), [(0.6, [0.9, 0.8], 30), (0.2, [0.9, 0.8, 0.7, 0.2], 80)]
)
def test_a_sure_defect_takes_in_its_fragments_but_no_other_class(score, kept, left):
    def network(pixels):
        return Outputs(np.array([[[5.0, 40, 95, 70]]]), np.array([[[0, score]]], np.float32))

    boxes = np.array([[30.0, 45, 120, 65], [500, 45, 520, 65], [900, 45, 990, 65]])
    fragments = Detections(boxes, np.array([0.9, 0.8, 0.7]), np.array([SCRATCH, SPOT, SCRATCH]))
    found = add_large_defects(fragments, network, strip(0).pixels, LONG)
    assert found.scores.tolist() == pytest.approx(kept)
    assert [left, 40, 1520, 70] in found.boxes.tolist()
