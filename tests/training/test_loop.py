import dataclasses
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from pcb_models.config import ARCHITECTURES, ModelConfig
from pcb_models.detector import as_network
from pcb_models.errors import InputError
from pcb_models.heatmap import heat
from pcb_models.inspection.preprocessing import Preprocessing
from pcb_models.inspection.tiling import detect
from pcb_models.layers.conv import fused
from pcb_models.training.batches import quilts
from pcb_models.training.loop import Trainer, Validation
from pcb_models.training.muon import orthogonalised
from pcb_models.training.recipe import Choices, choose_anchors, fast_recipe, paper_recipe
from pcb_models.training.transforms import window
from pipelines.evaluation.coco import Truth, headline


def trainer(examples, name="yolo11n", paper=False, held_out=None, score=None, **changes):
    design, chosen = ARCHITECTURES[name], Choices(steps=4, batch=4, crop=64)
    recipe = paper_recipe(examples, chosen, design) if paper else fast_recipe(examples, chosen)
    recipe = dataclasses.replace(recipe, **changes)
    config = ModelConfig(design, 6, False, True, choose_anchors(examples, recipe))
    validation = None
    if held_out:
        truths = [Truth(example.boxes, example.labels) for example in held_out]
        score = score or (lambda found: headline(found, truths, 6))
        validation = Validation(held_out, Preprocessing(False, True), score)
    return Trainer(config, recipe, examples, validation)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["yolo-ums", "yolo11n", "yolov5s", "yolo-dhgc"])
def test_each_model_learns_a_few_images(examples, name):
    few = []
    for example in [example for example in examples if len(example.labels)][:4]:
        corner = (example.boxes[0, :2] - 14).clip(0, [128, 96]).astype(int)
        few.append(window(example, *corner, 64, 64))
    few = quilts(few, 2)  # one image, with four defects or more
    settings = {"crop": 128, "batch": 1, "steps": 100, "plain_steps": 100, "warm_up": 10}
    learner = trainer(few, name, held_out=few, **settings)
    history = [report.metrics for report in learner.run()]
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert history[-1]["validation/ap50"] > 0.9

    warmth = heat(learner.models["best"].eval(), few[0].pixels)
    y, x = np.unravel_index(warmth.argmax(), warmth.shape)
    assert any(x1 - 8 <= x <= x2 + 8 and y1 - 8 <= y <= y2 + 8 for x1, y1, x2, y2 in few[0].boxes)


@pytest.mark.parametrize(("name", "paper"), [("yolo-ums", False), ("yolo11n", True)])
def test_a_resumed_run_ends_with_the_same_weights(examples, tmp_path, name, paper):
    whole, second = (trainer(examples, name, paper, validations=2) for _ in range(2))
    for report in whole.run():
        if report.metrics["step"] == 2:
            whole.save(tmp_path)
    second.load(tmp_path)
    assert [report.metrics["step"] for report in second.run()] == [4]
    assert_same_weights(second.models, whole.models)
    assert second.progress.history == whole.progress.history


def test_the_best_validated_weights_are_kept(examples):
    scores = iter([0.2, 0.6, 0.4, 0.1])
    learner = trainer(
        examples, held_out=examples[:1], score=lambda _: {"ap": next(scores)}, validations=4
    )
    stems = [learner.model.backbone.stem.conv.weight.clone() for _ in learner.run()]
    assert learner.progress.best_step == 2
    assert torch.equal(learner.models["best"].backbone.stem.conv.weight, stems[1])
    assert not torch.equal(stems[1], stems[3])


def test_the_paper_schedule(examples):
    recipe = paper_recipe(examples * 80, Choices(steps=1, epochs=300), ARCHITECTURES["yolo-dhgc"])
    assert (recipe.steps, recipe.warm_up, recipe.batch, recipe.pass_size) == (15000, 150, 64, 16)
    assert (recipe.crop, recipe.validations, recipe.plain_steps) == (640, 300, 0)
    optimiser = trainer(examples, paper=True, steps=1000, warm_up=100).optimiser
    groups = optimiser.parts[0].param_groups
    assert [group["weight_decay"] for group in groups] == [0.0005, 0, 0]
    for step, rates, momentum in [
        (0, [0, 0, 0.1], 0.8),
        (500, [0.00505] * 3, 0.937),
        (1000, [0.0001] * 3, 0.937),
    ]:
        optimiser.schedule(step)
        assert [group["lr"] for group in groups] == pytest.approx(rates)
        assert groups[0]["momentum"] == pytest.approx(momentum)


def test_muon_evens_out_singular_values():
    torch.manual_seed(0)
    uneven = torch.randn(2, 16, 48) * torch.linspace(0.1, 1, 16)[:, None]
    for matrices in (uneven, uneven.mT):
        values = torch.linalg.svdvals(orthogonalised(matrices))
        assert 0.6 < values.min() <= values.max() < 1.25


def one_rank(rank, examples, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    seen = []

    def score(found):
        seen.append([image.scores.tolist() for image in found])
        return {"ap": 0.0}

    # An odd batch in several passes, and fewer validation images than ranks.
    learners = [
        trainer(examples, held_out=examples[:count], score=score, steps=2, batch=7, pass_size=2)
        for count in (1, 3)
    ]
    for learner in learners:
        list(learner.run())
    broken = trainer(examples, steps=2)
    if rank == 1:
        broken.model.backbone.stem.norm.running_var[0] = torch.nan
    with pytest.raises(InputError, match="diverged"):
        list(broken.run())

    dist.destroy_process_group()
    network = as_network(fused(learners[1].model), learners[1].hardware.autocast)
    score([detect(network, example.pixels, 640, 128) for example in examples[:3]])
    assert [len(images) for images in seen] == [1, 3, 3]
    assert seen[1] == seen[2]  # two ranks find what one does
    assert seen[1][0] != seen[1][1]
    (folder / str(rank)).mkdir()
    learners[1].save(folder / str(rank))


def test_two_ranks_stay_in_step(examples, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(one_rank, (examples, tmp_path), nprocs=2)
    first, second = trainer(examples), trainer(examples)
    first.load(tmp_path / "0")
    second.load(tmp_path / "1")
    assert first.progress.step == 2
    assert_same_weights(first.model, second.model)
