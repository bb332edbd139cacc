"""What the replay adapters share: an engine that is built from their first data."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._core.convert import as_array
from ecore._core.runtime import Lock
from ecore._persistent import Persistent
from ecore._persistent.state import Source, State
from ecore.replay import ReplayBuffer

TRANSITION = ("obs", "action", "reward", "next_obs", "terminated")


def like_first(value: Any, name: str) -> NDArray[Any]:
    """The value as an array of its own dtype, to declare a field by."""
    try:
        dtype = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).dtype
    except (TypeError, ValueError, RuntimeError):
        dtype = np.dtype(np.float32)  # bfloat16 and the like convert; nonsense is named below
    return as_array(
        value, dtype.newbyteorder("=") if dtype.kind in "biuf" else np.dtype("f4"), name
    )


class ReplayAdapter(Persistent):
    """A subclass's `_arguments` are those of its constructor, less the seed."""

    _lock: Lock

    def __init__(self, capacity: int, seed: int | None, arguments: dict[str, Any]) -> None:
        self._capacity = capacity
        # Drawn now, so that a copy made before the first step has the same random stream.
        self._seed = as_int(
            np.random.SeedSequence().entropy if seed is None else seed, "seed", 0, 2**128
        )
        self._arguments = arguments
        self._engine: ReplayBuffer | None = None
        self._lock = Lock()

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
        return ReplayBuffer(self._capacity, seed=self._seed, **options)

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
            engine.update_priorities(engine._engine.handles_at(idxes), priorities)

    def _state(self) -> State:
        engine = State({}, {}) if self._engine is None else self._engine._state()
        config = {"arguments": self._arguments, "seed": self._seed, "engine": engine.config}
        return State(config, engine.arrays)

    @classmethod
    def _restore(cls, source: Source) -> Any:
        build: Callable[..., ReplayAdapter] = cls
        adapter = build(**source.config["arguments"], seed=source.config["seed"])
        if source.config["engine"]:
            inner = copy.copy(source)
            inner.config = source.config["engine"]
            adapter._engine = engine = ReplayBuffer._restore(inner)
            source.require(engine.capacity == adapter._capacity, "the two capacities differ")
        return adapter
