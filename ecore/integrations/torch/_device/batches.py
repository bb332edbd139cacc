"""Reads steps' windows as batches, with the host buffer's keys and dtypes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ecore._core.checks import as_float, as_int
from ecore._fields.nesting import map_leaves, paths_in, pruned
from ecore.integrations.torch._device.draws import Priorities
from ecore.integrations.torch._device.faults import Faults
from ecore.integrations.torch._device.rings import TERMINATED, TRUNCATED, Rings
from ecore.replay._config import MAX_CAPACITY, Config
from ecore.replay._layout import _ONE_STEP_KEYS, _STEP_KEYS

Batch = dict[str, Any]

_USUAL_KEYS = (*_STEP_KEYS, "steps", "discount", "weight", "handle")


class Reading(NamedTuple):
    """A call's checked options. `trees` has each wanted key, with the leaves that are wanted."""

    n_step: int
    gamma: float
    trees: dict[str, Any]


class Reader:
    """`trees` gives the column numbers of "obs", "action" and any "extras", nested as they are."""

    def __init__(
        self,
        config: Config,
        trees: dict[str, Any],
        rings: Rings,
        priorities: Priorities | None,
        faults: Faults,
    ) -> None:
        self._config, self._rings, self._priorities, self._faults = (
            config,
            rings,
            priorities,
            faults,
        )
        self._usual = dict.fromkeys(_USUAL_KEYS, 0) | trees | {"next_obs": trees["obs"]}
        self._all = self._usual | dict.fromkeys(
            ("priority", "env_id", "step_rewards", "one_step"), 0
        )
        self._paths = {".".join(map(str, path)): path for path in paths_in(self._all) if path}

    def reading(self, n_step: Any, gamma: Any, fields: Iterable[str] | None) -> Reading:
        trees = self._usual
        if fields is not None:
            names = [fields] if isinstance(fields, str) else list(fields)
            if unknown := [name for name in names if name not in self._paths]:
                raise ValueError(f"fields must be among {list(self._paths)}, got {unknown[0]!r}")
            trees = pruned(self._all, [self._paths[name] for name in names])
        return Reading(
            self._config.n_step if n_step is None else as_int(n_step, "n_step", 1, MAX_CAPACITY),
            self._config.gamma if gamma is None else as_float(gamma, "gamma", 0, 1),
            trees,
        )

    def read(self, envs: Tensor, numbers: Tensor, reading: Reading, known: Batch) -> Batch:
        """The batch of these steps' windows. `known` holds its "handle" and "weight"."""
        rings, (n_step, gamma, trees) = self._rings, reading
        windows = rings.windows(envs, numbers, n_step, gamma)
        terminated = rings.others.read(TERMINATED, windows.last_row)
        if n_step > 1:
            places = torch.arange(len(envs), device=envs.device)
            self._faults.note([("overflow", windows.reward.isinf())], places)

        def gather(columns: Any, rows: Tensor, tree: Any) -> Any:
            return map_leaves(lambda number: columns.read(number, rows), tree)

        def value(key: str, tree: Any) -> Any:
            if key in ("obs", "next_obs"):
                rows = windows.obs_row if key == "obs" else windows.next_obs_row
                return gather(rings.obs, rows, tree)
            if key in ("action", "extras"):
                return gather(rings.others, windows.first_row, tree)
            if key == "truncated":
                return rings.others.read(TRUNCATED, windows.last_row)
            if key == "discount":
                powers = gamma ** torch.arange(n_step + 1, dtype=torch.float64, device=envs.device)
                return powers.float().index_select(0, windows.steps) * ~terminated
            if key == "priority":
                if self._priorities is None:
                    return torch.ones_like(envs, dtype=torch.float64)
                return self._priorities.get(windows.first_row)
            if key == "one_step":
                wanted = {name: self._usual[name] for name in _ONE_STEP_KEYS}
                return self.read(envs, numbers, Reading(1, gamma, wanted), known)
            if key == "steps":
                return windows.steps.int()
            if key == "step_rewards":
                return windows.step_rewards.clone()
            if key == "env_id":
                return envs.int()
            return {"reward": windows.reward, "terminated": terminated, **known}[key]

        return {key: value(key, tree) for key, tree in trees.items()}
