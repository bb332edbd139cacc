"""Opens what `load` is given: a path to a file or a checkpoint, or an open file."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeGuard, cast

from ecore._persistent.archive import Archive
from ecore._persistent.checkpoints import manifest
from ecore._persistent.checkpoints.reading import open_checkpoint
from ecore._persistent.header import Saved
from ecore._persistent.state import CHUNK_BYTES, CheckpointError

PathOrFile: TypeAlias = "str | os.PathLike[str] | BinaryIO"

_MAX_COPY_IN_MEMORY = 64 << 20


def is_open_file(target: Any, method: str) -> TypeGuard[BinaryIO]:
    """False for a path. Raises TypeError for what is neither a path nor a binary file."""
    if isinstance(target, str | bytes | os.PathLike):
        return False
    if isinstance(target, io.TextIOBase) or not hasattr(target, method):
        raise TypeError(f"path must be a path, or a file open in binary mode, got {target!r}")
    return True


def is_sharded(target: PathOrFile) -> bool:
    """Whether it is a sharded buffer's folder, whose manifest names other files and folders."""
    if is_open_file(target, "read"):
        return False
    folder = Path(os.fsdecode(cast(str, target)))
    return (folder / manifest.NAME).is_file() and any(folder.glob("shard-*"))


@contextlib.contextmanager
def _seekable(file: BinaryIO) -> Iterator[BinaryIO]:
    """Loading reads several arrays side by side, so a stream is first copied to a scratch file.

    A compressed or remote file may offer to seek, but would start again each time.
    """
    is_local = isinstance(getattr(file, "raw", None), io.FileIO) or isinstance(file, io.BytesIO)
    if is_local and file.seekable():
        yield file
        file.seek(0, os.SEEK_END)
        return
    with contextlib.ExitStack() as stack:
        copy: Any = io.BytesIO()
        while copy.tell() < _MAX_COPY_IN_MEMORY and (data := file.read(CHUNK_BYTES)):
            copy.write(data)
        if copy.tell() >= _MAX_COPY_IN_MEMORY:
            start, copy = copy, stack.enter_context(tempfile.TemporaryFile())
            copy.write(start.getvalue())
            start.close()
            shutil.copyfileobj(file, copy, CHUNK_BYTES)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def open_saved(target: PathOrFile, *, progress: bool = False) -> Iterator[Saved]:
    """It verifies the checksums of only what is read. Errors begin with the path."""
    if is_open_file(target, "read"):
        with _seekable(target) as file:
            yield Archive(file, progress=progress)
        return
    path = Path(os.fsdecode(cast(str, target)))
    try:
        if is_sharded(path):
            raise CheckpointError("it holds a sharded buffer: name one shard's file or manifest")
        if path.is_dir() or manifest.TAGGED_NAME.fullmatch(path.name):
            named = path / manifest.NAME if path.is_dir() else path
            with open_checkpoint(named, progress=progress) as checkpoint:
                yield checkpoint
        else:
            with open(path, "rb") as file:
                yield Archive(file, progress=progress)
    except CheckpointError as error:
        error.args = (f"{path}: {error}",)
        raise
