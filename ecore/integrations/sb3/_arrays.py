"""SB3's public arrays, such as `observations` and `dones`, as read-only views of the memory.

Their layout is (buffer_size, n_envs, ...): the memory's ring of slots, cut into rows. `extend_from`
may store a number of steps that is no multiple of `n_envs`. The rows are then shifted, so that each
later `add` again fills one whole row, and the gap at the start of the first row repeats its step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from ecore import replay

Handles = NDArray[np.int64]

HOW_TO_WRITE = (
    "add steps with add, extend or extend_from, change rewards with memory.set_rewards, end "
    "episodes with memory.end_episodes, or change a copy from numpy.array"
)


def _refuse_write() -> NoReturn:
    raise ValueError(f"the arrays of this replay buffer are read-only: {HOW_TO_WRITE}")


def _shift(memory: replay.ReplayBuffer) -> int:
    return int(-memory._engine.next_position() % memory.num_envs)


def next_row(memory: replay.ReplayBuffer) -> int:
    """The row that the next step of every environment will fill."""
    cell = (memory._engine.next_position() + _shift(memory)) % memory.capacity
    return int(cell // memory.num_envs)


def has_every_row(memory: replay.ReplayBuffer) -> bool:
    """Whether each row has been filled."""
    return bool(len(memory) + _shift(memory) >= memory.capacity)


def rows_of(memory: replay.ReplayBuffer, handles: Handles) -> NDArray[np.int64]:
    """The row of each of these steps."""
    cells = (memory._engine.positions_of(handles) + _shift(memory)) % memory.capacity
    return np.asarray(cells // memory.num_envs)


def slots_at(memory: replay.ReplayBuffer, rows: NDArray[Any], envs: NDArray[Any]) -> NDArray[Any]:
    """The memory's position for each cell. That of an unwritten cell is `len(memory)` or more."""
    slots = rows * memory.num_envs + envs - _shift(memory)
    wrapped = slots + memory.capacity
    return np.where(slots >= 0, slots, np.where(wrapped < len(memory), wrapped, 0))


def _apply_to_plain_arrays(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **more: Any) -> Any:
    """An `__array_ufunc__` whose results are ordinary arrays, and that refuses to work in place."""

    def plain(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, StoredArray | _Part) else value

    for target in inputs[:1] if method == "at" else more.get("out", ()):
        if isinstance(target, StoredArray) or (
            isinstance(target, _Part) and not target.flags.writeable
        ):
            _refuse_write()
    if "out" in more:
        more["out"] = tuple(map(plain, more["out"]))
    more = {name: plain(value) for name, value in more.items()}
    return getattr(ufunc, method)(*map(plain, inputs), **more)


class _Part(np.ndarray[Any, Any]):
    """A copy where SB3's array would give a view. A write to it would be lost, so it is refused."""

    __array_ufunc__ = _apply_to_plain_arrays

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.flags.writeable:
            _refuse_write()
        super().__setitem__(key, value)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


class StoredArray(NDArrayOperatorsMixin):
    """Acts as a read-only array, and reads only the rows that an index names.

    `read` gives the values for some handles. `write` may take an assignment, and says if it did.
    """

    __array_ufunc__ = _apply_to_plain_arrays

    def __init__(
        self,
        buffer: Any,
        read: Callable[[Handles], Any],
        dtype: DTypeLike,
        shape: tuple[int, ...] = (),
        write: Callable[[Any, Any], bool] = lambda key, value: False,
    ) -> None:
        self._buffer, self._read, self._write = buffer, read, write
        self.dtype = np.dtype(dtype)
        self.shape = (buffer.buffer_size, buffer.n_envs, *shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def _rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        memory = self._buffer.memory
        values = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        if self.dtype == object:  # These are infos.
            values.reshape(-1)[:] = [{} for _ in range(values.size)]
        with memory._lock:
            slots = slots_at(memory, rows[:, None], np.arange(self.shape[1]))
            if (written := slots < len(memory)).any():
                values[written] = self._read(memory._engine.handles_at(slots[written]))
        return values

    def __getitem__(self, key: Any) -> Any:
        first, *rest = (key or (...,)) if isinstance(key, tuple) else (key,)
        if isinstance(first, slice):
            rows, first = np.arange(*first.indices(len(self))), slice(None)
        elif (given := np.asarray(first)).dtype.kind in "iu":
            rows = given.astype(np.int64).ravel()
            if len(outside := rows[(rows < -len(self)) | (rows >= len(self))]):
                raise IndexError(f"row {outside[0]} is out of bounds for {len(self)} rows")
            first = np.arange(len(rows)).reshape(given.shape) if given.ndim else 0
        else:
            rows = np.arange(len(self))
        values = self._rows(rows % len(self))
        values.flags.writeable = False
        found = values[(first, *rest)]
        is_view = isinstance(found, np.ndarray) and not found.flags.writeable
        return found.view(_Part) if is_view else found

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._write(key, value):
            _refuse_write()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        values = np.asarray(self._rows(np.arange(len(self))), dtype)
        values.flags.writeable = bool(copy)
        return values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(self[:], name)

    def copy(self) -> NDArray[Any]:
        """The whole, as an ordinary array."""
        return np.array(self)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __reduce__(self) -> Any:
        return np.array(self).__reduce__()

    def __repr__(self) -> str:
        return f"<a replay buffer's read-only {self.dtype} array of shape {self.shape}>"


class StoredArrays(dict[str, StoredArray]):
    """The arrays of a Dict space. It is made anew for each reading, so it takes no assignment."""

    def __setitem__(self, key: str, value: Any) -> None:
        _refuse_write()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
