"""Who may write a checkpoint's folder, and what may be deleted from it.

The writer locks the folder for as long as it lives, and a reader locks the manifest that it reads.
The system drops both locks if their process dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import gc
import os
import re
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ecore._persistent.atomic_file import (
    PARTIAL_SUFFIX,
    is_unlocked,
    locked,
    require_writable,
    sync_folder,
)
from ecore._persistent.checkpoints import manifest

# File systems and desktops leave these behind.
_HARMLESS = re.compile(r"lost\+found|\.DS_Store|\.nfs[0-9a-f]+|\._.*")


def _is_manifest(name: str) -> bool:
    return name == manifest.NAME or bool(manifest.TAGGED_NAME.fullmatch(name))


def _segments_named(text: bytes) -> set[str]:
    """It takes no valid manifest, so what a damaged one names is kept until it is replaced."""
    return set(manifest.SEGMENT_NAME.findall(text.decode("latin-1")))


def refuse_other_things(folder: Path, others: set[str]) -> None:
    for name in sorted(others):
        if not (name.endswith(PARTIAL_SUFFIX) or _HARMLESS.fullmatch(name)):
            raise ValueError(
                f"a checkpoint needs a folder of its own, but {folder} holds {name!r}: "
                "name a new or empty folder"
            )


def delete_unnamed_segments(folder: Path, also_kept: set[str] | None = None) -> None:
    """Deletes the segments that no manifest in the folder names. Nobody may be writing it."""
    names = os.listdir(folder)
    kept = set(also_kept or ())
    for name in filter(_is_manifest, names):
        kept |= _segments_named((folder / name).read_bytes())
    for name in names:
        if name not in kept and manifest.SEGMENT_NAME.fullmatch(name):
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def reading_manifest(path: Path) -> Iterator[bytes]:
    """Gives a manifest's text, and keeps a writer from deleting its segments meanwhile."""
    while True:
        with open(path, "rb") as file, locked(file.fileno(), fcntl.LOCK_SH):
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # Else it was replaced.
                yield file.read()
                return


def _close_all(
    process: int, descriptors: list[int], replaced: list[tuple[BinaryIO, set[str]]]
) -> None:
    while descriptors:
        if process == os.getpid():  # A child that was just forked would keep the lock alive.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptors[-1], fcntl.LOCK_UN)
        os.close(descriptors.pop())
    while replaced:
        replaced.pop()[0].close()


class Folder:
    """The right to write one folder. It is taken by `claim`, and lasts until `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: list[int] = []
        # Earlier manifests that somebody may still be reading, with their segments' names.
        self._replaced: list[tuple[BinaryIO, set[str]]] = []
        self._close = functools.partial(_close_all, os.getpid(), self._descriptor, self._replaced)
        weakref.finalize(self, self._close).atexit = False

    def release(self) -> None:
        """In a forked child, this leaves the lock with the parent."""
        self._close()

    def claim(self) -> None:
        """Makes the folder if need be. Raises ValueError if it is not this object's to write."""
        if not self.path.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            sync_folder(self.path.parent)
        self._require_only_a_checkpoint()
        require_writable(self.path / manifest.NAME)
        if self._descriptor and os.path.samestat(os.fstat(self._descriptor[0]), self.path.stat()):
            return
        self.release()
        self._descriptor.append(os.open(self.path, os.O_RDONLY))
        if is_unlocked(self._descriptor[0], if_unknown=True):
            return
        gc.collect()  # The other object may be garbage already.
        if not is_unlocked(self._descriptor[0], if_unknown=True):
            self.release()
            raise ValueError(
                f"another live object writes its checkpoints to {self.path}: give each object a "
                "folder of its own, or delete the other one first"
            )

    def _require_only_a_checkpoint(self) -> None:
        names = os.listdir(self.path)
        ours = {name for name in names if manifest.SEGMENT_NAME.fullmatch(name)}
        has_segments = bool(ours)
        for name in filter(_is_manifest, names):
            with open(self.path / name, "rb") as file:
                if has_segments or file.read(len(manifest.START)) == manifest.START:
                    ours.add(name)
        refuse_other_things(self.path, set(names) - ours)

    def text_of(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def mode(self) -> int | None:
        """The manifest's permissions, which new segments get too."""
        try:
            return stat.S_IMODE((self.path / manifest.NAME).stat().st_mode)
        except FileNotFoundError:
            return None

    def before_replacing(self, name: str) -> None:
        """Keeps hold of the manifest, to see later whether it has readers."""
        with contextlib.suppress(FileNotFoundError):
            file = open(self.path / name, "rb")  # noqa: SIM115
            self._replaced.append((file, _segments_named(file.read())))

    def sweep(self) -> None:
        """Deletes what is no longer needed. Whatever cannot be deleted now waits for next time."""
        for entry in list(self._replaced):
            if is_unlocked(entry[0].fileno(), if_unknown=True):
                self._replaced.remove(entry)
                with contextlib.suppress(OSError):  # A forked child may share the file.
                    fcntl.flock(entry[0], fcntl.LOCK_UN)
                entry[0].close()
        with contextlib.suppress(OSError):
            in_use = {name for _, names in self._replaced for name in names}
            delete_unnamed_segments(self.path, in_use)
