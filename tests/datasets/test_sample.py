import cv2
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from pcb_models.inspection.images import list_files
from pipelines.datasets.formats.deeppcb import CLASSES
from pipelines.datasets.layout import draw_layout
from pipelines.datasets.painting import Painter
from pipelines.datasets.reading import read_dataset
from pipelines.datasets.sample import write_sample


def test_the_sample_is_marked_and_complete(boards):
    dataset = read_dataset(boards)
    assert dataset.generated
    assert not dataset.problems
    assert {box.name for image in dataset.images for box in image.boxes} == set(CLASSES)
    assert all(image.reference and not image.colour for image in dataset.images)
    assert any(not image.boxes for image in dataset.images)


def test_the_seed_decides_the_sample(tmp_path):
    def content(name, seed):
        write_sample(tmp_path / name, boards=3, size=(96, 96), colour=True, seed=seed)
        return [file.read_bytes() for file in list_files(tmp_path / name)]

    assert content("a", 1) == content("b", 1) != content("c", 2)
    assert read_dataset(tmp_path / "a").images[0].colour


@given(st.integers(0, 999), st.sampled_from(CLASSES))
def test_a_defect_is_what_its_class_says(seed, name):
    rng = np.random.default_rng(seed)
    before, trace_width = draw_layout(256, 256, rng)
    painter = Painter(before, trace_width, rng)
    assume(painter.paint(name))
    after, [(x1, y1, x2, y2, _)] = painter.copper, painter.boxes
    changed = before != after
    assert changed.sum() == changed[y1:y2, x1:x2].sum() > 0
    assert (after[changed] == (name in ("short", "spur", "copper"))).all()
    nets = cv2.connectedComponents(after)[0] - cv2.connectedComponents(before)[0]
    # An open in a ring round a hole leaves its net in one piece.
    assert nets in {"open": (0, 1), "short": (-1,), "copper": (1,)}.get(name, (0,))
