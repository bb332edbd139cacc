"""Replaces a file so that its path holds the old contents or the new, whatever happens.

The new contents go to a hidden partial file beside the target. Its writer holds a lock on it,
which the system drops if the writer dies. So a later writer can tell what was abandoned.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".ecore-partial"
# On a shared disk, another machine's locks may be invisible. Its files must also be this old.
_ABANDONED_AFTER_SECONDS = 3600


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a file to write, then syncs it and renames it to `path`. On an error it is removed."""
    target = Path(os.path.realpath(os.fsdecode(path)))  # A link keeps pointing at the file.
    if not stat.S_ISDIR(target.parent.stat().st_mode):
        raise NotADirectoryError(errno.ENOTDIR, "Not a folder", str(target.parent))
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "Not a regular file", str(target))
    require_writable(target)

    _remove_abandoned(target.parent)
    with _partial_file(target.parent) as file:
        with contextlib.suppress(OSError):  # There may be no old file, or no modes on this disk.
            os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
        yield file
        file.flush()
        _sync(file.fileno())
        os.replace(file.name, target)
    sync_folder(target.parent)


def require_writable(path: Path) -> None:
    """A rename needs only the folder's permission, so it would replace a write-protected file."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    # Root may write anything, but a file that nobody is allowed to write was meant to be kept.
    if not mode & 0o222 or not os.access(path, os.W_OK, effective_ids=True):
        problem = "The file is write-protected: save under another name, or make it writable"
        raise PermissionError(errno.EACCES, problem, str(path))


def _this_machine() -> str:
    return f".{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"


@contextlib.contextmanager
def _partial_file(folder: Path) -> Iterator[BinaryIO]:
    while True:
        path = folder / f"{_this_machine()}{os.urandom(8).hex()}{PARTIAL_SUFFIX}"
        try:
            with open(path, "xb") as file, locked(file.fileno(), fcntl.LOCK_EX):
                if path.exists():  # Else another writer swept it away before it was locked.
                    yield file
                    return
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            old = time.time() - os.fstat(file.fileno()).st_mtime > _ABANDONED_AFTER_SECONDS
            if is_unlocked(file.fileno(), if_unknown=old) and (
                old or path.name.startswith(_this_machine())
            ):
                path.unlink()


@contextlib.contextmanager
def locked(descriptor: int, kind: int) -> Iterator[None]:
    """Waits for the lock, and gives it up afterwards.

    Closing the file would not do that: a child that was forked meanwhile would keep the lock.
    """
    with contextlib.suppress(OSError):  # Some network disks have no locks.
        fcntl.flock(descriptor, kind)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_unlocked(descriptor: int, *, if_unknown: bool) -> bool:
    """Takes the lock, if it is free."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return if_unknown
    return True


def _sync(descriptor: int) -> None:
    """Waits until the disk has a file. On macOS, fsync would leave it in the drive's own cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            # Network disks and some others offer only fsync. Any other error means lost data.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    with open(path, "rb") as file:
        _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes the rename itself survive a power cut, on disks that can promise that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
