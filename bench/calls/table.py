"""The form of a row, and the scenes that rows run in.

A scene holds one of ecore's objects, a plain stand-in for it, and arguments. Its `rows` give each
call two functions of the scene, ecore's and the baseline's:

    "get": (lambda s: s.ours.get(s.handles), lambda s: s.plain.get(s.places)),

A row whose name has several words times those calls together, as when one must undo another.
"""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

import ecore

Rows = dict[str, tuple[Callable[[Any], object], Callable[[Any], object]]]


class Size(NamedTuple):
    name: str
    stored: int  # Steps in a buffer. A memory holds a tenth as many keys.
    batch: int
    envs: int


class Scene:
    """A subclass names the class or module whose calls it times, and makes `ours`."""

    of: ClassVar[str]
    rows: ClassVar[Rows]
    ours: Any
    #: The plain arrays that hold the same as `ours`, for the rows that save or copy it.
    arrays: dict[str, Any]

    def __init__(self, size: Size) -> None:
        self.size, self.rng = size, np.random.default_rng(0)
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)

    def close(self) -> None:
        self._scratch.cleanup()

    def floats(self, *shape: int) -> Any:
        return self.rng.random(shape, np.float32)

    def save_arrays(self) -> None:
        with open(self.folder / "plain.npz", "wb") as file:
            np.savez(file, **self.arrays)
            file.flush()
            os.fsync(file.fileno())

    def load_arrays(self) -> dict[str, Any]:
        with np.load(self.folder / "plain.npz") as file:
            return dict(file)


def both(call: Callable[[Any, Any], object]) -> Any:
    """The row of a call that the baseline takes in the same words."""
    return lambda s: call(s, s.ours), lambda s: call(s, s.plain)


SAVING: Rows = {
    "save ecore.load": (
        lambda s: (s.ours.save(s.folder / "ours"), ecore.load(s.folder / "ours")),
        lambda s: (s.save_arrays(), s.load_arrays()),
    ),
    "checkpoint (with nothing changed)": (
        lambda s: s.ours.checkpoint(s.folder / "checkpoint"),
        Scene.save_arrays,
    ),
    "__deepcopy__": (lambda s: copy.deepcopy(s.ours), lambda s: copy.deepcopy(s.arrays)),
}
RESEEDING: Rows = {"reseed": (lambda s: s.ours.reseed(0), lambda s: np.random.default_rng(0))}
