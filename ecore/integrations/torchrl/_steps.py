"""Reads a TensorDict of steps as flat rows, and finds which trajectory each row belongs to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase

from ecore._core.checks import dtype_name
from ecore._core.convert import as_numbers

Key = tuple[str, ...]

INDEX, WEIGHT, STEPS = "index", "priority_weight", "steps_to_next_obs"
FLAGS: tuple[Key, ...] = (("next", "done"), ("next", "terminated"), ("next", "truncated"))
_TRAJECTORY, _MASK = ("collector", "traj_ids"), ("collector", "mask")
# These describe one batch, and not its steps.
_UNSTORED = ((INDEX,), (WEIGHT,), _MASK)
_FEWEST_PAIRS_TO_JUDGE = 4
# Every call asks for these names of each of its tensors.
_key_name: Callable[[Key], str] = functools.lru_cache(1024)(str)
_dtype_name = functools.cache(dtype_name)

HOW_TO_ORDER = (
    "Give extend a batch whose last axis is time, and add one step of each environment. A "
    "flattened batch of several environments needs the collector's ('collector', 'traj_ids')"
)


class Steps:
    """One call's steps. Each of `arrays` has a row for every element of the TensorDict's batch.

    `order` lists the rows that are real steps: trajectory by trajectory, and each in time order.
    `trajectories` names the trajectory of each of those. Without the collector's ids, each
    environment of the batch counts as one, with a negative number. `bounds` gives the place in
    `order` where each trajectory starts, and where the last one stops.
    """

    def __init__(self, data: TensorDictBase, *, has_time: bool) -> None:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"the steps must be a TensorDict, got {type(data).__name__}")
        if has_time and not data.ndim:
            raise ValueError("extend needs a batch size with a time axis, got (): use add")
        self.shape, self.count = tuple(data.batch_size), data.batch_size.numel()
        self.arrays: dict[Key, NDArray[Any]] = {}
        self.dtypes: dict[Key, str] = {}
        #: The axes that each nested TensorDict adds to the batch size, such as its agents'.
        self.branches: dict[Key, tuple[int, ...]] = {}
        self._read(data, ())

        rows = np.arange(self.count)
        length = self.shape[-1] if has_time else 1
        if has_time and data.ndim > 1 and "time" in data.names[:-1]:
            axis = data.names.index("time")
            rows, length = np.moveaxis(rows.reshape(self.shape), axis, -1).ravel(), self.shape[axis]
        if has_ids := _TRAJECTORY in self.arrays:
            trajectories = self._column(_TRAJECTORY)[rows]
            is_real = trajectories >= 0  # A collector that was interrupted pads with -1.
        else:
            trajectories = -1 - np.arange(self.count) // max(length, 1)
            is_real = np.ones(self.count, bool)
        if _MASK in self.arrays:
            is_real &= self._column(_MASK)[rows].astype(bool)
        if not is_real.all():
            rows, trajectories = rows[is_real], trajectories[is_real]
        self._group(rows, trajectories)

        self.terminated, self.truncated = self._ends(has_ids)
        self.ended = self.terminated | self.truncated
        for key in (*_UNSTORED, *FLAGS):
            self.arrays.pop(key, None)

    def _group(self, rows: NDArray[np.int64], trajectories: NDArray[Any]) -> None:
        """Keeps the batch's own order, unless its trajectories are interleaved."""
        bounds = bounds_where(trajectories[1:] != trajectories[:-1])
        if len(rows) and len(set(trajectories[bounds[:-1]].tolist())) < len(bounds) - 1:
            ranks = np.argsort(trajectories, kind="stable")
            rows, trajectories = rows[ranks], trajectories[ranks]
            bounds = bounds_where(trajectories[1:] != trajectories[:-1])
        self.order, self.trajectories, self.bounds = rows, trajectories, bounds

    def _read(self, data: TensorDictBase, path: Key) -> None:
        for name, value in data.items():
            key = (*path, name)
            if isinstance(value, TensorDictBase):
                self.branches[key] = tuple(value.batch_size[len(self.shape) :])
                self._read(value, key)
            elif isinstance(value, torch.Tensor):
                array = as_numbers(value, _key_name(key))
                if len(self.shape) != 1:
                    array = array.reshape(self.count, *array.shape[len(self.shape) :])
                self.arrays[key], self.dtypes[key] = array, _dtype_name(value.dtype)
            else:
                raise TypeError(
                    f"{key} must be a tensor, got {type(value).__name__}: leave it out with the "
                    "TensorDict's exclude, or with a collector's postproc=ExcludeTransform(...)"
                )

    def _column(self, key: Key) -> NDArray[Any]:
        array = self.arrays[key]
        if array.size != self.count:
            raise ValueError(f"{key} must have one value for each step, got {array.shape[1:]}")
        return array.reshape(self.count)

    def _ends(self, has_ids: bool) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Whether each row terminated, and whether it was truncated, from any of the flags."""
        done, terminated, truncated = (
            self._column(key).astype(bool) if key in self.arrays else None for key in FLAGS
        )
        if truncated is None:
            truncated = np.zeros(self.count, bool)
        if done is None:
            if terminated is None:
                raise ValueError(f"the steps must have {FLAGS[0]} or {FLAGS[1]}")
            return terminated, truncated
        if terminated is None:
            terminated = done & ~truncated
        if has_ids:
            # TorchRL's trainers mark the end of every batch as truncated, but not as done, before
            # they flatten it. The episode goes on, and the ids keep the environments apart.
            truncated &= done
        return terminated, truncated | (done & ~terminated)

    def require_time_order(self, obs_keys: list[Key]) -> None:
        """Refuses steps that mostly do not follow one another, as no window could be made."""
        goes_on = (self.trajectories[:-1] == self.trajectories[1:]) & ~self.ended[self.order[:-1]]
        before, after = self.order[:-1][goes_on], self.order[1:][goes_on]
        for key in obs_keys if len(before) >= _FEWEST_PAIRS_TO_JUDGE else ():
            left_at, starts = self.arrays[("next", *key)][before], self.arrays[key][after]
            if 2 * rows_differ(left_at, starts).sum() > len(before):
                raise ValueError(
                    f"windows and slices need each step's {key} to be the last step's "
                    f"{('next', *key)}, but most are not. {HOW_TO_ORDER}. If the policy overwrites "
                    "that key, have it write to another"
                )


def bounds_where(is_break: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Where each run of items starts, and then their number, given the breaks between items."""
    is_bound = np.ones(len(is_break) + 2, bool)
    is_bound[1:-1] = is_break
    return is_bound.nonzero()[0]


def rows_differ(one: NDArray[Any], other: NDArray[Any]) -> Any:
    """Whether each pair of rows differs in any bit."""
    return (_bytes_of(one) != _bytes_of(other)).any(axis=1)


def _bytes_of(rows: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
