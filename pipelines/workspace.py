"""Where things lie in a workspace. dvc.yaml names the same paths."""

from dataclasses import dataclass
from pathlib import Path

from pcb_models.errors import InputError


@dataclass(frozen=True)
class Workspace:
    root: Path = Path()
    data: Path = Path("data")
    params: Path = Path("params.yaml")
    plan: Path = Path("outputs/plan")
    ingested: Path = Path("outputs/ingested.json")
    manifest: Path = Path("outputs/manifest.json")
    ledger: Path = Path("splits.json")
    prepared: Path = Path("outputs/prepared")
    trained: Path = Path("outputs/trained")
    bundle: Path = Path("outputs/bundle")
    reports: Path = Path("reports")
    registered: Path = Path("outputs/registered.json")
    decision: Path = Path("outputs/decision.json")
    release: Path = Path("release")
    state: Path = Path(".pcb")  # checkpoints and the like, which DVC must not clear

    @classmethod
    def at(cls, root: Path) -> "Workspace":
        return cls(**{name: root / path for name, path in vars(cls()).items()})

    @classmethod
    def find(cls) -> "Workspace":
        """The workspace that the current folder is in."""
        for depth, folder in enumerate([Path.cwd(), *Path.cwd().parents]):
            if (folder / "dvc.yaml").is_file():
                return cls.at(Path(*[".."] * depth))
        raise InputError(f"{Path.cwd()}: not in a workspace; make one with 'pcb init DIR'")
