"""Which rows are real steps, and which go on with an episode: the host buffer's rules, as masks.

autoreset.hpp and step_checks.hpp, in _native/replay, state the rules. Where the host would refuse a
call, the row at fault is left out here, and its fault is noted.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ecore.integrations.torch._device.cuts import CutMemory
from ecore.integrations.torch._device.faults import Faults
from ecore.integrations.torch._device.inputs import Declared, Inputs, Leaf, any_in_row
from ecore.integrations.torch._device.rings import Columns, bits_of
from ecore.replay._config import Config

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")

# An environment's last row was one that no longer matters, a stored step in mid-episode, such a
# step that was left out, or an episode's end that a reset row may follow.
_IDLE, _OPEN, _LEFT_OUT, _ENDED = range(4)


class Streams:
    """Each environment's last row, whether it was stored or not."""

    def __init__(
        self, config: Config, obs: list[Leaf], faults: Faults, device: torch.device
    ) -> None:
        self._faults = faults
        self._whole_shape = () if config.num_envs is None else (config.num_envs,)
        self._autoreset, count = config.autoreset, config.num_envs or 1
        self._last_obs = Columns(obs, count, device)
        self._last_row = torch.zeros(count + 1, dtype=torch.uint8, device=device)
        self._cut_memory = CutMemory(count, obs, device) if config.n_step > 1 else None
        #: The steps in mid-episode that followed the one before, less those that did not.
        self.joins_less_cuts = torch.zeros((), dtype=torch.int64, device=device)

    def arrays(self) -> dict[str, Tensor]:
        cuts = {} if self._cut_memory is None else self._cut_memory.arrays()
        return self._last_obs.named("last_") | {"last_row": self._last_row} | cuts

    def admit(
        self,
        inputs: Inputs,
        envs: Tensor,
        obs: list[Tensor],
        next_obs: list[Tensor],
        reward: Tensor,
        *,
        ends: Tensor,
        may_reset_next: Tensor,
        shown: list[Tensor],
        reused: list[tuple[bool, bool]],
    ) -> tuple[Tensor, Tensor]:
        """Notes a call's rows and faults. Returns the rows to store, and those that follow a step.

        `next_obs` holds the true successors, and `shown` the call's own. `may_reset_next` marks the
        rows after which a reset may take a row of its own. `reused` is AliasWatch's answer.
        """
        differs = self._last_obs.differ(envs, obs)
        is_new = functools.reduce(torch.logical_or, differs) if differs else torch.zeros_like(ends)
        last_row, repeats = self._last_row.index_select(0, envs), ~is_new
        was_stored = last_row == _OPEN
        is_open = was_stored | (last_row == _LEFT_OUT)
        is_cut, follows = is_open & is_new, was_stored & repeats
        found = []
        for leaf, (was_obs, is_next_obs) in enumerate(reused):
            if was_obs:  # The loop may copy next_obs for the call, and go on from the original.
                is_copy = (bits_of(obs[leaf]) == bits_of(shown[leaf])).all()
                found.append(("reused obs", is_open & differs[leaf] & is_copy))
            elif is_next_obs and inputs.shape == self._whole_shape:
                # The loop copies each observation but reset()'s.
                found.append(("reused obs", (last_row != _IDLE) & differs[leaf]))

        only_resets = torch.zeros_like(ends)
        if self._autoreset == "next_step" or (self._autoreset is None and inputs.shape):
            may_reset = (last_row == _ENDED) & ~ends
            is_unclear = may_reset & (reward == 0)
            if self._autoreset is None:
                found.append(("undeclared reset", is_unclear & repeats))
            else:
                only_resets = may_reset & repeats
                all_were_reset = is_cut.any() & (self.joins_less_cuts >= 0)
                found.append(("unclear reset", is_unclear & is_new & ~all_were_reset))
        if self._cut_memory is not None:
            masks = {"is_step": ~only_resets, "is_cut": is_cut, "follows": follows}
            turns = self._cut_memory.shows_turns(envs, obs, next_obs, **masks)
            found.append(("mixed stream", turns))
        stored = self._faults.note(inputs.found + found, inputs.count) & ~only_resets

        self.joins_less_cuts.add_(follows.sum() - is_cut.sum())
        last_row = torch.full_like(last_row, _LEFT_OUT).masked_fill_(stored, _OPEN)
        last_row.masked_fill_(ends | only_resets, _IDLE).masked_fill_(may_reset_next, _ENDED)
        self._last_row.index_copy_(0, envs, last_row)
        self._last_obs.write(envs, next_obs)
        return stored, follows

    def end_episodes(self, envs: Tensor) -> None:
        self._last_row.index_fill_(0, envs, _IDLE)


def with_final_obs(
    inputs: Inputs, declared: Declared, next_obs: list[Tensor], resets: Tensor, info: Any
) -> tuple[list[Tensor], Tensor, Tensor]:
    """`next_obs`, with the final observations that `info` has for the rows that reset.

    Also returns the rows that had one, and those that it changed.
    """
    changed = torch.zeros_like(resets)
    if isinstance(info, list | tuple):  # A dict for each environment.
        info = {"final_obs": [one.get(_final_key(one)) for one in info]}
    if info is None or (key := _final_key(info)) is None:
        return next_obs, changed, changed
    entries, used = info[key], resets
    if info.get(f"_{key}") is not None:
        used = used & inputs.take(Leaf(f"info['_{key}']", torch.bool), info[f"_{key}"])
    if inputs.shape and _has_one_for_each_row(entries):
        given = [entry is not None for entry in entries]
        used = used & inputs.take(Leaf(f"info[{key!r}]", torch.bool), given)
        finals = _stacked(inputs, declared, entries)
    else:
        finals = inputs.take_all(declared, entries, used)

    successors = []
    for final, shown in zip(map(bits_of, finals), map(bits_of, next_obs), strict=True):
        successors.append(torch.where(used.view(-1, *[1] * (final.ndim - 1)), final, shown))
        changed = changed | any_in_row(final != shown)
    return successors, used, changed & used


def _final_key(info: Any) -> str | None:
    if not isinstance(info, Mapping):
        raise TypeError(f"info must be a dict or a list of dicts, got {type(info).__name__}")
    keys = [key for key in FINAL_KEYS if info.get(key) is not None]
    return keys[0] if keys else None


def _has_one_for_each_row(entries: Any) -> bool:
    """Gymnasium's own environments give an object for each row that ended, and None for others."""
    return isinstance(entries, list) or (
        isinstance(entries, np.ndarray) and entries.dtype == object
    )


def _stacked(inputs: Inputs, declared: Declared, entries: Any) -> list[Tensor]:
    finals = [
        torch.zeros(inputs.count, *leaf.shape, dtype=leaf.dtype, device=inputs.device)
        for leaf in declared.leaves
    ]
    rows = torch.arange(inputs.count, device=inputs.device)
    for row, entry in enumerate(entries):
        if entry is not None:
            one = Inputs((), inputs.device)
            for final, value in zip(finals, one.take_all(declared, entry), strict=True):
                final[row : row + 1] = value
            inputs.found += [(name, changed & (rows == row)) for name, changed in one.found]
    return finals
