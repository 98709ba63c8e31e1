"""Replacing a folder in one step."""

import ctypes
import shutil
from pathlib import Path

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def replace_folder(new: Path, target: Path) -> None:
    """Readers of `target` see the old folder or the new one, never a mixture.

    Where the system cannot exchange two folders (macOS, NFS), it is absent for an instant.
    """
    old = new.with_name(f"{new.name}.old")
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if not target.exists():
        new.rename(target)
    elif exchange and exchange(AT_FDCWD, bytes(new), AT_FDCWD, bytes(target), RENAME_EXCHANGE) == 0:
        new.rename(old)
    else:
        target.rename(old)
        new.rename(target)
    if old.is_symlink():
        old.unlink()
    shutil.rmtree(old, ignore_errors=True)
