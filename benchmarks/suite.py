"""Accuracy on real photographs and on DeepPCB. Every change to the recipe is judged on all of it.

    python benchmarks/suite.py DATA FOLDER [--quick] [--sets NAME...] [--seeds N...]
                               [--set KEY=VALUE]...

DATA holds the public sets under the names below. Each run has one core. With --quick, runs are
short, hold out more of the training images, and only their validation is shown: choose by that.
After an interruption, the same command goes on.
"""

import argparse
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from bench import Bench, Figures, Notebook, deliver, side_by_side, table

from pcb_models.files import json_digest
from pcb_models.inspection.images import read_image, write_image
from pipelines.datasets.reading import read_dataset
from pipelines.synthesis.scanning import rescan

QUICK = {"train.minutes": 3, "split.validation": 0.25}


@dataclass(frozen=True)
class Entry:
    folder: str
    settings: Figures = field(default_factory=dict)  # only of the split, or which files are used
    rescanned: bool = False  # whether each image gets a moved and relit reference of its own


SETS = {
    "soldef": Entry("soldef"),
    "solder": Entry("solder"),
    "pku-640": Entry("pku-640"),
    "neu-det": Entry("neu-det", {"split.keep_own": False}),
    "pku": Entry("pku", rescanned=True),
    "deeppcb-alone": Entry("deeppcb", {"data.reference": "none"}),
    "deeppcb": Entry("deeppcb"),
}


def write_rescanned(source: Path, folder: Path) -> None:
    """PKU's defects are painted onto its references, which would make them too easy to find.

    The last board is the test set.
    """
    dataset, rng = read_dataset(source), np.random.default_rng(0)
    last = max(str(image.reference) for image in dataset.images)
    for split in ("train", "test"):
        own = [image for image in dataset.images if (image.reference == last) == (split == "test")]
        deliver(
            source, dataset, [replace(i, reference=None) for i in own], folder / f"{split}.json"
        )
        for image in own:
            file = folder / image.file
            reference = rescan(read_image(source / str(image.reference)), rng)
            write_image(file.with_stem(f"{file.stem}_temp"), reference)


def run(source: Path, folder: Path, settings: Figures) -> Figures:
    metrics = Bench(folder, source).run(settings | {"export.formats": []})
    return {key: metrics[key] for key in ("validation", "test", "train")}


def row(name: str, runs: list[Figures], split: str) -> list[str]:
    scores = [100 * np.array([found[split][key] for found in runs]) for key in ("ap50", "ap")]
    cells = [f"{own.mean():.1f} ({', '.join(f'{x:.1f}' for x in own)})" for own in scores]
    return [name, *cells, f"{np.mean([found['train']['seconds'] for found in runs]):.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    chosen = {key: yaml.safe_load(value) for key, value in (s.split("=", 1) for s in arguments.set)}
    notebook, jobs = Notebook(arguments.folder / "figures.json"), {}
    for name in arguments.sets:
        source = arguments.data / SETS[name].folder
        if SETS[name].rescanned:
            original, source = source, arguments.folder / name
            if not (source / "complete").exists():
                write_rescanned(original, source)
                (source / "complete").touch()
        for seed in arguments.seeds:
            settings = (QUICK if arguments.quick else {}) | SETS[name].settings | chosen
            label = f"{name}-{seed}-{json_digest(settings)[:8]}"
            work = source, arguments.folder / label, settings | {"train.seed": seed}
            jobs[name, seed] = partial(notebook, label, run, *work)
    side_by_side(list(jobs.values()))
    split = "validation" if arguments.quick else "test"
    rows = [row(n, [jobs[n, seed]() for seed in arguments.seeds], split) for n in arguments.sets]
    print(table(["Set", f"AP50 on {split}", "AP", "Training"], *rows))


if __name__ == "__main__":
    main()
