"""Each environment's steps, in a ring of its own, with each observation stored once.

An environment numbers its steps, and apart from them its observations. It holds the steps from
`first` up to `end`, step k in place k % share, and the newest share + 1 observations. A step's
`position` is the number of its obs, and its next_obs is the observation after that one.

So step k + j continues the episode of step k exactly when its position is j further on. An
episode's final observation leaves a gap in the positions, and windows stop there.

Every array ends with a spare row. Rows that must not be stored are written there, which keeps all
shapes static. Complexity: O(row bytes) to add a step, and O(row bytes + n) to read a window.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ecore.integrations.torch._device.inputs import Leaf, any_in_row

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGES_FROM = 4 << 20


def bits_of(tensor: Tensor) -> Tensor:
    """The same bytes as integers, which compare exactly, and which every torch operation takes."""
    return tensor if tensor.dtype == torch.bool else tensor.view(_INTEGERS[tensor.dtype.itemsize])


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks Linux for huge pages, which torch does not. They are far faster to fill."""
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type == "cpu" and nbytes >= _HUGE_PAGES_FROM:
        return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)


class Columns:
    """One array of bits for each leaf, of `size` rows and the spare one."""

    def __init__(self, leaves: list[Leaf], size: int, device: torch.device) -> None:
        self._dtypes = {leaf.name: leaf.dtype for leaf in leaves}
        self._arrays = {
            leaf.name: bits_of(_empty((size + 1, *leaf.shape), leaf.dtype, device)).zero_()
            for leaf in leaves
        }

    def named(self, prefix: str = "") -> dict[str, Tensor]:
        return {prefix + name: self._arrays[name].view(one) for name, one in self._dtypes.items()}

    def read(self, name: str, rows: Tensor) -> Tensor:
        array, dtype = self._arrays[name], self._dtypes[name]
        if torch.compiler.is_compiling():
            bits = array.index_select(0, rows)
        else:
            bits = _empty((len(rows), *array.shape[1:]), array.dtype, array.device)
            torch.index_select(array, 0, rows, out=bits)
        return bits if bits.dtype == dtype else bits.view(dtype)

    def write(self, rows: Tensor, values: list[Tensor]) -> None:
        for array, value in zip(self._arrays.values(), values, strict=True):
            array.index_copy_(0, rows, bits_of(value))

    def differ(self, rows: Tensor, values: list[Tensor]) -> list[Tensor]:
        """For each leaf, the rows whose stored bytes are not those of `values`."""
        pairs = zip(self._arrays.values(), values, strict=True)
        return [any_in_row(array.index_select(0, rows) != bits_of(one)) for array, one in pairs]


class Rings:
    """Steps are named by (environment, number). The spare environment `num_envs` stores none."""

    def __init__(
        self, num_envs: int, share: int, obs: list[Leaf], others: list[Leaf], device: torch.device
    ) -> None:
        self.num_envs, self.share, self.size = num_envs, share, num_envs * share
        self.obs = Columns(obs, num_envs * (share + 1), device)
        self.others = Columns(others, self.size, device)
        self.positions = torch.full((self.size + 1,), -1, dtype=torch.int64, device=device)
        self.first = torch.zeros(num_envs + 1, dtype=torch.int64, device=device)
        self.end = torch.zeros_like(self.first)
        #: The number of each environment's newest observation.
        self.newest = torch.full_like(self.first, -1)

    def row(self, envs: Tensor, numbers: Tensor) -> Tensor:
        return (numbers % self.share).add(envs, alpha=self.share)

    def obs_row(self, envs: Tensor, positions: Tensor) -> Tensor:
        return (positions % (self.share + 1)).add(envs, alpha=self.share + 1)

    def arrays(self) -> dict[str, Tensor]:
        counts = {name: getattr(self, name) for name in ("positions", "first", "end", "newest")}
        return self.obs.named() | self.others.named() | counts

    def sizes(self) -> Tensor:
        return (self.end - self.first)[:-1]

    def append(
        self,
        envs: Tensor,
        stored: Tensor,
        follows: Tensor,
        obs: list[Tensor],
        next_obs: list[Tensor],
        others: list[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Adds the rows that are `stored`. Returns their numbers, their rows, and the emptied rows.

        A row that is not stored, or not emptied, is given as the spare one.
        """
        first, numbers = self.first.index_select(0, envs), self.end.index_select(0, envs)
        positions = self.newest.index_select(0, envs) + ~follows
        filled, after = torch.where(stored, self.row(envs, numbers), self.size), positions + 1

        # One or two observations are overwritten, and so at most the two oldest steps go.
        oldest = torch.stack([first, first + 1])
        rows = self.row(envs, oldest).clamp(max=self.size)
        evicted = (self.positions[rows] <= positions - self.share) & (oldest < numbers) & stored

        spare = self.size + self.num_envs
        self.obs.write(torch.where(stored & ~follows, self.obs_row(envs, positions), spare), obs)
        self.obs.write(torch.where(stored, self.obs_row(envs, after), spare), next_obs)
        self.others.write(filled, others)
        changed = torch.where(stored, envs, self.num_envs)
        self.first.index_copy_(0, changed, first + evicted.sum(0))
        self.end.index_copy_(0, changed, numbers + 1)
        self.newest.index_copy_(0, changed, after)
        # This comes after a use of `evicted`, or torch.compile would copy the old positions for it.
        self.positions.index_copy_(0, filled, positions)
        return numbers, filled, torch.where(evicted & (rows != filled), rows, self.size).flatten()

    def pick(self, fractions: Tensor) -> tuple[Tensor, Tensor]:
        """The steps that lie at these fractions of all stored steps, in O(num_envs) besides."""
        # Most steps lie in the even layer that every environment fills, where a division finds
        # them. Only those above it need a real search, whose branches a CPU cannot predict.
        sizes = self.sizes()
        depth = sizes.amin()
        totals_above = (sizes - depth).cumsum(0)
        ranks = (fractions * sizes.sum()).long()
        ranks_above = ranks - depth * self.num_envs
        found = torch.searchsorted(totals_above[:-1], ranks_above, right=True)
        is_above, levels = ranks_above >= 0, ranks // self.num_envs
        envs = torch.where(is_above, found, ranks - levels * self.num_envs)
        above = ranks_above + (self.end[:-1] - totals_above).index_select(0, envs)
        return envs, torch.where(is_above, above, levels + self.first.index_select(0, envs))

    def step_in(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        envs = rows // self.share
        first = self.first.index_select(0, envs)
        return envs, first + (rows - first) % self.share

    def is_stored(self, envs: Tensor, numbers: Tensor) -> Tensor:
        first, end = self.first.index_select(0, envs), self.end.index_select(0, envs)
        return (first <= numbers) & (numbers < end)

    def windows(self, envs: Tensor, numbers: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The rewards of the steps from each of these on, with 0 past its window, and how many."""
        ahead = torch.arange(length, device=envs.device)
        rows = (numbers[:, None] + ahead).remainder_(self.share).add_(envs[:, None] * self.share)
        # Past the newest step, the ring's positions are too low, so the window ends there.
        starts = self.positions.index_select(0, rows.flatten()).view(-1, length).sub_(ahead)
        outside = starts != starts[:, :1]
        rewards = self.others.read("reward", rows.flatten()).view(-1, length)
        return rewards.masked_fill(outside, 0), length - outside.sum(1)
