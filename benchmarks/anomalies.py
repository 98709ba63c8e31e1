"""A model of good images alone, on a category of MVTec AD, beside anomalib's PatchCore.

    python benchmarks/anomalies.py CATEGORY FOLDER [--counts N...] [--draws N] [--peer PYTHON]

Each count is a workspace with that many images of train/good, and nothing else. PYTHON is that of
an environment with anomalib. Both models are timed on all cores that the command may use.
"""

import argparse
import shutil
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
from bench import Bench, table
from timing import median_ms

from pcb_models.cpu import core_count
from pcb_models.inspection.images import read_image
from pcb_models.inspection.inspector import Inspector
from pipelines.evaluation.boards import auroc


def measure(category: Path, folder: Path, count: int, draw: int) -> list[str]:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "data" / "good").mkdir(parents=True)
    files = sorted((category / "train" / "good").iterdir())
    for number in np.random.default_rng(draw).permutation(len(files))[:count]:
        shutil.copy(files[number], folder / "data" / "good")
    bench = Bench(folder / "workspace", folder / "data")
    seconds = bench.run({}, whole=True)["command"]

    inspector, tests = Inspector(bench.workspace.release), sorted(category.glob("test/*/*"))
    results = list(inspector.inspect_all((file, None) for file in tests))
    is_good = np.array([file.parent.name == "good" for file in tests])
    scores = np.array([result.anomaly_score for result in results])
    passes = np.array([result.verdict == "pass" for result in results])
    area = auroc(scores[is_good].tolist(), scores[~is_good].tolist()) or 0
    image = read_image(tests[0])
    return [
        str(count),
        f"{100 * area:.1f}",
        f"{np.sum(~passes[is_good])} of {np.sum(is_good)}",
        f"{np.sum(passes[~is_good])} of {np.sum(~is_good)}",
        f"{seconds:.0f} s",
        f"{median_ms(lambda: inspector.inspect(image), 10):.0f} ms",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("category", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--counts", nargs="+", type=int, default=[4, 16, 213])
    parser.add_argument("--draws", type=int, default=1, help="of the images, for each count")
    parser.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    runs = product(arguments.counts, range(arguments.draws))
    rows = [measure(arguments.category, arguments.folder / str(n), n, draw) for n, draw in runs]
    heading = ["Good images", "AUROC", "Good stopped", "Bad passed", "`dvc repro`", "An image"]
    print(table(heading, *rows), flush=True)
    if arguments.peer:
        script = Path(__file__).with_name("patchcore.py")
        options = [str(max(arguments.counts)), str(core_count())]
        subprocess.run([arguments.peer, script, *options], check=True)


if __name__ == "__main__":
    main()
