"""The dictionary of Intel Coach's NEC agent, on a DifferentiableDictionary."""

from __future__ import annotations

import functools
import os
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_float, as_int
from ecore._core.convert import as_handle_array, as_indices, as_keys, as_numbers
from ecore._core.global_streams import FollowsGlobalStream
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore._core.streams import Seed
from ecore.episodic import DifferentiableDictionary
from ecore.episodic._base import Backend, Handles

# Coach has named its checkpoints in both ways, the first more recently.
_CHECKPOINT_NAMES = (r"(\d+)_.*\.srs", r"(\d+)(?:_.*)?\.dnd")
# Each coordinate of a missing neighbour's key: so far away that Coach's kernel gives it no weight.
_FAR_AWAY = 1e12


@public_in("ecore.compat")
@fixed_options(
    stored=["dict_size", "key_width", "num_actions", "num_neighbors", "return_additional_data"],
    assignable=["learning_rate", "override_existing_keys", "rebuild_on_every_update"],
)
class QDND(FollowsGlobalStream):
    """A differentiable neural dictionary per action, whose entries are named by slot.

    Args:
        dict_size: The most entries per action.
        key_width: The width of a key.
        num_actions: The number of actions.
        new_value_shift_coefficient: α in v ← v + α(new − v), for a key that is overridden.
        key_error_threshold: The plain distance within which a key is overridden.
        learning_rate: The rate of `update_keys_and_values`.
        num_neighbors: Kept as an attribute. `query` takes its own k.
        return_additional_data: Keeps an object with each entry, for `query` to return.
        override_existing_keys: Merges a key into one within the threshold, rather than append it.
        rebuild_on_every_update: Either way, every change is searchable at once.
        backend: The kNN backend's name or class.
        seed: Gives `sample_embeddings` a stream of its own. By default it follows NumPy's.
    """

    def __init__(
        self,
        dict_size: int,
        key_width: int,
        num_actions: int,
        new_value_shift_coefficient: float = 0.1,
        key_error_threshold: float = 0.01,
        learning_rate: float = 0.01,
        num_neighbors: int = 50,
        return_additional_data: bool = False,
        override_existing_keys: bool = False,
        rebuild_on_every_update: bool = False,
        *,
        backend: Backend = "auto",
        seed: Seed = None,
    ) -> None:
        self.learning_rate = as_float(learning_rate, "learning_rate", 0)
        self.return_additional_data = as_flag(return_additional_data, "return_additional_data")
        self.override_existing_keys = as_flag(override_existing_keys, "override_existing_keys")
        self.rebuild_on_every_update = as_flag(rebuild_on_every_update, "rebuild_on_every_update")
        self._memory = memory = DifferentiableDictionary(
            dict_size,
            key_width,
            num_actions,
            k=num_neighbors,
            update=new_value_shift_coefficient,
            threshold=key_error_threshold,
            backend=backend,
            seed=seed,
        )
        self.dict_size, self.key_width = memory.capacity, memory.dim
        self.num_actions, self.num_neighbors = memory.num_actions, memory.k
        self._data: dict[int, Any] = {}  # The keys are handles.
        self._follows_global = seed is None

    def add(
        self,
        embeddings: ArrayLike,
        actions: ArrayLike,
        values: ArrayLike,
        additional_data: Sequence[Any] | None = None,
    ) -> bool:
        """Stores (m, key_width) keys with their (m,) actions and values, and returns True."""
        keys, memory = as_keys(embeddings, self.key_width, "embeddings")[0], self._memory
        data = [None] * len(keys) if additional_data is None else list(additional_data)
        if len(data) != len(keys):
            raise ValueError(f"additional_data must have {len(keys)} items, got {len(data)}")
        if not self.return_additional_data:
            memory.write(keys, values, actions, merge=self.override_existing_keys)
            return True
        merge, stored = self.override_existing_keys, list[int]()
        with memory._lock:
            try:
                memory._values.write(keys, values, actions, None, merge, stored=stored)
            finally:  # A write that is cut short has still stored its first rows.
                self._data.update(zip(stored, data, strict=False))
            if len(self._data) > 1.25 * len(memory):  # Let go of evicted entries' objects.
                live = memory.handles().tolist()
                self._data = dict(zip(live, map(self._data.get, live), strict=True))
        return True

    def query(self, embeddings: ArrayLike, action: int, k: int) -> tuple[Any, ...]:
        """The k nearest entries' keys (m, k, key_width), values (m, k) and slots (m, k).

        They are float64, float64 and int64, the types that Coach's graph declares. With
        `return_additional_data`, their objects follow, as m lists of k. The nearest come first.
        Where the action holds fewer than k, the rest have slot -1, value 0, None, and a key so far
        away that it gets no weight.
        """
        keys, memory = as_keys(embeddings, self.key_width, "embeddings")[0], self._memory
        with memory._lock:
            found = memory.query(keys, action, k)
            slots, live = found.handles.copy(), found.handles >= 0
            handles, field = found.handles[live], memory._tables.field
            slots[live] = live_slots = field("slot", handles)
            self._note_shown(field("action", handles), live_slots, handles)
            arrays = found.keys.astype(np.float64), found.values, slots
            arrays[0][~live] = _FAR_AWAY
            if not self.return_additional_data:
                return arrays
            return *arrays, [list(map(self._data.get, row)) for row in found.handles.tolist()]

    @functools.cached_property
    def _shown(self) -> NDArray[np.int64]:
        """By action and slot, the handle of the entry that `query` last showed there, or -1."""
        return np.empty((self.num_actions, 0), np.int64)

    def _note_shown(self, actions: Handles, slots: Handles, handles: Handles) -> None:
        if (needed := slots.max(initial=-1) + 1) > self._shown.shape[1]:
            extra = min(2 * needed, self.dict_size) - self._shown.shape[1]
            self._shown = np.pad(self._shown, [(0, 0), (0, extra)], constant_values=-1)
        self._shown[actions, slots] = handles

    def _meant_by(self, action: int, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """The handles that `query` last showed in these slots, or else those that they hold now."""
        handles = self._memory._tables.handles_at(action, slots)
        known = np.flatnonzero(slots < self._shown.shape[1])
        shown = self._shown[action, slots[known]]
        handles[known] = np.where(shown >= 0, shown, handles[known])
        return handles

    def has_enough_entries(self, k: int) -> bool:
        """Whether every action holds more than k entries."""
        return bool(min(self._memory.sizes.tolist()) > as_int(k, "k"))

    def update_keys_and_values(
        self,
        actions: ArrayLike,
        key_gradients: ArrayLike,
        value_gradients: ArrayLike,
        indices: ArrayLike,
    ) -> None:
        """Subtracts `learning_rate` times each gradient from the entry in its slot.

        The shapes are (B,), (B, k, key_width), (B, k) and (B, k), and one action may serve the
        whole batch. Slot -1 is skipped, and so is one whose entry was evicted since `query` last
        showed it. Any other empty slot raises IndexError.

        The last three may also hold every action's neighbours, as (B, num_actions, k, ...). Row b
        then uses the slice of `actions[b]`, and the other slices are not read.
        """
        actions, memory = as_indices(actions, self.num_actions, "actions")[0], self._memory
        slots = np.atleast_1d(as_handle_array(indices, lambda: memory.sizes.max() - 1, "indices"))
        if len(actions) != 1 and slots.shape[:1] != actions.shape:
            raise ValueError(f"indices must have a row per action, got shape {slots.shape}")
        if slots.ndim == 3 and slots.shape[1] == self.num_actions:
            shape = slots.shape
            key_gradients = _of_actions(key_gradients, actions, shape, "key_gradients")
            value_gradients = _of_actions(value_gradients, actions, shape, "value_gradients")
            slots = _of_actions(slots, actions, shape, "indices")
        owners = actions.reshape(-1, *[1] * (slots.ndim - 1))
        with memory._lock:
            handles = np.full_like(slots, -1)
            for action in np.unique(actions).tolist():
                chosen = (owners == action) & (slots != -1)
                handles[chosen] = self._meant_by(action, slots[chosen])
            memory.apply_gradients(
                handles, key_gradients, value_gradients, learning_rate=self.learning_rate
            )

    def sample_embeddings(self, num_embeddings: int) -> NDArray[np.float32]:
        """(num_embeddings, key_width) stored keys, drawn evenly from the actions that hold any."""
        self._before_draw()
        return self._memory.sample_keys(num_embeddings, balanced=True)

    def _stream_owner(self) -> DifferentiableDictionary:
        return self._memory

    def clean(self) -> None:
        """Forgets every entry."""
        with self._memory._lock:
            self._memory.clear()
            self._data.clear()


def _of_actions(array: Any, actions: NDArray[np.int64], shape: tuple[int, ...], name: str) -> Any:
    """Each row's slice for its own action, from an array that starts with the axes of `shape`."""
    if array is None:
        return None
    array = as_numbers(array, name)
    if array.shape[: len(shape)] != shape:
        raise ValueError(f"{name} must start with the axes of indices, {shape}, got {array.shape}")
    return array[np.arange(len(array)), actions]


def load_dnd(model_dir: str | os.PathLike[str]) -> QDND:
    """Unpickles the dictionary in the folder's file ``<number>_*.srs`` with the highest number.

    Where there is none, it takes the highest ``<number>.dnd`` or ``<number>_*.dnd``, and raises
    FileNotFoundError without those. A pickle can run any code, so load only files that you trust.
    """
    files = [path for path in Path(model_dir).iterdir() if path.is_file()]
    for pattern in _CHECKPOINT_NAMES:
        matches = ((re.fullmatch(pattern, path.name), path) for path in files)
        if numbered := [(int(match[1]), path) for match, path in matches if match]:
            with max(numbered)[1].open("rb") as file:
                dictionary: QDND = pickle.load(file)
            return dictionary
    raise FileNotFoundError(f"{model_dir} holds no file named <number>_*.srs or <number>.dnd")
