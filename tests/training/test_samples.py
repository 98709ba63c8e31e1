"""Whatever is done to an image, its boxes must stay on the defect."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcb_models.config import ARCHITECTURES
from pcb_models.training import shards
from pcb_models.training.batches import quilts
from pcb_models.training.crops import CropSampler
from pcb_models.training.geometry import choose_crop, choose_scale
from pcb_models.training.mosaic import MosaicSampler
from pcb_models.training.recipe import Choices, fast_recipe, paper_recipe
from pcb_models.training.shards import Example, read_shards, write_shards
from pcb_models.training.transforms import rotated
from pipelines.datasets.copies import usual_copies, with_copies

seeds = st.integers(0, 10_000)


def marked(height=150, width=220, planes=2):
    """Black, with one white box in image and reference."""
    pixels = np.zeros((height, width, planes), np.uint8)
    pixels[40:62, 30:60] = 255
    return Example(pixels, np.array([[30.0, 40, 60, 62]]), np.array([3]))


def extent(plane):
    rows, columns = np.nonzero(plane > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@given(seeds, st.sampled_from([(150, 220), (70, 80)]))
def test_crops(seed, size):
    examples = [marked(*size)]
    recipe = fast_recipe(examples, Choices(100, batch=24, seed=seed))
    sample = CropSampler(examples, recipe)
    crops = [sample(seed % 100, index) for index in range(24)]
    assert sum(len(crop.labels) for crop in crops) >= 12
    for pixels, boxes, _ in crops:
        assert pixels.shape == (96, 96, 2)
        for box in boxes:
            assert np.abs(box - extent(pixels[..., 0])).max() <= 1
        assert len(boxes) or (pixels[..., 0] > 127).sum() < 30 * 22 * 1.35**2 / 2
    assert np.array_equal(sample(seed % 100, 5).pixels, crops[5].pixels)


@pytest.mark.parametrize(
    ("count", "most", "shapes"),
    [
        (24, 6, [(4, 6)]),
        (24, 2, [(2, 2)] * 6),
        (16, 8, [(4, 4)]),
        (23, 6, [(4, 6)]),
        (7, 6, [(2, 4)]),
    ],
)
def test_quilts(count, most, shapes):
    sample = CropSampler([marked()], fast_recipe([marked()], Choices(100)))
    crops = [sample(99, index) for index in range(count)]
    images = quilts(crops, most)
    assert [(image.pixels.shape[0] / 96, image.pixels.shape[1] / 96) for image in images] == shapes
    assert sum(len(image.labels) for image in images) >= sum(len(crop.labels) for crop in crops)
    for pixels, boxes, _ in images:
        assert all(pixels[y1:y2, x1:x2].all() for x1, y1, x2, y2 in boxes.astype(int))


def test_crops_vary_early_and_never_at_the_end():
    example = marked(96, 96)
    sample = CropSampler([example], fast_recipe([example], Choices(100)))
    early, late = ({tuple(sample(step, i).boxes[0]) for i in range(100)} for step in (0, 99))
    assert len(early) > 50
    assert late == {(30, 40, 60, 62)}
    pixels = sample(0, 0).pixels
    assert not np.array_equal(pixels[..., 0], pixels[..., 1])  # the reference is a little off


@given(seeds, st.sampled_from([2, 6]))
def test_mosaics(seed, planes):
    examples = [marked(96, 128, planes)]
    recipe = paper_recipe(examples, Choices(3000, crop=128, seed=seed), ARCHITECTURES["yolo-ums"])
    for step in (0, 2999):
        pixels, boxes, _ = MosaicSampler(examples, recipe)(step, 0)
        assert pixels.shape == (128, 128, planes)
        assert np.array_equal(*np.dsplit(pixels, 2))
        for x1, y1, x2, y2 in boxes.round().astype(int):
            assert (pixels[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2] > 140).all()


@given(seeds, st.sampled_from(["fast", "yolo-ums", "yolo-dhgc"]), st.sampled_from([2, 6]))
def test_offline_copies(seed, style, planes):
    original = marked(110, 100, planes)
    first, *copies = with_copies(original, style, 2, np.random.default_rng(seed))
    assert first is original
    assert len(copies) == 2
    for pixels, boxes, _ in copies:
        assert np.abs(boxes[0] - extent(pixels[..., 0])).max() < 6
        assert np.abs(np.subtract(extent(pixels[..., 0]), extent(pixels[..., -1]))).max() <= 2


def test_numbers_of_copies():
    assert 555 * (1 + usual_copies("yolo-dhgc", 555, 10**10)) == 3330
    sets = [(10, 10**7), (900, 10**7), (300, 10**10)]
    assert [usual_copies("fast", images, size) for images, size in sets] == [4, 0, 0]


def test_a_quarter_turn_is_exact():
    pixels, boxes, _ = rotated(marked(100, 100), 90)
    assert boxes[0].tolist() == pytest.approx(extent(pixels[..., 0]), abs=1e-3)


@pytest.mark.parametrize(("side", "scale", "crop"), [(35, 1, 96), (7, 2.83, 96), (200, 0.25, 96)])
def test_scale_and_crop_follow_the_boxes(side, scale, crop):
    boxes = np.array([[0, 0, side, side]] * 10, float)
    assert choose_scale(boxes) == pytest.approx(scale, abs=0.01)
    assert choose_crop(boxes * scale, np.zeros(10), 5000) == crop


def test_small_defects_stop_the_shrinking():
    boxes = np.array([[0, 0, 300, 300]] * 8 + [[0, 0, 9, 9]] * 2, float)
    assert choose_scale(boxes) == 1
    assert [choose_crop(boxes, np.zeros(10), longest) for longest in (5000, 310)] == [384, 320]


def test_a_rare_class_of_large_defects_fits_the_crop():
    boxes = np.array([[0, 0, 30, 30]] * 98 + [[0, 0, 200, 200]] * 2, float)
    assert choose_crop(boxes, np.array([0] * 98 + [1] * 2), 5000) == 256


def test_shards_round_trip(examples, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 200_000)
    digest = write_shards(tmp_path / "a", examples)
    assert len(list(tmp_path.glob("a/*.bin"))) > 5
    for written, read in zip(examples, read_shards(tmp_path / "a"), strict=True):
        assert all(np.array_equal(a, b) for a, b in zip(written, read, strict=True))
    darker = [example._replace(pixels=example.pixels // 2) for example in examples]
    assert write_shards(tmp_path / "b", examples) == digest != write_shards(tmp_path / "c", darker)
