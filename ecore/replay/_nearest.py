"""The search of a buffer's own steps: its backend, its queries, and its part of a file."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_int
from ecore._core.convert import as_array, as_keys, as_rows
from ecore._persistent.state import State
from ecore.backends._key_store import unit_keys
from ecore.backends._registry import create_tables
from ecore.backends._saving import backend_to_save, save_backend
from ecore.replay._bindings.engine import Engine
from ecore.replay._bindings.step_index import StepIndex
from ecore.replay._config import Config
from ecore.replay._layout import Layout

Nearest = tuple[NDArray[np.float64], NDArray[np.int64]]

_FLOAT32 = np.dtype(np.float32)


def as_search(
    config: Config, layout: Layout, keys: ArrayLike, k: int, pinned_only: bool
) -> tuple[NDArray[np.float32], int, bool]:
    """The checked arguments of `nearest`, with the keys as (m, dim). It needs no buffer."""
    if config.index is None:
        raise ValueError("nearest needs a buffer made with index=KnnIndex(...)")
    pinned_only = as_flag(pinned_only, "pinned_only")
    if pinned_only and config.demonstrations is None:
        raise ValueError("pinned_only needs a buffer made with demonstrations=Demonstrations()")
    rows, dim = as_array(keys, _FLOAT32, "keys"), layout.key_dim
    if rows.shape[-1:] != (dim,) or rows.ndim > 2:  # They are not flattened yet.
        rows = as_rows(rows, _FLOAT32, layout.key_shape, "keys")[0].reshape(-1, dim)
    rows = as_keys(rows, dim, "keys")[0]
    if config.index.metric == "cosine":
        rows = unit_keys(rows, "keys", False)
    return rows, as_int(k, "k", 1, 2**31 - 1), pinned_only


class StepSearch:
    """Makes the backend that a config's KnnIndex names, and has a new engine keep it current."""

    def __init__(self, config: Config, layout: Layout, engine: Engine) -> None:
        assert config.index is not None
        self._options: dict[str, Any] = dict(config.index.backend_options or {})
        (self.backend,) = create_tables(
            config.index.backend, 1, config.capacity, layout.key_dim, self._options
        )
        self._saved_backend = backend_to_save(config.index.backend, self._options, self.backend)
        self._steps = StepIndex(engine, self.backend)

    def nearest(self, keys: NDArray[np.float32], k: int, pinned_only: bool) -> Nearest:
        """Takes what `as_search` returns."""
        return self._steps.search(keys, k, pinned_only)

    def describe(self, state: State) -> None:
        """The keys are in the steps already, so only the choice of backend is added."""
        save_backend(state, self._saved_backend, self._options)

    def index_loaded_steps(self) -> None:
        self._steps.index_loaded_steps()
