"""Us beside Ultralytics and SAHI on DeepPCB's official test set, into docs/benchmarks.md.

    python benchmarks/versus.py DEEPPCB FOLDER

It takes about an hour, and wants the cores to itself. FOLDER holds the peers' environment, a
workspace and figures.json; a run that was interrupted goes on from there.
"""

import argparse
import contextlib
import shutil
import subprocess
import venv
from functools import partial
from pathlib import Path

import numpy as np
from bench import Bench, Figures, Notebook, publish, side_by_side, table, timed
from contest import CROP, Contest

PEERS = ["ultralytics==8.4.190", "sahi==0.12.8", "openvino==2026.5.1", "nncf==3.4.0"]
SEEDS = range(3)
LITE = {"model.name": "pcb-lite"}
QUICK = [{"train.steps": 700}, {"train.steps": 1200}]
LONG = [{}, {"data.reference": "none"}]  # side by side, on one core each
# Chosen on boards held out of the training list.
TUNED = {
    "imgsz": CROP,
    "batch": 16,
    "nbs": 16,
    "optimizer": "AdamW",
    "lr0": 0.002,
    "warmup_epochs": 0.3,
    "warmup_bias_lr": 0,
    "flipud": 0.5,
    "cache": "ram",
    "deterministic": False,
} | dict.fromkeys(["mosaic", "scale", "hsv_h", "hsv_s", "hsv_v"], 0)
THEIRS = {"yolo11n-tuned": 10, "yolo26n-tuned": 10, "yolo11n": 3, "yolo26n": 3}  # minutes
WHOLE_BATCH = 8


def install_peers(folder: Path) -> Path:
    if not (folder / "bin" / "yolo").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *PEERS], check=True)
    return folder


def our_row(settings: Figures, runs: list[Figures]) -> list[str]:
    tests = [run["test"] for run in runs]
    scores = [[t["ap"], t["ap50"], t["deeppcb"]["ap"], t["deeppcb"]["f1"]] for t in tests]
    ap, *others = (f"{mean:.1f}" for mean in 100 * np.mean(scores, 0))
    seeds = ", ".join(f"{100 * test['ap']:.1f}" for test in tests)
    name = ", ".join(["pcb-lite", *(f"`{key}: {value}`" for key, value in settings.items())])
    name += ", on one core" * (settings in LONG)
    seconds = np.mean([run["train"]["seconds"] for run in runs])
    return [name, f"{seconds:.0f} s", f"{runs[0]['command']:.0f} s", f"**{ap}** ({seeds})", *others]


def accuracy(figures: Figures) -> list[str]:
    return [f"{100 * figures[key]:.1f}" for key in ("ap", "ap50")]


def title(name: str) -> str:
    model, _, tuned = name.partition("-")
    return f"Ultralytics {model.replace('yolo', 'YOLO')}, {tuned or 'its defaults'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    folder, note = arguments.folder, Notebook(arguments.folder / "figures.json")
    bench, bundle = Bench(folder / "workspace", arguments.data), folder / "bundle"
    timed("dvc", "repro", "split", cwd=bench.root)
    contest = Contest(bench, install_peers(folder / "peers"), folder)

    theirs = {
        name: note(name, contest.peer_training, name, minutes, TUNED if "tuned" in name else None)
        for name, minutes in THEIRS.items()
    }
    exported = {n: note(f"{n} int8", contest.peer_latency, n) for n in THEIRS if "tuned" in n}
    quickest = min(exported, key=lambda name: exported[name]["ms"])
    sliced = note("SAHI", contest.peer_panel, quickest, exported[quickest]["model"])
    training = [
        ["", "Training", "Whole command", "AP (each seed)", "AP50", "DeepPCB's AP", "Its F"]
    ]

    def ours(bench: Bench, settings: Figures) -> list[Figures]:
        runs = []
        for seed in SEEDS:
            own = LITE | settings | {"train.seed": seed}
            runs.append(note(str(own), bench.run, own, seed == 0))
            exported = bench.workspace.bundle / "model-int8.bin"
            if not settings and exported.exists() and not bundle.exists():
                shutil.copytree(bench.workspace.bundle, bundle)
        return runs

    benches = bench, Bench(folder / "second", arguments.data)
    side_by_side([partial(ours, *job) for job in zip(benches, LONG, strict=True)])
    training += [our_row(settings, ours(bench, settings)) for settings in LONG + QUICK]
    training += [
        [title(name), f"{figures['seconds']:.0f} s", "", *accuracy(figures), "", ""]
        for name, figures in theirs.items()
    ]

    pairs = {f"{title(name)}, int8": figures for name, figures in exported.items()}
    for runtime, aligned in (("int8", True), ("int8", False), ("onnx", False)):
        name = f"pcb-lite, {runtime}, " + ("`aligned`" if aligned else "aligning it again")
        pairs[name] = note(name, contest.our_latency, bundle, runtime, aligned)
    panels = {
        f"SAHI with {title(quickest)}, int8, given an aligned pair": sliced,
        "pcb-lite, int8, with alignment": note("panel", contest.our_panel, bundle),
    }
    bench.configure(LITE)
    timed("dvc", "repro", "augment", cwd=bench.root)
    with contextlib.chdir(bench.root):
        rates = note("steps", contest.step_rates, WHOLE_BATCH, TUNED)
    steps = {
        f"{WHOLE_BATCH} images of 640 px": (rates["whole"], rates["theirs"]),
        f"{TUNED['batch']} crops of {CROP} px": (rates["crops"], theirs["yolo11n-tuned"]["rate"]),
    }

    tables = [table(*training)]
    for heading, rows in (
        ("One aligned pair of 640×640", pairs),
        ("A panel of 4,000×4,000", panels),
    ):
        lines = (
            [name, f"{figures['ms']:,.1f} ms", *accuracy(figures)] for name, figures in rows.items()
        )
        tables.append(table([heading, "Arrays to boxes", "AP", "AP50"], *lines))
    lines = ([name, f"{a:.1f}", f"{b:.1f}", f"{a / b:.1f}×"] for name, (a, b) in steps.items())
    tables.append(table(["YOLO11n's samples a second", "Ours", "Ultralytics", "Ratio"], *lines))
    publish("benchmarks.md", "versus", "\n\n".join(tables))


if __name__ == "__main__":
    main()
