"""What a file's header and a folder's manifest both say: the kind, the config and the arrays."""

from __future__ import annotations

import contextlib
import errno
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.progress import Progress
from ecore._persistent.state import (
    FORMAT_VERSION,
    CheckpointError,
    Layout,
    Source,
    State,
    nbytes_of,
)
from ecore._version import __version__

_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]")


def layouts_of(state: State) -> dict[str, Layout]:
    layouts = {
        name: (np.dtype(array.dtype), tuple(map(int, array.shape)))
        for name, array in state.arrays.items()
    }
    for name, (dtype, _) in layouts.items():
        if not _DTYPE.fullmatch(dtype.str):
            raise TypeError(f"files hold plain little-endian numbers, but {name!r} is {dtype}")
    return layouts


def header_of(kind: str, state: State) -> dict[str, Any]:
    return {
        "format": "ecore",
        "version": FORMAT_VERSION,
        "written_by": __version__,
        "kind": kind,
        "config": state.config,
        "arrays": {name: [dtype.str, shape] for name, (dtype, shape) in layouts_of(state).items()},
    }


def strict_json(value: Any, **options: Any) -> str:
    """JSON has no Infinity, but parsers read 1e999 as it."""
    text = json.dumps(value, **options)
    if "Infinity" not in text:
        return text
    return re.sub(r'("(?:[^"\\]|\\.)*")|Infinity', lambda match: match[1] or "1e999", text)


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


def require_known_format(header: Any, name: str) -> None:
    if not isinstance(header, dict) or header.get("format") != "ecore":
        raise CheckpointError(f"not an ecore file: its {name} is another program's")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"impossible contents: the format version is {version!r}")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"its format version {version} is newer than this ecore's ({FORMAT_VERSION}): "
            f"upgrade to ecore {header.get('written_by')} or later"
        )


class Saved(Source):
    """A file or a folder of `size` bytes. Checksums are verified as it is read."""

    def __init__(self, header: dict[str, Any], name: str, size: int, *, progress: bool) -> None:
        self.size = size
        with blaming_the_file(f"{name} is malformed"):
            self.written_by = str(header["written_by"])
            self.kind = str(header["kind"])
            layouts = {name: self._layout(*pair) for name, pair in header["arrays"].items()}
            super().__init__(dict(header["config"]), layouts, header["version"])
        total = sum(map(nbytes_of, self.layouts.values()))
        self._meter = Progress(f"loading {self.kind}", total, shown=progress)

    def _layout(self, dtype: str, shape: list[int]) -> Layout:
        self.require(_DTYPE.fullmatch(dtype), f"an array has the dtype {dtype!r}")
        self.require(
            all(type(length) is int and length >= 0 for length in shape)
            and all(rows <= self.size for rows in shape[:1]),  # Even rows of no width.
            f"an array has the shape {shape}, which the file cannot hold",
        )
        return np.dtype(dtype), tuple(shape)

    def _as_rows(self, name: str, data: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        """Gives some bytes of an array their type and shape."""
        part = np.frombuffer(data, self.layouts[name][0]).reshape(shape)
        if part.dtype.kind == "b" and part.view(np.uint8).max(initial=0) > 1:
            raise ValueError("a flag is neither 0 nor 1")
        self._meter.advance(part.nbytes)
        return part

    @abstractmethod
    def _verify(self, *, only_begun: bool) -> None:
        """Verifies the checksums of arrays that were not read to their end."""

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        """Surrounds a load. The block ends without an error only if every checksum is right."""
        try:
            yield
        except CheckpointError:
            self._verify(only_begun=True)  # A flipped bit is the likelier cause of bad contents.
            raise
        else:
            self._verify(only_begun=False)
        finally:
            self._meter.finish()
