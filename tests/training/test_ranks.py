"""Several ranks over gloo. One start serves all checks, for starting is the slow part."""

import math
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from making import assert_same_weights, curve, trainer

from pcb_models.errors import InputError
from pcb_models.layers.conv import measure_statistics

ODD = {"steps": 4, "batch": 7, "pass_size": 2, "validations": 2}  # uneven shares, several passes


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
    assert [report.metrics["step"] for report in patient.run()] == [1, 2, 3]

    # A loss that is not finite on one rank; then statistics that are not, with a finite loss.
    for part in ("weight", "running_var"):
        broken = trainer(examples, steps=1)
        if rank == 1:
            getattr(broken.model.backbone.stem.norm, part).data[0] = math.nan
        with pytest.raises(InputError, match="diverged"):
            next(broken.run())


def one_rank(rank, size, examples, folder, expected):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    assert scores_of(examples, (1, 21)) == expected
    for name, checkpoint in zip(("half", "end"), resumes_exactly(examples), strict=True):
        (folder / f"{name}{rank}").write_bytes(checkpoint)
    stops_together(examples, rank)
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_ranks_score_as_one_resume_exactly_and_stop_together(examples, tmp_path, monkeypatch, size):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    expected = scores_of(examples, (1, 21))
    torch.set_num_threads(threads)
    assert len({tuple(scores) for scores in expected[1]}) > 10
    torch.multiprocessing.spawn(one_rank, (size, examples, tmp_path, expected), nprocs=size)

    first, last, alone = (trainer(examples, **ODD) for _ in range(3))
    first.resume((tmp_path / "end0").read_bytes())
    last.resume((tmp_path / f"end{size - 1}").read_bytes())
    assert_same_weights(first.model, last.model)
    alone.resume((tmp_path / "half0").read_bytes())
    assert [report.metrics["step"] for report in alone.run()] == [4]
