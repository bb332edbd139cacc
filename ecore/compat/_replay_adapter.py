"""What the replay adapters share: an ecore.ReplayBuffer that is built from their first data."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ecore._core.checks import as_flag, as_int
from ecore._core.convert import as_array, as_handle_array, as_numbers
from ecore._core.global_streams import FollowsGlobalStream
from ecore._core.locks import Lock
from ecore._core.streams import MAX_SEED, Draws, RandomStream, Seed
from ecore._persistent import Persistent
from ecore._persistent.state import Source, State
from ecore.replay import ReplayBuffer

TRANSITION = ("obs", "action", "reward", "next_obs", "terminated")


def like_first(value: Any, name: str) -> NDArray[Any]:
    """The value as an array of its own dtype, to declare a field by."""
    array = as_numbers(value, name)
    return as_array(array, array.dtype.newbyteorder("="), name)


class ReplayAdapter(FollowsGlobalStream, Draws, Persistent):
    """A subclass's `_arguments` are those of its constructor, less the seed."""

    _lock: Lock

    def __init__(self, capacity: int, seed: Seed, arguments: dict[str, Any]) -> None:
        self._capacity = capacity
        # The stream starts now, so that a copy made before the first step has the same one.
        self._first_stream = RandomStream(seed)
        self._follows_global = seed is None
        self._arguments = arguments
        self._buffer: ReplayBuffer | None = None
        self._lock = Lock()

    @property
    def _stream(self) -> RandomStream:
        return self._first_stream if self._buffer is None else self._buffer._stream

    def __len__(self) -> int:
        return 0 if self._buffer is None else len(self._buffer._engine)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"<{type(self).__name__}({arguments}) holding {len(self):,} steps>"

    @property
    def nbytes(self) -> int:
        """The bytes of memory committed so far."""
        return 0 if self._buffer is None else self._buffer.nbytes

    def _new_buffer(self, **options: Any) -> ReplayBuffer:
        buffer = ReplayBuffer(self._capacity, **options)
        buffer._stream.take_over(self._first_stream)
        return buffer

    def _write(
        self, build: Callable[[], ReplayBuffer], write: Callable[[ReplayBuffer], object]
    ) -> None:
        """Keeps a new buffer only if it accepts the data, so that a refused step fixes no shape."""
        with self._lock:
            buffer = build() if self._buffer is None else self._buffer
            write(buffer)
            self._buffer = buffer

    def _filled(self) -> ReplayBuffer:
        if self._buffer is None:
            raise ValueError("the buffer is empty: add a step first")
        return self._buffer

    def _draw_batch(self, batch_size: int, **options: Any) -> dict[str, Any]:
        self._before_draw()
        return self._filled().sample(batch_size, **options)

    def _update_priorities(self, idxes: Any, priorities: Any) -> None:
        with self._lock:
            buffer = self._filled()
            idxes = as_handle_array(idxes, lambda: len(buffer) - 1, "idxes")
            buffer.update_priorities(buffer._engine.handles_at(idxes), priorities)

    def _largest_priority(self) -> float:
        """The priority that a new step gets, before the exponent."""
        return 1.0 if self._buffer is None else self._buffer._engine.priority_stats(None, False)[3]

    def _state(self) -> State:
        inner = State({}, {}) if self._buffer is None else self._buffer._state()
        config = {"arguments": self._arguments, "seed": self._stream.seed, "engine": inner.config}
        return State(config | {"follows_global": self._follows_global}, inner.arrays)

    @classmethod
    def _restore(cls, source: Source) -> Any:
        build: Callable[..., ReplayAdapter] = cls
        seed = as_int(source.config["seed"], "seed", 0, MAX_SEED)
        adapter = build(**source.config["arguments"], seed=seed)
        follows = source.config["follows_global"]
        adapter._follows_global = as_flag(follows, "follows_global")
        if source.config["engine"]:
            inner = copy.copy(source)
            inner.config = source.config["engine"]
            adapter._buffer = buffer = ReplayBuffer._restore(inner)
            source.require(buffer.capacity == adapter._capacity, "the two capacities differ")
            buffer._stream.seed = seed
        return adapter
