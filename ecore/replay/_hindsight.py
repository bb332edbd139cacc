"""Rewrites the chosen rows of a batch for their new goals, through the user's functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.convert import as_array, as_column, require_finite
from ecore._fields import Ragged
from ecore._fields.nesting import concatenated, indexed, map_leaves
from ecore.replay._bindings.batch import Nest
from ecore.replay._layout import Layout
from ecore.replay._policies import Hindsight

Array = NDArray[Any]
_BOOL, _FLOAT32 = np.dtype(np.bool_), np.dtype(np.float32)


def _assign(batch: dict[Any, Any], key: Any, rows: Array, values: Any) -> None:
    """Sets some rows of a batch's part. Arrays change in place, as they may be the caller's."""

    def assigned(leaf: Any, new: Any) -> Any:
        if not isinstance(leaf, Ragged.Rows):
            leaf[rows] = new
            return leaf
        order = np.arange(len(leaf.lengths))
        order[rows] = len(order) + np.arange(len(rows))
        return indexed(concatenated(leaf, new), order)

    batch[key] = map_leaves(assigned, batch[key], values)


class Relabeler:
    """The engine reads `goal_plan` from each goal's step, and `window_plan` from every step of
    each chosen window. Those are copies, so this runs without the lock.
    """

    def __init__(self, hindsight: Hindsight, layout: Layout) -> None:
        self._hindsight = hindsight
        achieved = [(hindsight.achieved_key,)]
        self.goal_plan = Nest.branch(
            "goal", {"next_obs": layout.output("next_obs", parts=achieved)}
        )
        keys = ["valid", *(key for key in ("extras", "duration") if key in layout.groups)]
        # A recomputed termination may end a window at any step, whose outcome is then needed.
        may_end_early = hindsight.compute_terminated is not None
        keys += ["truncated"] * may_end_early
        plans = {key: layout.output(key, timed=True) for key in keys}
        parts = None if may_end_early else achieved
        plans["next_obs"] = layout.output("next_obs", timed=True, parts=parts)
        self.window_plan = Nest.branch("window", plans)

    def __call__(
        self, batch: dict[str, Any], chosen: Array, sources: Any, windows: Any, gamma: float
    ) -> None:
        if len(chosen) == 0:
            return
        goals = sources["next_obs"][self._hindsight.achieved_key]
        rewards, terminated = self._recompute(goals, windows)
        used = windows["valid"]
        if terminated is not None:
            used = used & (terminated.cumsum(axis=1) == terminated)  # None terminated earlier.
            rewards[~used] = 0
        for target, span in ((batch, None), (batch.get("one_step"), 1)):
            if target is None:
                continue
            powers = self._discounts(windows, used[:, :span], gamma)
            if "reward" in target:
                sums = (rewards[:, :span] * powers[..., :-1]).sum(axis=1)
                target["reward"][chosen] = as_array(
                    sums, target["reward"].dtype, "a window's reward"
                )
            if terminated is not None:
                self._end_windows(target, chosen, windows, used[:, :span], terminated, powers)
            for key in ("obs", "next_obs"):
                if self._hindsight.desired_key in target.get(key, ()):
                    _assign(target[key], self._hindsight.desired_key, chosen, goals)
        if "step_rewards" in batch:
            batch["step_rewards"][chosen, : rewards.shape[1]] = rewards
        if "relabeled" in batch:
            batch["relabeled"][chosen] = True

    def _recompute(self, goals: Any, windows: Any) -> tuple[Array, Array | None]:
        """The new rewards and terminations of the windows' steps, (M, n), zero where invalid."""
        valid = windows["valid"]
        steps: Any = np.s_[:, 0]
        owners: Any = np.s_[:]  # The window of each valid step.
        count = len(valid)
        if valid.shape[1] > 1:
            steps, owners = valid, np.nonzero(valid)[0]
            count = len(owners)

        def call(name: str, dtype: np.dtype[Any]) -> Array:
            # Each function gets arrays of its own, which it may change.
            given = windows["next_obs"][self._hindsight.achieved_key], windows.get("extras", {})
            achieved, info = map_leaves(lambda leaf: indexed(leaf, steps), given)
            desired = map_leaves(lambda leaf: indexed(leaf, owners), goals)
            result = getattr(self._hindsight, name)(achieved, desired, info)
            name = f"the result of {name}"
            spread = np.zeros(valid.shape, dtype)
            spread[steps] = require_finite(as_column(result, dtype, count, name), name)
            return spread

        rewards = call("compute_reward", _FLOAT32)
        if self._hindsight.compute_terminated is None:
            return rewards, None
        return rewards, call("compute_terminated", _BOOL)

    @staticmethod
    def _discounts(windows: Any, used: Array, gamma: float) -> Array:
        """The discount before each step and after the last: (n + 1,), or (M, n + 1)."""
        count, span = used.shape
        if "duration" not in windows:
            return np.power(gamma, np.arange(span + 1))
        elapsed = np.zeros((count, span + 1))
        np.cumsum(windows["duration"][:, :span], axis=1, dtype=np.float64, out=elapsed[:, 1:])
        return np.power(gamma, elapsed)

    @staticmethod
    def _end_windows(
        target: Any, chosen: Array, windows: Any, used: Array, terminated: Array, powers: Array
    ) -> None:
        rows, steps = np.arange(len(chosen)), used.sum(axis=1)
        last = (rows, steps - 1)
        discounts = powers[steps] if powers.ndim == 1 else powers[rows, steps]
        outcome = {
            "steps": steps,
            "discount": np.where(terminated[last], 0, discounts),
            "terminated": terminated[last],
            "truncated": windows["truncated"][last],
            "next_obs": map_leaves(lambda leaf: indexed(leaf, last), windows["next_obs"]),
        }
        for key, value in outcome.items():
            if key in target:
                _assign(target, key, chosen, value)
