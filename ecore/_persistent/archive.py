"""The file format: an uncompressed zip of `header.json` and one `.npy` member per array."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ecore._persistent.header import (
    Saved,
    blaming_the_file,
    header_of,
    layouts_of,
    require_known_format,
    strict_json,
)
from ecore._persistent.progress import Progress
from ecore._persistent.state import (
    CHUNK_BYTES,
    CheckpointError,
    Layout,
    Shape,
    State,
    nbytes_of,
    parts_of,
)

_HEADER = "header.json"
_MAX_INFLATED_HEADER_BYTES = 16 << 20
_MAX_NPY_HEADER_BYTES = 10 + 0xFFFF
# A member starts with this, which ends with the lengths of the two fields that follow it.
_MEMBER_START = struct.Struct("<26xHH")


class InOrder:
    """Hides all of a file but `write`, so zipfile puts each checksum after its member."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data)
        if not isinstance(self._file, io.RawIOBase):
            self._file.write(data if isinstance(self._file, io.IOBase) else bytes(data))
            return len(whole)
        while len(rest):  # An unbuffered file may take only a part.
            if (written := self._file.write(rest)) is None:
                raise BlockingIOError(errno.EAGAIN, "save needs a file that blocks")
            rest = rest[written:]
        return len(whole)

    def flush(self) -> None:
        getattr(self._file, "flush", lambda: None)()


@functools.lru_cache(maxsize=1024)
def _npy_header(layout: Layout) -> bytes:
    """The bytes before an array's elements in its member."""
    header, (dtype, shape) = io.BytesIO(), layout
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_archive(file: BinaryIO, kind: str, state: State, *, progress: bool = False) -> None:
    """Streams the state into an open file, a chunk at a time."""
    layouts = layouts_of(state)
    meter = Progress(f"saving {kind}", sum(map(nbytes_of, layouts.values())), shown=progress)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), strict_json(header_of(kind, state), indent=1))
        for name, layout in layouts.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                member.write(_npy_header(layout))
                for part in parts_of(state.arrays[name]):
                    meter.advance(member.write(part.view(np.uint8).data))
    meter.finish()


class _Member:
    """Reads a member straight into arrays, which spares zipfile's copies of the bytes."""

    def __init__(self, file: BinaryIO, member: zipfile.ZipInfo) -> None:
        file.seek(member.header_offset)
        fields = sum(_MEMBER_START.unpack(file.read(_MEMBER_START.size)))
        self._file, self._position = file, member.header_offset + _MEMBER_START.size + fields
        self._checksum, self._expected = 0, member.CRC
        self.remaining = member.file_size

    def read_array(self, size: int) -> NDArray[np.uint8]:
        """Reading the last byte verifies the checksum."""
        data = np.empty(min(size, self.remaining), np.uint8)
        self._file.seek(self._position)
        if self._file.readinto(data.data) != size:  # type: ignore[attr-defined]
            raise EOFError
        self._position, self.remaining = self._position + size, self.remaining - size
        self._checksum = zlib.crc32(data.data, self._checksum)
        if not self.remaining and self._checksum != self._expected:
            raise ValueError("its checksum is wrong")
        return data

    def read(self, size: int = -1, /) -> bytes:
        return self.read_array(self.remaining if size < 0 else size).tobytes()


def _describes(header: bytes, layout: Layout) -> bool:
    """Whether these bytes are a whole npy header, for an array of this layout in C order."""
    if header == _npy_header(layout):  # Parsing is slow, but another NumPy may pad differently.
        return True
    if len(header) != 10 + int.from_bytes(header[8:10], "little"):  # It states its length there.
        return False
    stream = io.BytesIO(header)
    npy.read_magic(stream)
    shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    return not fortran_order and (dtype, shape) == layout


class Archive(Saved):
    """The rest of an open file that can seek, once its directory and header agree."""

    def __init__(self, file: BinaryIO, *, progress: bool) -> None:
        start = file.tell()
        self._file, self.size = file, file.seek(0, os.SEEK_END) - start
        self._zip = self._open_zip(start)
        super().__init__(self._read_header(), _HEADER, self.size, progress=progress)
        self._check_sizes()
        self._unverified = set(self.layouts)
        self._begun: set[str] = set()

    def _open_zip(self, start: int) -> zipfile.ZipFile:
        if self.size <= 0:
            raise CheckpointError(
                "the file is at its end: seek to where the save began"
                if start
                else "the file is empty, or truncated to nothing"
            )
        self._file.seek(start)
        if not b"PK\x03\x04".startswith(self._file.read(4)):
            raise CheckpointError("not an ecore file: it is not a zip archive")
        with blaming_the_file("the file is truncated, or its directory is damaged"):
            archive = zipfile.ZipFile(self._file)
        # A zip is read from its end, which would find the last of several saves.
        if min((member.header_offset for member in archive.infolist()), default=start) != start:
            raise CheckpointError(
                "the file is damaged, or holds more than one save: give each a file of its own"
            )
        return archive

    def _read_header(self) -> dict[str, Any]:
        if _HEADER not in self._zip.namelist():
            raise CheckpointError(f"not an ecore file, or a damaged one: it has no {_HEADER}")
        with blaming_the_file(f"{_HEADER} is damaged"), self._zip.open(_HEADER) as member:
            header: dict[str, Any] = json.loads(
                member.read(max(self.size, _MAX_INFLATED_HEADER_BYTES))
            )
        require_known_format(header, _HEADER)
        return header

    def _check_sizes(self) -> None:
        members = {member.filename: member for member in self._zip.infolist()}
        for name, layout in self.layouts.items():
            member = members.get(f"{name}.npy")
            if member is None:
                raise CheckpointError(f"the file is damaged: {name}.npy is missing")
            if member.compress_type != zipfile.ZIP_STORED:
                raise CheckpointError(f"the file is damaged or repacked: {name}.npy is compressed")
            self.require(
                nbytes_of(layout) < member.file_size <= self.size,
                f"{name!r} has the shape {layout[1]}, which the file cannot hold",
            )
        total = sum(map(nbytes_of, self.layouts.values()))
        self.require(total < self.size, "the arrays are larger than the file can hold")

    @contextlib.contextmanager
    def _elements(self, name: str) -> Iterator[_Member]:
        """The member, past its npy header."""
        self._begun.add(name)
        with blaming_the_file(f"{name}.npy is damaged"):
            member = _Member(self._file, self._zip.getinfo(f"{name}.npy"))
            layout = self.layouts[name]
            size = member.remaining - nbytes_of(layout)
            if size > _MAX_NPY_HEADER_BYTES or not _describes(member.read(size), layout):
                raise ValueError(f"its size or layout is not what {_HEADER} says")
            yield member

    def _stream(self, name: str, shape: Shape, rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
        dtype = self.layouts[name][0]
        with self._elements(name) as member:
            for start in range(0, shape[0], rows):
                part_shape = (min(rows, shape[0] - start), *shape[1:])
                data = member.read_array(nbytes_of((dtype, part_shape)))
                if not member.remaining:
                    self._unverified.discard(name)
                yield start, self._as_rows(name, data, part_shape)

    def _verify(self, *, only_begun: bool) -> None:
        for name in sorted(self._unverified & self._begun if only_begun else self._unverified):
            with self._elements(name) as member:
                while member.remaining:
                    self._meter.advance(len(member.read_array(min(CHUNK_BYTES, member.remaining))))
