"""The GPU path, as the one rank of an NCCL group, and as two ranks that share the card."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from making import on_each_rank, trainer

from pcb_models.data import windows
from pcb_models.training import distributed, hardware
from pcb_models.training.hardware import Hardware

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

FAST = {"steps": 150, "batch": 36, "max_micro_batch": 36, "warmup_steps": 10}


@pytest.fixture(scope="module", autouse=True)
def nccl(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(tmp_path_factory.mktemp("nccl") / "store"), 1)
        dist.init_process_group("nccl", store=store, rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def gpu():
    return Hardware.detect(gpu=True)


def losses(learner, steps):
    return torch.stack([learner.train_step(step) for step in steps]).tolist()


def drop_graphs(step):
    step.backward, step.update = step.backward.function, step.update.function


@pytest.mark.parametrize("name", ["pcb-lite", "yolo-ums", "yolo11n", "yolov5s", "yolo-dhgc"])
def test_each_model_learns_and_no_step_waits_for_the_device(examples, gpu, name):
    learner = trainer(examples, name, held_out=examples, on=gpu, **FAST | {"steps": 400})
    history = [report.entry for report in learner.run()]
    assert learner.train_step.backward.recorded
    assert learner.train_step.update.recorded
    assert history[-1].validation["ap50"] > 0.5
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.train_step(0)
        drop_graphs(learner.train_step)
        learner.train_step(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_cuda_graph_step_equals_the_eager_one(examples, gpu, monkeypatch):
    """In float32, from one checkpoint, while the rate changes and the boxes outgrow their slots."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    exact = dataclasses.replace(gpu, dtype=torch.float32)
    graphed = trainer(examples, on=exact, **FAST | {"warmup_steps": 40, "max_micro_batch": 18})
    eager = trainer(examples, on=exact, **FAST | {"warmup_steps": 40, "max_micro_batch": 18})
    drop_graphs(eager.train_step)
    losses(graphed, range(15))
    for first in (15, 30):
        eager.resume(graphed.checkpoint())
        steps = range(first, first + 4)
        assert losses(graphed, steps) == pytest.approx(losses(eager, steps), rel=2e-3)
        assert graphed.train_step.backward.recorded
        graphed.train_step.batches.box_slots += 16


def learns_while_one_rank_records_anew(examples):
    learner = trainer(examples, held_out=examples, on=Hardware.detect(gpu=True), **FAST)
    step = learner.train_step
    for report in learner.run():
        if report.entry.step == 50 and dist.get_rank() == 1:
            step.batches.box_slots += 160
        if report.entry.step == 140:  # before a validation copies rank 0's weights
            own = [weight.detach().cpu() for weight in learner.model.parameters()]
            torch.testing.assert_close(*distributed.all_gather([own]), atol=0, rtol=0)
    assert step.backward.recorded
    assert (step.backward.inputs[0].shape[1] > 160) == (dist.get_rank() == 1)
    assert report.entry.validation["ap50"] > 0.5


def test_two_ranks_keep_equal_weights_while_one_records_anew(examples, tmp_path):
    """Over gloo, because NCCL refuses two ranks on one card."""
    on_each_rank(2, tmp_path, learns_while_one_rank_records_anew, examples)


@pytest.mark.parametrize("paper", [False, True])
def test_the_gpu_draws_the_cpus_samples_wherever_the_data_lies(examples, gpu, paper, monkeypatch):
    resident = trainer(examples, paper=paper, on=gpu)
    monkeypatch.setattr(windows, "MAX_GPU_FRACTION", 0)
    streamed = trainer(examples, paper=paper, on=gpu)
    assert type(resident.train_step.batches.sampler.reader) is windows.DeviceReader
    assert type(streamed.train_step.batches.sampler.reader) is windows.HostReader
    [one], [other] = (learner.train_step.images(range(1)) for learner in (resident, streamed))
    assert torch.equal(one, other)
    batches = streamed.train_step.batches
    on_cpu = batches.render(*map(torch.from_numpy, batches.draw(0)[0][2:]))
    assert (one.cpu().int() - on_cpu).abs().max() <= 1


def test_the_paper_recipe_learns_and_resumes(examples, gpu):
    settings = {"steps": 60, "batch": 16, "max_micro_batch": 16, "crop": 192, "warmup_steps": 5}
    whole, second = (trainer(examples, paper=True, on=gpu, validations=2, **settings) for _ in "ab")
    [checkpoint] = [whole.checkpoint() for report in whole.run() if report.save]
    second.resume(checkpoint)
    list(second.run())
    first, *_, last = (entry.loss for entry in whole.progress.history)
    assert last < 0.8 * first
    assert second.progress.history[-1].loss == pytest.approx(last, rel=0.1)


def test_a_small_card_takes_the_batch_in_micro_batches(examples, gpu, monkeypatch):
    monkeypatch.setattr(hardware, "ACTIVATION_FRACTION", 1e8 / torch.cuda.mem_get_info()[0])
    learner = trainer(examples, on=gpu, **FAST | {"batch": 360, "max_micro_batch": 360})
    assert len(learner.train_step.batches.weights) > 1
    first, *_, last = losses(learner, range(30))
    assert last < first


@pytest.mark.slow
def test_a_compiled_model_learns(examples, gpu):
    compiled = dataclasses.replace(gpu, compiled=True)
    learner = trainer(examples, "yolo-ums", held_out=examples, on=compiled, **FAST)
    assert [report.entry for report in learner.run()][-1].validation["ap50"] > 0.5
