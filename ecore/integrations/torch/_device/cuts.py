"""Notices environments that take turns in one stream, as _native/replay/cut_memory.hpp does.

A cut alone may be a reset that nobody announced. But a row that is cut off from the last one, and
starts where an earlier cut left off, goes on with another environment's episode. That does not hold
for an observation that has opened an episode before, as a maze's first cell has.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ecore.integrations.torch._device.draws import scrambled, shifted
from ecore.integrations.torch._device.inputs import Leaf
from ecore.integrations.torch._device.rings import bits_of

_CELLS = 2048


class CutMemory:
    """Two tables of hashes, each with a spare cell. A newer hash replaces an older one."""

    def __init__(self, num_envs: int, obs: list[Leaf], device: torch.device) -> None:
        sizes = [math.prod(leaf.shape) for leaf in obs]
        self._factors = torch.split(
            scrambled(1 + torch.arange(sum(sizes), device=device)) | 1, sizes
        )
        self._cuts = torch.zeros(_CELLS + 1, dtype=torch.int64, device=device)
        self._starts = torch.zeros_like(self._cuts)
        self._last_hash = torch.zeros(num_envs + 1, dtype=torch.int64, device=device)

    def clear(self) -> None:
        for table in (self._cuts, self._starts, self._last_hash):
            table.zero_()

    def resumed(
        self, envs: Tensor, obs: list[Tensor], next_obs: list[Tensor], cut: Tensor, starts: Tensor
    ) -> Tensor:
        """Remembers the rows that are `cut`, or start anew. Returns those that resume a cut."""
        start, last = self._hash(envs, obs), self._last_hash[envs] + envs
        is_known = self._starts[start % _CELLS] == start
        resumed = cut & (self._cuts[(start + envs) % _CELLS] == start + envs) & ~is_known
        self._cuts.index_copy_(0, torch.where(cut, last % _CELLS, _CELLS), last)
        self._starts.index_copy_(0, torch.where(starts & ~resumed, start % _CELLS, _CELLS), start)
        self._last_hash.index_copy_(0, envs, self._hash(envs, next_obs))
        return resumed

    def _hash(self, envs: Tensor, leaves: list[Tensor]) -> Tensor:
        total = torch.ones_like(envs)
        for leaf, factors in zip(leaves, self._factors, strict=True):
            bits = bits_of(leaf).reshape(len(envs), len(factors))
            if bits.dtype == torch.int64:  # A product would lose most of the high bits.
                bits = bits ^ shifted(bits, 32)
            total = total + (bits * factors).sum(1)
        return scrambled(total)
