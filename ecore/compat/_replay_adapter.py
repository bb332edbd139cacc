"""What the replay adapters share: an engine that is built from their first data."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._core.convert import as_array, as_handle_array, as_numbers
from ecore._core.runtime import Lock
from ecore._core.streams import MAX_SEED, Draws, RandomStream, Seed
from ecore._persistent import Persistent
from ecore._persistent.state import Source, State
from ecore.replay import ReplayBuffer

TRANSITION = ("obs", "action", "reward", "next_obs", "terminated")

T = TypeVar("T")


class PrivateName(Generic[T]):
    """A property that gives way to an assignment, as a subclass may keep its own by that name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, buffer: Any, owner: type | None = None) -> T:
        return self if buffer is None else self._read(buffer)  # type: ignore[return-value]


def like_first(value: Any, name: str) -> NDArray[Any]:
    """The value as an array of its own dtype, to declare a field by."""
    array = as_numbers(value, name)
    return as_array(array, array.dtype.newbyteorder("="), name)


class ReplayAdapter(Draws, Persistent):
    """A subclass's `_arguments` are those of its constructor, less the seed."""

    _lock: Lock

    def __init__(self, capacity: int, seed: Seed, arguments: dict[str, Any]) -> None:
        self._capacity = capacity
        # Drawn now, so that a copy made before the first step has the same random stream.
        self._first_stream = RandomStream(seed)
        self._arguments = arguments
        self._engine: ReplayBuffer | None = None
        self._lock = Lock()

    @property
    def _stream(self) -> RandomStream:
        return self._first_stream if self._engine is None else self._engine._stream

    def __len__(self) -> int:
        return 0 if self._engine is None else len(self._engine)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"<{type(self).__name__}({arguments}) holding {len(self):,} steps>"

    @property
    def nbytes(self) -> int:
        """The bytes of memory committed so far."""
        return 0 if self._engine is None else self._engine.nbytes

    def _new_engine(self, **options: Any) -> ReplayBuffer:
        engine = ReplayBuffer(self._capacity, **options)
        engine._stream.take_over(self._first_stream)
        return engine

    def _write(
        self, build: Callable[[], ReplayBuffer], write: Callable[[ReplayBuffer], object]
    ) -> None:
        """Keeps a new engine only if it accepts the data, so that a refused step fixes no shape."""
        with self._lock:
            engine = build() if self._engine is None else self._engine
            write(engine)
            self._engine = engine

    def _filled(self) -> ReplayBuffer:
        if self._engine is None:
            raise ValueError("the buffer is empty: add a step first")
        return self._engine

    def _update_priorities(self, idxes: Any, priorities: Any) -> None:
        with self._lock:
            engine = self._filled()
            idxes = as_handle_array(idxes, lambda: len(engine) - 1, "idxes")
            engine.update_priorities(engine._engine.handles_at(idxes), priorities)

    def _largest_priority(self) -> float:
        """The priority that a new step gets, before the exponent."""
        return 1.0 if self._engine is None else self._engine._engine.priority_stats(None, False)[3]

    def _state(self) -> State:
        engine = State({}, {}) if self._engine is None else self._engine._state()
        config = {"arguments": self._arguments, "seed": self._stream.seed, "engine": engine.config}
        return State(config, engine.arrays)

    @classmethod
    def _restore(cls, source: Source) -> Any:
        build: Callable[..., ReplayAdapter] = cls
        seed = as_int(source.config["seed"], "seed", 0, MAX_SEED)
        adapter = build(**source.config["arguments"], seed=seed)
        if source.config["engine"]:
            inner = copy.copy(source)
            inner.config = source.config["engine"]
            adapter._engine = engine = ReplayBuffer._restore(inner)
            source.require(engine.capacity == adapter._capacity, "the two capacities differ")
            engine._stream.seed = seed
        return adapter
