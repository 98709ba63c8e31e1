"""Where a model came from: its data and its commit."""

import subprocess
from importlib.metadata import version
from typing import Any

from pcb_models.formats import file_digest
from pipelines.params import read_yaml
from pipelines.workspace import Workspace


def lineage(workspace: Workspace, generated: bool) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        done = subprocess.run(
            ["git", *arguments], cwd=workspace.root, capture_output=True, text=True
        )
        return done.stdout.strip()

    # The run itself rewrites these, so they say nothing about the code.
    results = [f":!{name}" for name in ("dvc.lock", "data.dvc", "splits.json", "reports")]
    return {
        "data_hash": read_yaml(workspace.root / "data.dvc")["outs"][0]["md5"],
        "manifest_sha256": file_digest(workspace.manifest),
        "generated_data": generated,
        "commit": git("rev-parse", "--verify", "--quiet", "HEAD") or None,
        "uncommitted_changes": bool(git("status", "--porcelain", "-uno", "--", ".", *results)),
        "version": version("pcb-trainer"),
    }
