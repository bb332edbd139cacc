"""Saving, loading, pickling and copying, for every class that can describe its state."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import os
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from ecore._core import attributes
from ecore._core.checks import TooLargeError, as_int
from ecore._core.streams import Draws
from ecore._persistent import additions, upgrade
from ecore._persistent.archive import open_archive, write_archive
from ecore._persistent.atomic_file import replacing
from ecore._persistent.state import (
    FORMAT_VERSION,
    CheckpointError,
    MemorySource,
    MissingArgumentError,
    Source,
    State,
    UnusableArgumentError,
    whole_copy,
)
from ecore._persistent.undisturbed import collector_paused, handlers_deferred

if TYPE_CHECKING:
    from ecore._core.locks import Lock

_KINDS: dict[str, type[Persistent]] = {}


class Persistent(attributes.KeepsAttributes):
    """Gives `save`, `load`, pickle and deepcopy to a class with `_state` and `_restore`.

    `class Tree(Persistent, kind="Tree")` names the class in files, so a kind never changes.
    """

    __slots__ = ()
    _kind: ClassVar[str]

    if TYPE_CHECKING:

        @property
        def _lock(self) -> Lock: ...

    def __init_subclass__(cls, *, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if kind is not None:
            cls._kind = kind
            _KINDS[kind] = cls

    def _state(self) -> State:
        """Describes the object. The caller holds its lock."""
        raise NotImplementedError

    def _scanning(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the writing of `_state`, for a class whose arrays may be on disk."""
        return contextlib.nullcontext()

    @classmethod
    def _restore(cls, source: Source) -> Any:
        """Builds an object from untrusted state. Keywords added here are `load`'s overrides.

        An error from indexing the config, or from the constructor's checks, is reported as a
        CheckpointError, so the config needs no second validation.
        """
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Writes the whole state to one file, for `ecore.load`.

        The file is synced and then renamed into place, so `path` always holds the old file or the
        new one. Other threads' calls on this object wait while it is written, and so do signal
        handlers. `progress` shows a progress line on standard error. Raises OSError, with nothing
        lost, if the disk refuses or the old file is write-protected.
        """
        with (
            handlers_deferred(),
            replacing(path) as file,
            self._lock,
            collector_paused(),
            self._scanning(),
        ):
            write_archive(file, self._kind, self._file_state(), progress=progress)

    def _file_state(self) -> State:
        """The state, with what a user has added. Pickles carry that in Python's own way."""
        state = self._state()
        state.arrays |= additions.to_arrays(self._subclass(), attributes.added_attributes(self))
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        with handlers_deferred(), self._lock, collector_paused():
            state = self._state()
            config = json.dumps(state.config)
            arrays = {name: whole_copy(array) for name, array in state.arrays.items()}
        arguments = (self._kind, FORMAT_VERSION, config, arrays, state.unsaved, self._subclass())
        return _unpickle, arguments, self._pickled_attributes()

    def _subclass(self) -> type | None:
        """The user's subclass that this object belongs to, if any."""
        return None if type(self) is _KINDS[self._kind] else type(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments, added = self.__reduce__()
        twin = memo[id(self)] = rebuild(*arguments)  # The arguments are already copies.
        if added is not None:
            twin.__setstate__(copy.deepcopy(added, memo))
        return twin


def load(path: str | os.PathLike[str], *, progress: bool = False, **overrides: Any) -> Any:
    """Opens a file written by `save`, and returns a tree or memory that goes on exactly as it was.

    `overrides` may name another `backend` and `backend_options` for an episodic memory or a
    buffer's index. They also give back the callbacks that a file cannot hold: a TypeError names any
    that is needed. So it does for a subclass, as `cls`, and for attributes of yours that are not
    plain data.
    For an object that draws, `seed` replaces the saved random stream, as `reseed` would. One
    that was never seeded gets a fresh stream.
    For a buffer, `directory` is as in its constructor, so the file may be larger than memory.

    `capacity` resizes a ReplayBuffer or an episodic memory as it loads. A smaller one keeps the
    pinned and the newest steps, or the most recently used entries, and holds no others in memory.
    Handles from before are then stale. A capacity below the number of pinned steps raises
    ValueError.

    Raises CheckpointError for a damaged, foreign, newer or impossible file, and OSError for one
    that cannot be read.
    """
    if (capacity := overrides.pop("capacity", None)) is not None:
        overrides["capacity"] = as_int(capacity, "capacity", 1, 2**31 - 1)
    with open_archive(path, progress=progress) as archive:
        base = _class_of(archive.kind)
        added = additions.Additions.read(archive)
        subclass, added_values = added.take(base, overrides, load_keywords(archive.kind))
        seeds = [overrides.pop("seed")] if "seed" in overrides and issubclass(base, Draws) else []
        restored = _restore(archive.kind, archive, overrides, subclass)
    own = attributes.own_names(base)  # A later ecore may have taken one of the names.
    attributes.set_attributes(restored, {k: v for k, v in added_values.items() if k not in own})
    for seed in seeds:
        restored.reseed(seed)
    if isinstance(restored, Draws) and not restored._stream.seeded:
        restored._stream.reseed(None)  # Otherwise all runs that load this file would draw alike.
    return restored


def load_keywords(kind: str) -> set[str]:
    """The names that mean something to `load` itself, for a file of this kind."""
    overrides = inspect.signature(_class_of(kind)._restore).parameters
    return {"path", "progress", "cls", "seed", "capacity", *list(overrides)[1:]}


def _class_of(kind: str) -> type[Persistent]:
    if kind not in _KINDS:
        raise CheckpointError(f"it holds a {kind!r}, which this version of ecore does not know")
    return _KINDS[kind]


def _unpickle(
    kind: str,
    version: int,
    config: str,
    arrays: dict[str, NDArray[Any]],
    unsaved: dict[str, Any],
    subclass: type | None,
) -> Any:
    """Builds an object from its pickle."""
    if version > FORMAT_VERSION:
        raise CheckpointError(f"this pickle has format version {version}: upgrade ecore to load it")
    return _restore(kind, MemorySource(json.loads(config), arrays, version), unsaved, subclass)


def _restore(
    kind: str, source: Source, overrides: dict[str, Any], subclass: type | None = None
) -> Any:
    """Builds the object. A subclass's constructor is not run, as its arguments are unknown."""
    base = _class_of(kind)
    builder: Any = attributes.stand_in(base, subclass or base)
    restore = builder._restore
    try:
        inspect.signature(restore).bind(source, **overrides)
    except TypeError as error:
        raise TypeError(f"loading a {kind}: {error}") from None
    try:
        restored = restore(upgrade.saved_state(kind, source), **overrides)
    except (CheckpointError, MissingArgumentError, UnusableArgumentError):
        raise
    except TooLargeError as error:
        resizes = "capacity" in inspect.signature(restore).parameters
        advice = ". ecore.load(path, capacity=...) opens it with less room" if resizes else ""
        raise CheckpointError(f"it is too large to open here: {error}{advice}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        given = f", or unusable {' or '.join(overrides)}" if overrides else ""
        problem = f"no {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"impossible contents{given}: {problem}") from error
    attributes.note_own_names(base, getattr(restored, "__dict__", ()))
    restored.__class__ = subclass or base
    return restored
