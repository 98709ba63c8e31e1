from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcb_models.errors import InputError
from pcb_models.inspection.alignment import align
from pcb_models.inspection.references import References
from pipelines.datasets.layout import draw_layout


def board(seed, colour=False):
    copper = draw_layout(480, 640, np.random.default_rng(seed)).copper
    tones = np.array([[20, 90, 50], [200, 160, 70]] if colour else [210, 40], np.uint8)
    return cv2.GaussianBlur(tones[copper], (0, 0), 1)


@given(
    st.integers(0, 99), st.integers(-20, 20), st.integers(-20, 20), st.floats(-1, 1), st.booleans()
)
def test_a_moved_and_dimmed_reference_comes_back(seed, x, y, degrees, colour):
    image = board(seed, colour)
    warp = cv2.getRotationMatrix2D((320, 240), degrees, 1) + np.array([[0, 0, x], [0, 0, y]])
    moved = cv2.warpAffine(image, warp, (640, 480), borderMode=cv2.BORDER_REPLICATE)
    aligned, matches = align(cv2.convertScaleAbs(moved, alpha=0.7, beta=10), image)
    assert matches
    assert cv2.absdiff(aligned, image)[32:-32, 32:-32].mean() < 3


def test_a_reference_may_have_another_size():
    aligned, matches = align(board(0), board(0)[10:450, 5:600])
    assert matches
    assert cv2.absdiff(aligned, board(0)[10:450, 5:600]).mean() < 2


@pytest.mark.parametrize("reference", [board(1), board(0) * 0, board(0)[:, :300], board(0)[:1, :1]])
def test_a_wrong_reference_does_not_match(reference):
    assert not align(reference, board(0)).matches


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
