"""Pickles and copies of an object that may be larger than memory.

The object is saved to a file without a name, which then streams through the pickle.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, SupportsIndex, cast

from ecore._core.warning import warn
from ecore._persistent import Persistent, _restore
from ecore._persistent.archive import Archive, write_archive
from ecore._persistent.undisturbed import collector_paused, handlers_deferred

_PIECE_BYTES = 16 << 10  # An unpickler holds a thousand pieces at a time.


class Spool:
    """A scratch file in `directory`. It pickles as a list of its pieces.

    Picklers and unpicklers keep every `bytes` that passes through them until they finish, in case
    it comes again. They do not keep numbers, so each piece travels as one long integer.
    """

    def __init__(self, directory: str) -> None:
        self.directory: str | None = directory
        try:
            os.makedirs(directory, exist_ok=True)
            file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        except OSError as error:
            # A pickle may come from another machine, and must still open.
            warn(f"this copy of a buffer goes into memory, as its directory is unusable: {error}")
            self.directory, file = None, tempfile.TemporaryFile()  # noqa: SIM115
        self.file = cast(BinaryIO, file)
        self._origin = directory

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.raw.close()  # type: ignore[attr-defined]  # A full disk would fail a flush.

    def append(self, piece: int | bytes) -> None:
        if isinstance(piece, int):
            piece = piece.to_bytes((piece.bit_length() + 7) // 8, "little")[:-1]
        self.file.write(piece)

    def extend(self, pieces: Iterable[int | bytes]) -> None:
        for piece in pieces:
            self.append(piece)

    def _pieces(self, *, as_numbers: bool) -> Iterator[int | bytes]:
        self.file.seek(0)
        while piece := self.file.read(_PIECE_BYTES):
            # The added byte keeps a piece's last zeros from being lost.
            yield int.from_bytes(piece + b"\1", "little") if as_numbers else piece

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The two oldest protocols would write such numbers in decimal, which Python refuses.
        return Spool, (self._origin,), None, self._pieces(as_numbers=int(protocol) >= 2)


def reduce_through_file(source: Persistent, directory: str) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object whose `_restore` takes a `directory`."""
    spool = Spool(directory)
    with handlers_deferred(), source._lock, collector_paused(), source._scanning():
        state = source._state()
        write_archive(spool.file, source._kind, state)
    return from_spool, (spool, state.unsaved, source._subclass()), source._pickled_attributes()


def from_spool(spool: Spool, unsaved: dict[str, Any], subclass: type | None) -> Any:
    with spool.file as file:
        file.seek(0)
        archive = Archive(file, progress=False)
        overrides = {**unsaved, "directory": spool.directory}
        with archive.verifying():
            return _restore(archive.kind, archive, overrides, subclass)
