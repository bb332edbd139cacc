"""The file format: an uncompressed zip of `header.json` and one `.npy` member per array."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ecore._persistent.progress import Progress
from ecore._persistent.state import (
    CHUNK_BYTES,
    FORMAT_VERSION,
    CheckpointError,
    Layout,
    Shape,
    Source,
    State,
    parts_of,
)
from ecore._version import __version__

_HEADER = "header.json"
_MAX_INFLATED_HEADER_BYTES = 16 << 20
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]")


def _nbytes(layout: Layout) -> int:
    return layout[0].itemsize * math.prod(layout[1])


def _strict_json(value: Any) -> str:
    """JSON has no Infinity, but parsers read 1e999 as it."""
    return re.sub(
        r'("(?:[^"\\]|\\.)*")|Infinity',
        lambda match: match[1] or "1e999",
        json.dumps(value, indent=1),
    )


def write_archive(file: BinaryIO, kind: str, state: State, *, progress: bool = False) -> None:
    """Streams the state into an open file, a chunk at a time."""
    layouts = {
        name: (np.dtype(array.dtype), tuple(map(int, array.shape)))
        for name, array in state.arrays.items()
    }
    for name, (dtype, _) in layouts.items():
        if not _DTYPE.fullmatch(dtype.str):
            raise TypeError(f"files hold plain little-endian numbers, but {name!r} is {dtype}")
    header = {
        "format": "ecore",
        "version": FORMAT_VERSION,
        "written_by": __version__,
        "kind": kind,
        "config": state.config,
        "arrays": {name: [dtype.str, shape] for name, (dtype, shape) in layouts.items()},
    }
    meter = Progress(f"saving {kind}", sum(map(_nbytes, layouts.values())), shown=progress)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), _strict_json(header))
        for name, (dtype, shape) in layouts.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                layout = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, layout)
                for part in parts_of(state.arrays[name]):
                    meter.advance(member.write(part.view(np.uint8).data))
    meter.finish()


@contextlib.contextmanager
def blaming_the_file(problem: str) -> Iterator[None]:
    """The zip, JSON and npy parsers raise many types at bad bytes. Only a failing disk differs."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = "its checksum is wrong" if "CRC" in str(error) else str(error) or "it ends early"
        raise CheckpointError(f"{problem}: {cause}") from error


class Archive(Source):
    """An open file whose directory and header agree. Checksums are verified as it is read."""

    def __init__(self, file: BinaryIO, *, progress: bool) -> None:
        self.size = os.fstat(file.fileno()).st_size
        self._zip = self._open_zip(file)
        header = self._read_header()
        with blaming_the_file(f"{_HEADER} is malformed"):
            self.written_by = str(header["written_by"])
            self.kind = str(header["kind"])
            layouts = {name: self._layout(*pair) for name, pair in header["arrays"].items()}
            super().__init__(dict(header["config"]), layouts, header["version"])
        self._check_sizes()
        self._unverified = set(self.layouts)
        self._begun: set[str] = set()
        total = sum(map(_nbytes, self.layouts.values()))
        self._meter = Progress(f"loading {self.kind}", total, shown=progress)

    def _open_zip(self, file: BinaryIO) -> zipfile.ZipFile:
        if not self.size:
            raise CheckpointError("the file is empty, or truncated to nothing")
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise CheckpointError("not an ecore file: it is not a zip archive")
        with blaming_the_file("the file is truncated, or its directory is damaged"):
            return zipfile.ZipFile(file)

    def _read_header(self) -> dict[str, Any]:
        if _HEADER not in self._zip.namelist():
            raise CheckpointError(f"not an ecore file, or a damaged one: it has no {_HEADER}")
        with blaming_the_file(f"{_HEADER} is damaged"), self._zip.open(_HEADER) as member:
            header = json.loads(member.read(max(self.size, _MAX_INFLATED_HEADER_BYTES)))
        if not isinstance(header, dict) or header.get("format") != "ecore":
            raise CheckpointError(f"not an ecore file: its {_HEADER} is another program's")
        version = header.get("version")
        self.require(type(version) is int and version >= 1, f"the format version is {version!r}")
        if header["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"its format version {version} is newer than this ecore's ({FORMAT_VERSION}): "
                f"upgrade to ecore {header.get('written_by')} or later"
            )
        return header

    def _layout(self, dtype: str, shape: list[int]) -> Layout:
        self.require(_DTYPE.fullmatch(dtype), f"an array has the dtype {dtype!r}")
        self.require(
            all(type(length) is int and length >= 0 for length in shape)
            and all(rows <= self.size for rows in shape[:1]),  # Even rows of no width.
            f"an array has the shape {shape}, which the file cannot hold",
        )
        return np.dtype(dtype), tuple(shape)

    def _check_sizes(self) -> None:
        members = {member.filename: member for member in self._zip.infolist()}
        for name, layout in self.layouts.items():
            member = members.get(f"{name}.npy")
            if member is None:
                raise CheckpointError(f"the file is damaged: {name}.npy is missing")
            if member.compress_type != zipfile.ZIP_STORED:
                raise CheckpointError(f"the file is damaged or repacked: {name}.npy is compressed")
            self.require(
                _nbytes(layout) < member.file_size <= self.size,
                f"{name!r} has the shape {layout[1]}, which the file cannot hold",
            )
        total = sum(map(_nbytes, self.layouts.values()))
        self.require(total < self.size, "the arrays are larger than the file can hold")

    @contextlib.contextmanager
    def _elements(self, name: str) -> Iterator[IO[bytes]]:
        """The member, past its npy header. Reading its last byte verifies its checksum."""
        self._begun.add(name)
        with blaming_the_file(f"{name}.npy is damaged"), self._zip.open(f"{name}.npy") as member:
            npy.read_magic(member)
            shape, fortran_order, dtype = npy.read_array_header_1_0(member)
            remaining = self._zip.getinfo(member.name).file_size - member.tell()
            layout = self.layouts[name]
            if fortran_order or (dtype, shape) != layout or remaining != _nbytes(layout):
                raise ValueError(f"its size or layout is not what {_HEADER} says")
            yield member

    def _stream(self, name: str, shape: Shape, rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
        dtype = self.layouts[name][0]
        with self._elements(name) as member:
            for start in range(0, shape[0], rows):
                part_shape = (min(rows, shape[0] - start), *shape[1:])
                data = member.read(_nbytes((dtype, part_shape)))
                part = np.frombuffer(data, dtype).reshape(part_shape)
                if dtype.kind == "b" and part.view(np.uint8).max(initial=0) > 1:
                    raise ValueError("a flag is neither 0 nor 1")
                if start + rows >= shape[0]:
                    self._unverified.discard(name)
                self._meter.advance(len(data))
                yield start, part

    def verify(self, *, only_begun: bool) -> None:
        """Verifies the checksums of members that were not read to their end."""
        for name in sorted(self._unverified & self._begun if only_begun else self._unverified):
            with self._elements(name) as member:
                while data := member.read(CHUNK_BYTES):
                    self._meter.advance(len(data))
        self._meter.finish()


@contextlib.contextmanager
def open_header(path: str | os.PathLike[str], *, progress: bool = False) -> Iterator[Archive]:
    """Opens a file, and verifies the checksums of only what is read."""
    with open(os.fspath(path), "rb") as file:
        try:
            yield Archive(file, progress=progress)
        except CheckpointError as error:
            error.args = (f"{os.fsdecode(path)}: {error}",)
            raise


@contextlib.contextmanager
def open_archive(path: str | os.PathLike[str], *, progress: bool = False) -> Iterator[Archive]:
    """Opens a file to load. The block ends without an error only if every checksum is right."""
    with open_header(path, progress=progress) as archive:
        try:
            yield archive
        except CheckpointError:
            archive.verify(only_begun=True)  # A flipped bit is the likelier cause of bad contents.
            raise
        archive.verify(only_begun=False)
