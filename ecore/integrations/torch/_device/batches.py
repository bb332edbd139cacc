"""Reads steps' windows as batches, with the host buffer's keys and dtypes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ecore._core.checks import as_float, as_int
from ecore._fields.nesting import map_leaves, paths_in, pruned
from ecore.integrations.torch._device.draws import Priorities
from ecore.integrations.torch._device.faults import Faults
from ecore.integrations.torch._device.rings import Columns, Rings
from ecore.replay._config import MAX_CAPACITY, Config
from ecore.replay._layout import _ONE_STEP_KEYS, _STEP_KEYS

Batch = dict[str, Any]

_USUAL_KEYS = (*_STEP_KEYS, "steps", "discount", "weight", "handle")
_OPTIONAL_KEYS = ("priority", "env_id", "step_rewards", "one_step")


class Reading(NamedTuple):
    """A call's checked options. `trees` has each wanted key, with the leaves that are wanted."""

    n_step: int
    gamma: float
    trees: dict[str, Any]


class Reader:
    """`trees` gives the columns' names for "obs", "action" and "extras", or else None."""

    def __init__(
        self,
        config: Config,
        trees: dict[str, Any],
        rings: Rings,
        priorities: Priorities | None,
        faults: Faults,
    ) -> None:
        self._config, self._rings = config, rings
        self._priorities, self._faults = priorities, faults
        declared = {key: tree for key, tree in trees.items() if tree is not None}
        self._usual = dict.fromkeys(_USUAL_KEYS, 0) | declared | {"next_obs": trees["obs"]}
        self._all = self._usual | dict.fromkeys(_OPTIONAL_KEYS, 0)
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
        length = min(n_step, rings.share)
        powers = torch.pow(gamma, torch.arange(length + 1, dtype=torch.float64, device=envs.device))
        first = last = rings.row(envs, numbers)
        if length == 1:
            steps, reward = torch.ones_like(numbers), rings.others.read("reward", first)
            rewards = reward[:, None]
        else:
            rewards, steps = rings.windows(envs, numbers, length)
            reward = torch.mv(rewards.double(), powers[:-1]).float()
            last = rings.row(envs, numbers + steps - 1)
            self._faults.note([("overflow", reward.isinf())], len(envs))
        positions = rings.positions.index_select(0, first)
        terminated = rings.others.read("terminated", last)
        one_step = Reading(1, gamma, {key: self._usual[key] for key in _ONE_STEP_KEYS})

        def gather(key: str, columns: Columns, rows: Tensor) -> Any:
            return map_leaves(lambda name: columns.read(name, rows), trees[key])

        makers: dict[str, Callable[[], Any]] = {
            "obs": lambda: gather("obs", rings.obs, rings.obs_row(envs, positions)),
            "next_obs": lambda: gather(
                "next_obs", rings.obs, rings.obs_row(envs, positions + steps)
            ),
            "action": lambda: gather("action", rings.others, first),
            "extras": lambda: gather("extras", rings.others, first),
            "truncated": lambda: rings.others.read("truncated", last),
            "steps": lambda: steps.int(),
            "discount": lambda: powers.float().index_select(0, steps) * ~terminated,
            "priority": lambda: self._priorities_of(first),
            "env_id": lambda: envs.int(),
            "step_rewards": lambda: torch.nn.functional.pad(rewards, (0, n_step - length)),
            "one_step": lambda: self.read(envs, numbers, one_step, known),
        }
        ready = {"reward": reward, "terminated": terminated, **known}
        return {key: ready[key] if key in ready else makers[key]() for key in trees}

    def _priorities_of(self, rows: Tensor) -> Tensor:
        return self._priorities.get(rows) if self._priorities else torch.ones_like(rows).double()
