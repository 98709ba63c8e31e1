"""Several ranks over gloo. Each start serves several checks, because starting is slow."""

import math

import pytest
import torch
import torch.distributed as dist
from making import assert_same_weights, curve, on_each_rank, trainer

from pcb_models.heads.boxes import Targets
from pcb_models.layers.conv import measure_statistics
from pcb_models.training import distributed
from pcb_models.training.hardware import Hardware
from pcb_models.training.loop import Diverged

# Uneven parts, each of several micro-batches.
ODD = {"steps": 4, "batch": 7, "max_micro_batch": 2, "validations": 2}
FLOAT32 = Hardware(torch.device("cpu"), torch.float32)


def gradient(learner):
    """Return the first step's gradient, before it is clipped."""
    for layer in learner.model.head.output_layers():  # at zero, they would pass no gradient on
        torch.nn.init.normal_(layer.weight, std=0.01, generator=torch.Generator().manual_seed(0))
    learner.train_step.compute_gradients(0)
    return torch.cat([weight.grad.flatten() for weight in learner.model.parameters()])


def gradient_of_even_grids(examples):
    """Train as usual. 1, 2 and 3 ranks all split this batch into the same six micro-batches."""
    settings = {"batch": 72, "max_micro_batch": 12, "max_grid_size": 4}
    return gradient(trainer(examples, "pcb-lite", on=FLOAT32, **settings))


def gradient_of_seven_crops(examples, max_micro_batch):
    """Remove all that ties a sample to the others in its micro-batch, so that any split is exact.

    That is the crop grid, BatchNorm's statistics, and the loss's division by all its positives.
    """
    settings = {"batch": 7, "max_micro_batch": max_micro_batch, "max_grid_size": 1}
    learner = trainer(examples, "pcb-lite", on=FLOAT32, **settings)
    learner.model.eval()

    def mean_of_single_losses(levels, targets, class_weight):
        losses = []
        for i in range(len(targets.labels)):
            target = Targets(targets.boxes[[i]], targets.labels[[i]])
            losses.append(learner.model.head.loss([x[[i]] for x in levels], target, class_weight))
        return torch.stack(losses).mean()

    learner.train_step.loss.loss = mean_of_single_losses
    return gradient(learner)


def gradients_match(examples, expected):
    # Two ranks have micro-batches of 3 and of 2 + 2 crops; three ranks have 2, 2 and 3.
    found = gradient_of_even_grids(examples), gradient_of_seven_crops(examples, max_micro_batch=3)
    for together, alone in zip(found, expected, strict=True):
        assert (together - alone).norm() < 1e-4 * alone.norm()


@pytest.mark.parametrize("size", [2, 3])
def test_the_ranks_gradient_equals_one_ranks(examples, tmp_path, size):
    alone = gradient_of_even_grids(examples), gradient_of_seven_crops(examples, max_micro_batch=7)
    assert all((values != 0).float().mean() > 0.5 for values in alone)
    on_each_rank(size, tmp_path, gradients_match, examples, alone)


def scores_of(examples, counts):
    """Every detection's score, from weights that all callers share."""
    learner = trainer(examples, held_out=examples[:1])
    pixels = torch.stack([torch.tensor(example.pixels) for example in examples[:4]])
    measure_statistics(learner.model, [pixels], learner.hardware.autocast)
    seen = []
    for count in counts:
        learner.validation = learner.validation._replace(
            examples=examples[:count],
            score=lambda found: {"all": [image.scores.tolist() for image in found]},
        )
        seen.append(learner.score(learner.model)["all"])
    return seen


def resumes_exactly(examples):
    whole, second = trainer(examples, **ODD), trainer(examples, **ODD)
    [checkpoint] = [whole.checkpoint() for report in whole.run() if report.save]
    second.resume(checkpoint)
    list(second.run())
    assert_same_weights(second.models, whole.models)
    assert curve(second) == curve(whole)
    return checkpoint, whole.checkpoint()


def stops_together(examples, rank):
    falling = iter([0.5, 0.4, 0.3])
    patient = trainer(
        examples,
        held_out=examples[:1],
        score=lambda _: {"ap": next(falling) if rank == 0 else 1 / 0},
        steps=50,
        validations=50,
        patience=2,
    )
    assert [report.entry.step for report in patient.run()] == [1, 2, 3]

    # A loss that is not finite on one rank; then statistics that are not, with a finite loss.
    for part in ("weight", "running_var"):
        broken = trainer(examples, steps=1)
        if rank == 1:
            getattr(broken.model.backbone.stem.norm, part).data[0] = math.nan
        with pytest.raises(Diverged, match="diverged"):
            next(broken.run())


def agrees_on_one_precision(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
        assert Hardware.detect(gpu=False).dtype == torch.bfloat16
        patch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": rank == 0})
        assert Hardware.detect(gpu=False).dtype == torch.float32


def scores_resumes_and_stops(examples, folder, expected):
    rank = dist.get_rank()
    agrees_on_one_precision(rank)
    assert scores_of(examples, (1, 21)) == expected
    for name, checkpoint in zip(("half", "end"), resumes_exactly(examples), strict=True):
        (folder / f"{name}{rank}").write_bytes(checkpoint)
    stops_together(examples, rank)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_score_as_one_resume_exactly_and_stop_together(examples, tmp_path, size):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    expected = scores_of(examples, (1, 21))
    torch.set_num_threads(threads)
    assert len({tuple(scores) for scores in expected[1]}) > 10
    on_each_rank(size, tmp_path, scores_resumes_and_stops, examples, tmp_path, expected)

    first, last, alone = (trainer(examples, **ODD) for _ in range(3))
    first.resume((tmp_path / "end0").read_bytes())
    last.resume((tmp_path / f"end{size - 1}").read_bytes())
    assert_same_weights(first.model, last.model)
    alone.resume((tmp_path / "half0").read_bytes())
    assert [report.entry.step for report in alone.run()] == [4]


def runs_the_collectives_of_all_others(examples):
    """Ranks differ in their number of crops, micro-batches, boxes and validation images."""
    calls, rank = [], dist.get_rank()

    def recorded(name, collective):
        def call(first, *others):
            calls.append((name, getattr(first, "shape", None), getattr(first, "dtype", None)))
            return collective(first, *others)

        return call

    def without_collectives(function):  # a GPU records these two as CUDA graphs
        def call(*tensors):
            before, result = len(calls), function(*tensors)
            assert len(calls) == before
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "broadcast", "all_gather_object", "broadcast_object_list"):
            patch.setattr(dist, name, recorded(name, getattr(dist, name)))
        settings = ODD | {"steps": 30, "validations": 1, "max_micro_batch": 1 + rank % 3}
        learner = trainer(examples, "pcb-lite", held_out=examples[:3], **settings)
        step = learner.train_step
        step.backward, step.update = map(without_collectives, (step.backward, step.update))
        if rank == 1:  # as other hardware would round
            learner.model.backbone.stem.conv.weight.data += 1e-6
        for report in learner.run(checkpoint_seconds=0 if rank == 1 else math.inf):
            if report.entry.step == 10:  # a checkpoint without a validation
                assert report.save
                weights = [weight.detach().clone() for weight in learner.model.parameters()]
    assert len(calls) > 30
    for other_calls, other_weights in distributed.all_gather([(calls, weights)]):
        assert other_calls == calls
        torch.testing.assert_close(other_weights, weights, atol=0, rtol=0)


@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 8))])
def test_uneven_ranks_run_the_same_collectives_and_end_equal(examples, tmp_path, size):
    on_each_rank(size, tmp_path, runs_the_collectives_of_all_others, examples)
