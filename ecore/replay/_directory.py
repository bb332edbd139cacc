"""The folder whose scratch files hold a buffer's steps, and the checks that it is usable."""

from __future__ import annotations

import errno
import os
import shutil
from typing import Any

from ecore._core.warning import warn


def as_directory(value: Any) -> str:
    """An absolute path, so that a later change of the working folder does not matter."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"directory must be the path of a folder, got {value!r}")
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise ValueError(f"directory must be the path of a folder, got {value!r}")
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def make_directory(directory: str) -> None:
    """Makes the folder if it is missing. Raises OSError, naming the option, if that fails."""
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        code = errno.ENOTDIR if error.errno == errno.EEXIST else error.errno or errno.EIO
        problem = f"{os.strerror(code)}: directory must be a folder that this process may write in"
        raise OSError(code, problem, directory) from None


def warn_if_disk_too_small(directory: str, nbytes: float, held: int, what: str) -> bool:
    """Warns if files that have `held` bytes cannot grow to `nbytes`. Says whether it did.

    It never refuses, because other programs' files come and go.
    """
    try:
        disk = shutil.disk_usage(directory)
    except OSError:  # The folder may have been removed, which its open files survive.
        return False
    if disk.total == 0 or nbytes <= held + disk.free:
        return False
    warn(
        f"{what} would take {nbytes / 1e9:,.2f} GB when full, but the disk of {directory} has "
        f"room for {(held + disk.free) / 1e9:,.2f} GB: lower the capacity, or free some space"
    )
    return True
