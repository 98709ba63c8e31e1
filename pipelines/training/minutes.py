"""`train.minutes`: timing a few steps, to find how many fit."""

import time
from collections.abc import Callable
from functools import partial

from pcb_models.training import distributed
from pcb_models.training.loop import Trainer
from pipelines.services.ray.train import Report, Work
from pipelines.training.spec import RunPlan
from pipelines.training.worker import build_trainer

FIRST_STEPS = 3  # choose kernels, record graphs and compile, so they are not timed
MIN_TIMED_SECONDS = 2


def fit_to_minutes(plan: RunPlan, on_workers: Callable[[Work], None]) -> RunPlan:
    """Return the plan with the steps that fit. They are stored, so a resumed run has the same."""
    if not plan.spec.params.train.minutes:
        return plan
    store, key = plan.spec.site.store(), f"steps/{plan.identity}"
    if not store.read(key):
        on_workers(partial(_store_steps, plan, key))
    return plan.with_steps(int(store.read(key) or b""))


def _store_steps(plan: RunPlan, key: str, report: Report) -> None:
    trainer, seconds = build_trainer(plan), 60 * (plan.spec.params.train.minutes or 0)
    step = _step_seconds(trainer)
    started = time.perf_counter()
    trainer.score(trainer.model)
    validation = time.perf_counter() - started
    if distributed.rank() == 0:
        validations = plan.with_steps(max(1, round(seconds / step))).recipe.validations
        left = max(seconds - validations * validation, seconds / 2)
        plan.spec.site.store().write(key, str(max(1, round(left / step))).encode())


def _step_seconds(trainer: Trainer) -> float:
    """Time twice as many steps as before, until they take long enough. All ranks take rank 0's."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        losses = [trainer.train_step(step) for step in range(count)]
        losses[-1].item()  # waits for a GPU
        return distributed.run_and_broadcast(lambda: time.perf_counter() - started)

    timed(FIRST_STEPS)
    count = 1
    while (seconds := timed(count)) < MIN_TIMED_SECONDS:
        count *= 2
    return seconds / count
