"""The settings that follow from the data, the model and the user's choices."""

import subprocess
import sys

import numpy as np
import pytest

from pcb_models.config import ARCHITECTURES
from pcb_models.data.shards import Example
from pcb_models.training.recipe import Choices, choose_crop, choose_recipe, choose_scale

BOARD = Example(np.zeros((640, 640, 1), np.uint8), np.array([[30.0, 40, 60, 62]]), np.array([0]))


def recipe(name="fast", model="yolo-ums", boards=10, choices=None, **options):
    return choose_recipe(
        name, [BOARD] * boards, choices or Choices(), ARCHITECTURES[model], **options
    )


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_the_fast_recipe_takes_the_models_defaults(model):
    chosen, defaults = recipe(model=model), ARCHITECTURES[model].defaults
    assert (chosen.steps, chosen.learning_rate) == (defaults.steps, defaults.learning_rate)


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_fine_tuning_lowers_the_rate_unless_the_user_sets_it(name):
    assert recipe(name).learning_rate == 0.01
    assert recipe(name, fine_tuning=True).learning_rate == 0.003
    assert recipe(name, choices=Choices(learning_rate=0.1), fine_tuning=True).learning_rate == 0.1


def test_few_validation_boxes_leave_only_the_last_validation():
    assert recipe(validation_boxes=99).validations == 1
    assert recipe(validation_boxes=100).validations == recipe().validations == 2
    assert recipe(choices=Choices(validations=5), validation_boxes=99).validations == 5
    assert recipe(choices=Choices(patience=1), validation_boxes=99).validations == 2
    assert recipe("paper", validation_boxes=99) == recipe("paper")


@pytest.mark.parametrize(("boards", "batch"), [(100, 24), (2400, 56), (20_000, 288)])
def test_a_gpus_batch_grows_with_the_data(boards, batch):
    assert recipe(boards=boards, choices=Choices(steps=300), gpu=True).batch == batch
    assert recipe(boards=boards, choices=Choices(steps=300)).batch == 24


def test_a_worker_needs_twelve_crops_or_one_mosaic():
    assert [recipe(choices=Choices(batch=n)).useful_workers for n in (5, 24, 40)] == [1, 2, 3]
    assert recipe("paper").useful_workers == 64


@pytest.mark.parametrize(("size", "scale", "crop"), [(35, 1, 96), (7, 2.83, 96), (200, 0.25, 96)])
def test_scale_and_crop_follow_the_boxes(size, scale, crop):
    boxes = np.array([[0, 0, size, size]] * 10, float)
    assert choose_scale(boxes) == pytest.approx(scale, abs=0.01)
    assert choose_crop(boxes * scale, np.zeros(10), 5000) == crop


def test_small_defects_stop_the_shrinking():
    boxes = np.array([[0, 0, 300, 300]] * 8 + [[0, 0, 9, 9]] * 2, float)
    assert choose_scale(boxes) == 1
    assert [choose_crop(boxes, np.zeros(10), longest) for longest in (5000, 210)] == [96, 224]


def test_a_rare_class_of_large_defects_fits_the_crop():
    boxes = np.array([[0, 0, 30, 30]] * 98 + [[0, 0, 200, 200]] * 2, float)
    assert choose_crop(boxes, np.array([0] * 98 + [1] * 2), 5000) == 256


def test_a_class_of_stains_does_not_enlarge_the_crop_for_all():
    boxes = np.array([[0, 0, 30, 30]] * 80 + [[0, 0, 600, 500]] * 20, float)
    assert choose_crop(boxes, np.array([0] * 80 + [1] * 20), 700) == 96


def test_recipes_and_offline_augmentation_do_not_import_torch():
    imports = "import sys, pcb_models.training.recipe, pcb_models.data.augmentation"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'torch' not in sys.modules"], check=True
    )
