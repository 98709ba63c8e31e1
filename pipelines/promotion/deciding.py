"""A version's way through the gate, for `dvc repro` and `pcb promote` alike."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from pcb_models.errors import InputError
from pipelines.datasets.manifest import read_manifest
from pipelines.evaluation.running import Exam
from pipelines.params import Promote
from pipelines.promotion.champion import Champion, current
from pipelines.promotion.checks import Check
from pipelines.promotion.gate import Model, as_table, run_gate
from pipelines.services.registry import Registry, Version


class Decision(NamedTuple):
    verdict: str  # promoted, forced, eligible, refused or withdrawn
    reason: str


def decide(
    registry: Registry,
    version: Version,
    rules: Promote,
    why: str | None = None,
    force: bool = False,
    trial: bool = False,
) -> Decision:
    """The gate runs outside the lock, and again if another promotion came between.

    A `trial` only says what the gate would do.
    """
    champion = Champion(registry)
    with tempfile.TemporaryDirectory() as scratch:
        # Not even by force does an alias move to files that are not whole.
        challenger = Model(registry.download(version, Path(scratch)))
        if not trial:
            champion.check_release(version)
        while (holder := current(seen := champion.history())) != version.number:
            checks = _checks(registry, challenger, holder, rules, Path(scratch), force)
            print(f"version {version.number}" + (f" against version {holder}" if holder else ""))
            print(as_table(checks))
            table = {"champion": holder, "checks": [check._asdict() for check in checks]}
            registry.tag(version, gate=json.dumps(table))
            failed = ", ".join(check.name for check in checks if not check.passed)
            outcome = f"it fails on {failed}" if failed else "it passes every check"
            verdict = "promoted" if not failed else "forced" if force else "refused"
            decision = Decision(verdict, f"{why} ({outcome})" if why else outcome)
            if trial and not failed:
                return Decision(
                    "eligible", f"{outcome}; to promote it: pcb promote {version.number}"
                )
            if verdict == "refused" or champion.move(
                seen, verdict, version.number, decision.reason
            ):
                # The verdict goes last: a run that stops before it is judged again.
                registry.tag(
                    version, reason=decision.reason, rules=rules.model_dump_json(), verdict=verdict
                )
                return decision
    return Decision("promoted", "it is the champion already")


def _checks(
    registry: Registry,
    challenger: Model,
    holder: int | None,
    rules: Promote,
    scratch: Path,
    force: bool,
) -> list[Check]:
    workspace = registry.workspace
    try:
        if not workspace.manifest.exists():
            raise InputError("the gate needs the data and its split: run 'dvc repro split'")
        dataset = read_manifest(workspace.manifest)
        rival = Model(registry.download(registry.get(holder), scratch)) if holder else None
        exam = Exam(dataset, dataset.on("validation"), workspace.data)
        return run_gate(challenger, rival, exam, rules)
    except InputError as error:
        if not force:
            raise
        return [Check("the gate itself", False, detail=str(error))]
