"""Digests of the code that a module runs. They work in a checkout and in an installation alike."""

import ast
import io
import tokenize
from collections.abc import Container
from functools import cache
from pathlib import Path

from pcb_models.files import file_digest, json_digest

PACKAGES = ("pcb_models", "pipelines")
SOURCE = Path(__file__).parent.parent
TEMPLATE_SUFFIXES = (".html", ".css")  # such a file counts with the module of its name


def source_digests(*modules: str, without: Container[str] = ()) -> dict[str, str]:
    """Digest these modules and all of ours that they import, at any depth.

    Comments and docstrings do not count. The search stops at the modules in `without`.
    """
    digests: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in digests and name not in without and (path := _find_source(name)):
            digests[name], imported = _parse(path)
            waiting += imported
    return digests


def _find_source(module: str) -> Path | None:
    base = SOURCE.joinpath(*module.split("."))
    files = (base.with_suffix(".py"), base / "__init__.py")
    return next((file for file in files if file.is_file()), None)


@cache
def _parse(path: Path) -> tuple[str, list[str]]:
    """Return a module's digest, and the names of ours that it imports."""
    text = path.read_text(encoding="utf-8")
    # From the text, because `ast.unparse` differs between versions of Python.
    lines, imported = text.split("\n"), []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip()
    for node in ast.walk(ast.parse(text, path)):
        match node:
            case ast.Import():
                imported += [alias.name for alias in node.names]
            case ast.ImportFrom(module=str(module)):
                imported += [module, *(f"{module}.{alias.name}" for alias in node.names)]
            case ast.Expr(value=ast.Constant(value=str()), end_lineno=int(last)):  # a docstring
                lines[node.lineno - 1 : last] = [""] * (last - node.lineno + 1)
    templates = filter(Path.is_file, map(path.with_suffix, TEMPLATE_SUFFIXES))
    digest = json_digest([*filter(None, lines), *map(file_digest, templates)])
    return digest, [name for name in imported if name.partition(".")[0] in PACKAGES]
