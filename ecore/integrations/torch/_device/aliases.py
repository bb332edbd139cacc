"""Notices an obs whose memory the environment writes over, as replay/_bindings/aliases.pyx does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ecore.integrations.torch._device.inputs import Declared


class AliasWatch:
    """Keeps the last call's observations alive, so that no other array gets their addresses."""

    def __init__(self, declared: Declared) -> None:
        self._declared = declared
        self._last: list[tuple[Any, Any]] = [(None, None)] * (1 + len(declared.leaves))

    def look_at(self, obs: Any, next_obs: Any) -> list[tuple[bool, bool]]:
        """For each leaf of obs: whether it was the last obs, and whether it is both next_obs."""
        split = self._declared.split
        pairs = [(obs, next_obs), *zip(split(obs), split(next_obs), strict=True)]
        whole, *leaves = [
            (_shares(one, last), _shares(one, after) and _shares(one, last_after))
            for (one, after), (last, last_after) in zip(pairs, self._last, strict=True)
        ]
        if torch.compiler.is_compiling():  # Each tensor that is kept would be a graph's input.
            self._last = [pair if _shares(*pair) else (None, None) for pair in pairs]
        else:
            self._last = [(_detached(one), _detached(after)) for one, after in pairs]
        return [(whole[0] or was_obs, whole[1] or is_next) for was_obs, is_next in leaves]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _shares(one: Any, other: Any) -> bool:
    """Whether two arguments are one array or dict. Compiled code sees only identities."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and not torch.compiler.is_compiling():
        return one.data_ptr() == other.data_ptr() and not one.is_meta
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.ctypes.data == other.ctypes.data
    return isinstance(one, Tensor | Mapping | list) and one is other
