from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcb_models.errors import InputError
from pcb_models.inspection.differences import DifferenceMap
from pcb_models.inspection.images import write_image
from pcb_models.inspection.inspector import Inspector
from pcb_models.inspection.preprocessing import InputLoader, Preprocessing
from pcb_models.inspection.quality import GROSS_DIFFERENCES
from pipelines.datasets.dataset import Image
from pipelines.datasets.references import References
from pipelines.evaluation.differences import moves_on_fixture
from pipelines.synthesis.sample import draw_layout


def board(seed, colour=False, size=(480, 640)):
    copper = draw_layout(*size, np.random.default_rng(seed)).copper
    tones = np.array([[20, 90, 50], [200, 160, 70]] if colour else [210, 40], np.uint8)
    return cv2.GaussianBlur(tones[copper], (0, 0), 1)


def load(reference, image):
    return InputLoader(Preprocessing(colour=image.ndim == 3, reference=True)).load(image, reference)


def align(reference, image):
    model_input = load(reference, image)
    return np.dsplit(model_input.pixels, 2)[1].reshape(image.shape), model_input.matches


def displaced(image, x, y, degrees, zoom):
    size = image.shape[1::-1]
    warp = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), degrees, zoom)
    warp[:, 2] += x, y
    return cv2.warpAffine(image, warp, size, borderMode=cv2.BORDER_REPLICATE), warp


def error(found, warp, size):
    corners = np.array([[x, y, 1] for x in (0.1, 0.9) for y in (0.1, 0.9)]) * [*size[::-1], 1]
    return np.abs(corners @ (found - warp).T).max()


shifts = st.floats(-30, 30)


@given(st.integers(0, 99), shifts, shifts, st.floats(-3, 3), st.floats(0.97, 1.03), st.booleans())
def test_a_moved_and_relit_reference_comes_back(seed, x, y, degrees, zoom, colour):
    image = board(seed, colour)
    moved, warp = displaced(image, x, y, degrees, zoom)
    lamp = np.linspace(0.6, 0.9, 640)[:, None]
    reference = (np.atleast_3d(moved) * lamp + 10).astype(np.uint8).reshape(image.shape)
    assert error(load(reference, image).warp, warp, (480, 640)) < 1
    assert cv2.absdiff(align(reference, image)[0], image)[64:-64, 64:-64].mean() < 6


def test_a_panel_is_aligned_below_a_pixel_and_its_windows_fit_together():
    image = np.vstack([np.hstack([board(5 * r + c) for c in range(5)]) for r in range(6)])
    moved, warp = displaced(image, 41.3, -27.6, 0.7, 1.002)
    model_input = load(moved, image)
    assert error(model_input.warp, warp, image.shape) < 0.2
    window = slice(2000, 2300), slice(900, 1500)
    assert cv2.absdiff(model_input[window], model_input.pixels[window]).mean() < 0.5


def test_each_board_of_a_panel_is_aligned_and_its_defects_remain():
    offsets = np.random.default_rng(0).uniform(-3, 3, (3, 3, 2))
    image, reference = (
        np.block(
            [
                [displaced(board(3 * r + c), *(k * offsets[r, c]), 0, 1)[0] for c in range(3)]
                for r in range(3)
            ]
        )
        for k in (0, 1)
    )
    defect = np.s_[700:712, 950:962]
    image[defect] = np.where(image[defect] > 125, 40, 210)
    aligned, matches = align(reference, image)
    assert matches
    assert cv2.absdiff(aligned, image).mean() < cv2.absdiff(reference, image).mean() / 4
    assert cv2.absdiff(aligned, image)[defect].mean() > 100


def distorted(image, barrel, tilt):
    """Through a lens that moves the corners by the fraction `barrel`, from an angle."""
    middle = np.array(image.shape[1::-1]) / 2
    points = (np.dstack(np.indices(image.shape)[::-1]) - middle) / np.hypot(*middle)
    factor = (1 + barrel * np.square(points).sum(2)) / (1 + points @ tilt)
    positions = (points * factor[..., None] * np.hypot(*middle) + middle).astype(np.float32)
    return cv2.remap(image, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


@pytest.mark.parametrize("across", [1, 2, 4])
@pytest.mark.parametrize(
    ("barrel", "tilt"), [(-0.03, (0, 0)), (0, (0.02, -0.01)), (0.02, (0, 0.02))]
)
def test_distortion_and_perspective_are_followed_and_a_defect_remains(across, barrel, tilt):
    reference = np.block([[board(4 * r + c) for c in range(across)] for r in range(across)])
    image, defect = distorted(reference, barrel, tilt), np.s_[200:230, 300:330]
    image[defect] = np.where(image[defect] > 125, 40, 210)
    aligned, matches = align(reference, image)
    difference = cv2.absdiff(aligned, image)
    assert matches
    assert difference[defect].mean() > 130
    difference[defect], rim = 0, 20 * across
    assert np.mean(difference[rim:-rim, rim:-rim] > 60) < 0.001


def on_a_fixture(piece, x, y, zoom=1):
    noise = np.random.default_rng(0).uniform(0, 255, (100, 130)).astype(np.uint8)
    scene = cv2.resize(noise, (780, 600), interpolation=cv2.INTER_CUBIC)
    scene[y : y + piece.shape[0], x : x + piece.shape[1]] = piece
    return cv2.resize(scene, None, fx=zoom, fy=zoom)


def unknown_boxes(reference, image):
    model_input = load(reference, image)
    assert model_input.matches
    differences = DifferenceMap.without(model_input, np.zeros((0, 4)))
    return differences.find(GROSS_DIFFERENCES)[1].boxes


@pytest.mark.parametrize("zoom", [1, 3])
@pytest.mark.parametrize("size", [(360, 480), (480, 640)])
@pytest.mark.parametrize(("x", "y"), [(70, 60), (95, 60), (48, 83), (76, 56)])
def test_a_board_may_lie_elsewhere_on_its_fixture(x, y, size, zoom):
    reference, piece = on_a_fixture(board(0, size=size), 70, 60, zoom), board(0, size=size)
    assert len(unknown_boxes(reference, on_a_fixture(piece, x, y, zoom))) == 0
    piece[200:230, 300:330] = 255 - piece[200:230, 300:330]
    [box] = unknown_boxes(reference, on_a_fixture(piece, x, y, zoom))
    assert box / zoom == pytest.approx(np.add([300, 200, 330, 230], [x, y, x, y]), abs=40)


@pytest.mark.parametrize("x", [95, 45])
def test_a_broken_corner_is_not_taken_for_the_fixture(x):
    image = on_a_fixture(board(0), x, 60)
    corner = np.s_[60:100, x : x + 40]
    image[corner] = on_a_fixture(board(0)[:0], 0, 0)[corner]
    assert len(unknown_boxes(on_a_fixture(board(0), 70, 60), image)) == 1


@pytest.mark.parametrize(("move", "missing"), [(25, 20), (60, 55), (100, 90)])
def test_a_missing_strip_on_the_leading_side_is_not_taken_for_the_fixture(move, missing):
    piece = board(0, size=(360, 480))
    image = on_a_fixture(piece[:, :-missing], 70 + move, 60)
    assert load(on_a_fixture(piece, 70, 60), image).background is None


def test_a_moved_board_passes_only_if_training_has_shown_such_boards(tiny_bundle, tmp_path):
    reference = on_a_fixture(board(0), 70, 60)
    write_image(tmp_path / "reference.png", reference)
    images = [Image(f"{x}.png", [], reference="reference.png") for x in (45, 55, 95, 70)]
    for image in images:
        write_image(tmp_path / image.file, on_a_fixture(board(0), int(image.file[:2]), 60))
    inspector = Inspector(tiny_bundle)
    assert moves_on_fixture(images, tmp_path, inspector.bundle.preprocessing)
    assert not moves_on_fixture(images[1:], tmp_path, inspector.bundle.preprocessing)

    assert "has moved against" in inspector.inspect(tmp_path / "95.png", reference).reason
    inspector.predictor.limits = replace(inspector.predictor.limits, moves_on_fixture=True)
    assert inspector.inspect(tmp_path / "95.png", reference).verdict == "pass"


def test_a_misplaced_part_is_not_taken_for_the_board():
    reference, image = board(0), board(0)
    reference[100:300, 100:350] = image[100:300, 115:365] = board(1)[:200, :250]
    assert len(unknown_boxes(reference, image)) > 0


def test_a_reference_may_have_another_resolution():
    aligned, matches = align(cv2.resize(board(0), None, fx=1.25, fy=1.25), board(0))
    assert matches
    assert cv2.absdiff(aligned, board(0)).mean() < 4


def test_a_reference_may_have_another_size():
    aligned, matches = align(board(0), board(0)[10:450, 5:600])
    assert matches
    assert cv2.absdiff(aligned, board(0)[10:450, 5:600]).mean() < 2


@pytest.mark.parametrize(
    "reference", [board(1), np.zeros_like(board(0)), board(0)[:, :300], board(0)[:1, :1]]
)
def test_a_wrong_reference_does_not_match(reference):
    assert not load(reference, board(0)).matches


@pytest.mark.parametrize(
    ("image", "files", "expected"),
    [
        ("a/7_test.jpg", ["a/7_test.jpg", "a/7_TEMP.JPG"], "a/7_TEMP.JPG"),
        ("images/b1_3.png", ["golden/b1.png", "golden/b1_3.jpg"], "golden/b1_3.jpg"),
        ("images/b1_3.png", ["golden/b1.png", "golden/b.png"], "golden/b1.png"),
        ("test/x/1.png", ["train/golden/1.png", "test/golden/1.png"], "test/golden/1.png"),
        ("images/b12.png", ["golden/b1.png"], None),
        ("images/b1.png", ["images/b1.png"], None),
    ],
)
def test_pairing(image, files, expected):
    assert References(map(Path, files)).find(Path(image)) == (expected and Path(expected))


def test_an_ambiguous_pair_is_refused():
    with pytest.raises(InputError, match="could mean"):
        References([Path("a/1.png"), Path("b/1.png")]).find(Path("c/1.png"))


@pytest.mark.parametrize("turned", [False, True])
def test_an_uneven_feed_is_followed_and_a_defect_remains(turned):
    reference, defect = board(3), np.s_[200:220, 300:320]
    columns, rows = np.meshgrid(np.arange(640, dtype="f4"), np.arange(480, dtype="f4"))
    image = cv2.remap(reference, columns + 3 * np.sin(columns / 25), rows, cv2.INTER_LINEAR)
    image[defect] = np.where(image[defect] > 125, 40, 210)
    turn = cv2.transpose if turned else np.copy
    difference = cv2.absdiff(turn(align(turn(reference), turn(image))[0]), image)
    assert difference[defect].mean() > 130
    difference[defect] = 0
    uncorrected = cv2.absdiff(reference, image)
    assert np.sum(difference[20:-20, 20:-20] > 100) < 0.1 * np.sum(uncorrected > 100)


def test_a_lone_pad_that_lies_off_does_not_move_its_lines():
    reference = board(3)
    reference[:, 400:] = 210
    image = cv2.circle(reference.copy(), (524, 240), 12, 40, -1)
    reference = cv2.circle(reference, (520, 240), 12, 40, -1)
    left = cv2.absdiff(align(reference, image)[0], image)
    assert left[:, 450:].sum() > 0.5 * cv2.absdiff(reference, image).sum()


@pytest.mark.parametrize("light", [0.8, 1.25])
def test_the_few_pads_of_a_green_board_are_relit_in_their_own_colour(light):
    copper = draw_layout(480, 640, np.random.default_rng(0)).copper
    reference = np.array([[3, 45, 6], [4, 110, 10]], np.uint8)[copper]
    reference[100:160, 100:160] = 170, 160, 150
    image = cv2.convertScaleAbs(reference, alpha=light)
    assert cv2.absdiff(align(reference, image)[0], image)[110:150, 110:150].max() <= 4
