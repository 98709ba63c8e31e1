"""What each part of the GPU path gains, and the accuracy that a whole run reaches.

    python benchmarks/gpu.py [--model NAME] [--batches N...] [--ways NAME...] [--profile]

It reads the workspace's prepared data, so run `dvc repro augment` first. It needs no Ray.
"""

import argparse
import itertools
import time

import torch
from planning import planned

from pcb_models.training.hardware import Hardware
from pcb_models.training.loop import Trainer
from pcb_models.training.shards import read_shards

GPU = torch.device("cuda", 0)
WAYS = {
    "float32": Hardware(GPU, torch.float32),
    "bfloat16": Hardware(GPU, torch.bfloat16),
    "graph": Hardware(GPU, torch.bfloat16, graphs=True),
    "compiled": Hardware(GPU, torch.bfloat16, graphs=True, compiled=True),
}


def measure(trainer: Trainer) -> tuple[float, float, float]:
    """Seconds for the first 30 steps; then milliseconds a step, and the host's share of them."""
    steps, times = itertools.count(), []
    for count in (30, 40):
        started = time.perf_counter()
        for step in itertools.islice(steps, count):
            trainer.step(step)
        queued = time.perf_counter()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times[0], 1000 * times[1] / count, 1000 * (queued - started) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="yolo-ums")
    parser.add_argument("--recipe", default="fast")
    parser.add_argument("--batches", nargs="+", type=int, default=["auto"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    arguments = parser.parse_args()
    print("| Batch | Way | First 30 steps | Step | Samples a second | Memory |" + "\n|---" * 1)
    for batch, way in itertools.product(arguments.batches, arguments.ways):
        job = planned(arguments.model, gpu=True, batch=batch, recipe=arguments.recipe)
        examples = read_shards(job.request.site.fetch() / "train")
        trainer = Trainer(job.config, job.recipe, examples, None, WAYS[way])
        first, step, host = measure(trainer)
        batch, memory = job.recipe.batch, torch.cuda.max_memory_allocated() / 1e9
        rate = f"{1000 * batch / step:,.0f}"
        print(
            f"| {batch} | {way} | {first:.1f} s | {step:.1f} ms | {rate} | {memory:.1f} GB |", host
        )
        if arguments.profile:
            with torch.profiler.profile() as profile:
                trainer.step(70).item()
            print(
                profile.key_averages().table("self_device_time_total", 32, max_name_column_width=90)
            )
        del trainer
        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
