"""Notices environments that take turns in one stream, as _native/replay/cut_memory.hpp does.

A cut alone may be a reset that nobody announced. But a row that is cut off from the last one, and
starts where an earlier cut left off, resumes another environment's episode. Where there are few
states, a reset may land there by chance. So an observation that has opened an episode before proves
nothing, and if whole stretches of steps lie between the cuts, most cuts must resume.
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

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        self._starts, self._last_hash = zeros(_CELLS + 1), zeros(num_envs + 1)
        #: Where each cut left off, and how many uncut steps had come by then.
        self._ends = zeros(_CELLS + 1, 2)
        #: How many steps were uncut, were cut, and resumed a cut. All arrays end in a spare row.
        self._counts = zeros(3 + 1)

    def arrays(self) -> dict[str, Tensor]:
        return {
            "cut_memory.starts": self._starts,
            "cut_memory.last_hash": self._last_hash,
            "cut_memory.ends": self._ends,
            "cut_memory.counts": self._counts,
        }

    def shows_turns(
        self,
        envs: Tensor,
        obs: list[Tensor],
        next_obs: list[Tensor],
        *,
        is_step: Tensor,
        is_cut: Tensor,
        follows: Tensor,
    ) -> Tensor:
        """Remembers these rows, and returns those that show that environments take turns."""
        start, left_at = self._hash(envs, obs), self._last_hash[envs] + envs
        uncut_steps, cuts, resumes = self._counts[:-1].clone().unbind()
        end, uncut_then = self._ends[(start + envs) % _CELLS].unbind(1)
        resumed = is_cut & (end == start + envs) & (self._starts[start % _CELLS] != start)
        most_resume = (resumes >= 2) & (2 * resumes + 1 >= cuts)
        turns = resumed & ((uncut_then == uncut_steps) | most_resume)

        is_uncut, is_start = is_step & ~is_cut, is_step & ~follows & ~turns
        ends = torch.stack([left_at, uncut_steps + is_uncut.cumsum(0)], dim=1)
        self._ends.index_copy_(0, torch.where(is_cut, left_at % _CELLS, _CELLS), ends)
        self._starts.index_copy_(0, torch.where(is_start, start % _CELLS, _CELLS), start)
        self._last_hash.index_copy_(0, envs, self._hash(envs, next_obs))
        self._counts[:-1].add_(torch.stack([is_uncut, is_cut, resumed]).sum(1))
        return turns

    def _hash(self, envs: Tensor, leaves: list[Tensor]) -> Tensor:
        total = torch.ones_like(envs)
        for leaf, factors in zip(leaves, self._factors, strict=True):
            bits = bits_of(leaf).reshape(len(envs), len(factors))
            if bits.dtype == torch.int64:  # A product would lose most of the high bits.
                bits = bits ^ shifted(bits, 32)
            total = total + (bits * factors).sum(1)
        return scrambled(total)
