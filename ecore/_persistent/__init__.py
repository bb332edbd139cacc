"""Saving, loading, pickling and copying, for every class that can describe its state."""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from numpy.typing import NDArray

from ecore._core import attributes
from ecore._core.checks import TooLargeError, as_flag, as_int
from ecore._core.options import keywords_of, unknown_option
from ecore._core.streams import Draws
from ecore._persistent import additions, upgrade
from ecore._persistent.archive import InOrder, write_archive
from ecore._persistent.atomic_file import replacing
from ecore._persistent.checkpoints import manifest
from ecore._persistent.checkpoints.reading import Checkpoint
from ecore._persistent.checkpoints.series import Outcome, Series, Work
from ecore._persistent.opening import PathOrFile, is_open_file, is_sharded, open_saved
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

_KINDS: dict[str, type[Savable]] = {}
# The kinds that `import ecore` does not define, by the start of their names.
_ADAPTERS = {"sb3": "ecore.integrations.sb3"}


class Savable(attributes.KeepsAttributes):
    """Gives `save`, `checkpoint` and `load` to a class with `_state` and `_restore`.

    `class Tree(Persistent, kind="Tree")` names the class in files, so a kind never changes.
    """

    __slots__ = ()
    _kind: ClassVar[str]
    _checkpoints: Series  # From the first checkpoint on.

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

    @contextlib.contextmanager
    def _held_still(self) -> Iterator[None]:
        """Surrounds the reading of `_state`. The caller has deferred signal handlers."""
        with self._lock, collector_paused(), self._scanning():
            yield

    def save(self, path: PathOrFile, *, progress: bool = False) -> None:
        """Writes the whole state to one file, for `ecore.load`.

        The file is synced and then renamed into place, so `path` always holds the old file or the
        new one. It may also be an open binary file, which is written in order and left open.
        Other threads' calls on this object wait while it is written, and so do signal
        handlers. `progress` shows a progress line on standard error. Raises OSError, with nothing
        lost, if the disk refuses or the old file is write-protected.

        The data goes first to a hidden ``.ecore-partial`` file in the same folder. The next save
        there removes partial files whose writer has died: at once if they came from this machine,
        and otherwise after an hour.
        """
        is_open = is_open_file(path, "write")
        opened: Any = (
            contextlib.nullcontext(InOrder(path)) if is_open else replacing(cast(str, path))
        )
        with handlers_deferred(), opened as file, self._held_still():
            write_archive(file, self._kind, self._file_state(), progress=progress)

    def checkpoint(self, folder: str | os.PathLike[str], *, wait: bool = True) -> Future[None]:
        """Makes `folder` hold the present state, for `ecore.load`, and writes only what changed.

        The folder always holds one whole state: that of the latest call that finished. Other calls
        wait only while the changes are copied. With `wait=False` they are then written in the
        background, and the future says when that is done. A call first waits for an unfinished
        one, and raises its failure if nobody has read that. The interpreter's exit does the same.

        The first call costs about as much as `save`, and later ones cost less:

        - A buffer copies the steps, frames and priorities that changed. It reads its Text and
          Ragged values in full, to find which of them changed.
        - A memory or a tree reads and hashes everything, and copies what changed. Removing one of a
          memory's entries moves all after it, which are then written again.
        - Copies that wait to be written take at most 256 MB, or a sixty-fourth of the memory. Past
          that, the call writes as it copies. Tracking changes takes 2 to 30 bytes a step, or 10
          bytes for each row of a memory that is 128 bytes or longer.
        - The folder stays under 1.5 times a saved file, plus what a call is replacing.

        An object may alternate between up to three folders. If it finds a part of its checkpoint
        missing, it writes everything again. It replaces the checkpoint of an object that is gone.

        Raises:
            ValueError: The folder holds other things, or another live object checkpoints to it.
                One on another machine is noticed only if the disk's locks reach that far.
            OSError: The disk refuses. Nothing is lost.
        """
        return self._checkpoint(Path(os.fsdecode(folder)), manifest.NAME, as_flag(wait, "wait"))

    def _checkpoint(self, folder: Path, manifest_name: str, wait: bool) -> Outcome:
        series = self._series()

        def capture() -> Work:
            destination = series.claim(folder.resolve())
            with self._held_still():
                return series.capture(destination, manifest_name, self._kind, self._file_state())

        with handlers_deferred():
            return series.run_next(self._lock, capture, wait=wait)

    def _series(self) -> Series:
        return cast(Series, vars(self).setdefault("_checkpoints", Series()))

    def _take_over_checkpoints(self, old: Savable) -> None:
        """For a new object that takes another's place, and so its folders and unread failure."""
        if "_checkpoints" in vars(old):
            vars(self)["_checkpoints"] = vars(old).pop("_checkpoints")

    def _go_on_from(self, loaded: Checkpoint) -> None:
        """Lets the next checkpoint build on the one that this object was just loaded from."""
        with self._lock:
            state = self._state()
            # An upgraded or resized object has other arrays.
            is_resized = state.config.get("capacity") != loaded.config.get("capacity")
            if loaded.version == FORMAT_VERSION and not is_resized:
                self._series().start_from(loaded.folder, loaded.as_known(), state)

    def _file_state(self) -> State:
        """The state, with what a user has added. Pickles carry that in Python's own way."""
        state = self._state()
        state.arrays |= additions.to_arrays(self._subclass(), attributes.added_attributes(self))
        return state

    def _subclass(self) -> type | None:
        """The user's subclass that this object belongs to, if any."""
        return None if type(self) is _KINDS[self._kind] else type(self)


class Persistent(Savable):
    """Gives pickle and deepcopy too, from the same description of the state."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        with handlers_deferred(), self._held_still():
            state = self._state()
            config = json.dumps(state.config)
            arrays = {name: whole_copy(array) for name, array in state.arrays.items()}
        arguments = (self._kind, FORMAT_VERSION, config, arrays, state.unsaved, self._subclass())
        return _unpickle, arguments, self._pickled_attributes()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments, added = self.__reduce__()
        twin = memo[id(self)] = rebuild(*arguments)  # The arguments are already copies.
        if added is not None:
            twin.__setstate__(copy.deepcopy(added, memo))
        return twin


def load(path: PathOrFile, *, progress: bool = False, **overrides: Any) -> Any:
    """Opens what `save` or `checkpoint` wrote, as an object that goes on where it stopped.

    `path` names a file or a checkpoint's folder. It may also be an open binary file, which is read
    to its end, and copied first unless it is a local file or a BytesIO. `progress` shows a progress
    line. The `overrides` are these:

    - `backend` and `backend_options` choose another backend for a memory or a buffer's index.
    - `seed` replaces the saved random stream, as `reseed` would. Without it, an object that was
      never seeded gets a fresh stream.
    - `directory` is as in a buffer's constructor, so the file may be larger than memory.
    - `capacity` resizes a ReplayBuffer or an episodic memory, as described below.
    - Whatever a file cannot hold is given by name: callbacks, attributes of yours that are not
      plain data, and a subclass as `cls`, whose constructor is not run. An attribute that has the
      name of an option takes an underscore, as in `progress_`.

    At a smaller capacity, a buffer keeps its pinned and newest steps, and a memory its most
    recently used entries. The rest are as if evicted. They are read to verify the file, but are not
    held, and choosing takes up to about 30 bytes for each saved frame or entry. Priorities, open
    episodes, counts and order stay. At any new capacity, earlier handles are stale, and `handles()`
    gives the new ones in the old order.

    Raises:
        TypeError: Something that the file could not hold is missing, and the message names it. Or
            this kind of object does not take an override, as a `compat` buffer takes no `capacity`.
        ValueError: An override does not suit this file. For example, `capacity` cannot hold the
            pinned steps, with those that wait for their episode's end.
        CheckpointError: The file is damaged, inconsistent, not ecore's or in a newer format.
        OSError: The file cannot be read.
    """
    if is_sharded(path):
        sharded = importlib.import_module("ecore.integrations.ray").ShardedReplayBuffer
        return sharded.load(path, **overrides)
    if (capacity := overrides.pop("capacity", None)) is not None:
        overrides["capacity"] = as_int(capacity, "capacity", 1, 2**31 - 1)
    with open_saved(path, progress=progress) as archive, archive.verifying():
        base = _class_of(archive.kind)
        added = additions.Additions.read(archive)
        subclass, added_values = added.take(base, overrides, load_keywords(archive.kind))
        seeds = [overrides.pop("seed")] if "seed" in overrides and hasattr(base, "reseed") else []
        restored = _restore(archive.kind, archive, overrides, subclass)
    own = attributes.own_names(base)  # A later ecore may have taken one of the names.
    attributes.set_attributes(restored, {k: v for k, v in added_values.items() if k not in own})
    if isinstance(archive, Checkpoint):
        restored._go_on_from(archive)
    for seed in seeds:
        restored.reseed(seed)
    if isinstance(restored, Draws) and not restored._stream.seeded:
        restored._stream.reseed(None)  # Otherwise all runs that load this file would draw alike.
    return restored


def load_keywords(kind: str) -> set[str]:
    """The names that mean something to `load` itself, for a file of this kind."""
    return {"path", "progress", "cls", "seed", "capacity", *_overrides_of(_class_of(kind))}


def _overrides_of(cls: type[Savable]) -> list[str]:
    """The options of `load` that only some classes take."""
    restore = cast(Any, cls._restore).__func__
    return [*(keywords_of(restore, 2) or ()), *["seed"] * hasattr(cls, "reseed")]


def _refuse_unknown_overrides(kind: str, overrides: dict[str, Any]) -> None:
    def kinds_taking(name: str) -> str:
        kinds = [other for other, cls in _KINDS.items() if name in _overrides_of(cls)]
        return f"That option is for these kinds: {', '.join(sorted(kinds))}." if kinds else ""

    taken = ["progress", "cls", *_overrides_of(_class_of(kind))]
    if message := unknown_option(f"loading a {kind}", overrides, taken, kinds_taking):
        raise TypeError(message)


def _class_of(kind: str) -> type[Savable]:
    if kind not in _KINDS and (adapter := _ADAPTERS.get(kind.partition(".")[0])):
        importlib.import_module(adapter)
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
    if overrides:
        _refuse_unknown_overrides(kind, overrides)
    try:
        restored = builder._restore(upgrade.saved_state(kind, source), **overrides)
    except (CheckpointError, MissingArgumentError, UnusableArgumentError):
        raise
    except TooLargeError as error:
        resizes = "capacity" in _overrides_of(base)
        advice = ". ecore.load(path, capacity=...) opens it with less room" if resizes else ""
        raise CheckpointError(f"it is too large to open here: {error}{advice}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        given = f", or unusable {' or '.join(overrides)}" if overrides else ""
        problem = f"no {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"impossible contents{given}: {problem}") from error
    attributes.note_own_names(base, getattr(restored, "__dict__", ()))
    restored.__class__ = subclass or base
    return restored
