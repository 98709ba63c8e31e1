"""JSON files with a format version, and digests of what they describe."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pcb_models.errors import InputError


def read_json(path: Path) -> Any:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except RecursionError:
        raise InputError(f"{path}: not valid JSON (nested too deeply)") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    return versioned(read_json(path), newest, path)


def versioned(content: Any, newest: int, path: Path) -> dict[str, Any]:
    version = content.pop("format", None) if isinstance(content, dict) else None
    if version != newest:
        raise InputError(f"{path}: has format {version}, but this release reads format {newest}")
    return content


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    """Atomic: a reader sees the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(content, indent=indent) + "\n")
    partial.replace(path)


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
