"""Judges the challenger against the champion, and leaves the champion's bundle in release/."""

import tempfile
from pathlib import Path

from pcb_models.errors import InputError
from pcb_models.formats import read_json, write_json
from pcb_models.inspection.bundle import ONNX, Bundle
from pipelines.datasets.manifest import read_manifest
from pipelines.evaluation.coco import headline
from pipelines.evaluation.gate import Contender, Decision, decide
from pipelines.evaluation.running import detect_split
from pipelines.params import Params, Promote
from pipelines.services.registry import BUNDLE_TAG, Registry, Version
from pipelines.swap import replace_folder
from pipelines.workspace import Workspace


def run(workspace: Workspace, params: Params) -> None:
    registered = read_json(workspace.registered)
    registry = Registry(workspace, registered["name"])
    challenger, champion = registry.get(registered["version"]), registry.with_alias("champion")
    rules, verdict = params.promote.model_dump_json(), challenger.tags.get("verdict")

    workspace.state.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=workspace.state) as name:
        scratch = Path(name)
        # A verdict stands, unless it was a refusal and the rules have changed since.
        if verdict == "promoted" or (verdict and challenger.tags.get("rules") == rules):
            decision = Decision(
                verdict == "promoted", f"judged earlier: {challenger.tags['reason']}"
            )
        else:
            decision = _judge(workspace, registry, challenger, champion, params.promote, scratch)
            if decision.promoted:
                champion = challenger
                registry.set_alias("champion", champion)
            # The verdict goes last: a run that stops before it is judged again.
            verdict = "promoted" if decision.promoted else "refused"
            registry.tag(challenger, reason=decision.reason, rules=rules, verdict=verdict)
        if champion and _released(workspace) != champion.tags.get(BUNDLE_TAG):
            registry.download(champion, scratch / "release")
            replace_folder(scratch / "release", workspace.release)

    outcome = {
        "verdict": verdict,
        "reason": decision.reason,
        "champion": champion and champion.number,
    }
    write_json(workspace.decision, registered | outcome)
    print(f"version {challenger.number} {verdict}: {decision.reason}")


def _judge(
    workspace: Workspace,
    registry: Registry,
    challenger: Version,
    champion: Version | None,
    rules: Promote,
    scratch: Path,
) -> Decision:
    if champion and champion.number == challenger.number:
        return Decision(True, "it already holds the champion alias")
    # Before any alias moves, the registry's copy must prove whole.
    bundle = registry.download(challenger, scratch / "challenger")
    metrics = read_json(workspace.reports / "metrics.json")["validation"]
    ours = Contender(metrics["ap"], metrics["ap50"], bundle.lineage["generated_data"])
    if champion is None:
        return decide(ours, None, rules)

    # The validation images may have changed since the champion's day, so it is scored afresh.
    folder, dataset = scratch / "champion", read_manifest(workspace.manifest)
    rival = registry.download(champion, folder)
    results = detect_split(
        folder / ONNX, rival.preprocessing, rival.classes, dataset, "validation", workspace.data
    )
    theirs = Contender(
        **headline(*results, len(dataset.classes)), generated=rival.lineage["generated_data"]
    )
    decision = decide(ours, theirs, rules)
    if lost := [name for name in rival.classes if name not in bundle.classes]:
        return decision._replace(
            reason=f"{decision.reason}; it lacks the classes {', '.join(lost)}"
        )
    return decision


def _released(workspace: Workspace) -> str | None:
    try:
        return Bundle.read(workspace.release).identity
    except InputError:
        return None
