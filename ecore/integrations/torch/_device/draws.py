"""Random numbers and priorities that live on the device, and never pass over the whole capacity."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ecore.replay import Prioritized

_FAN_OUT = 16
_LOADED_AT_ONCE = 1 << 16
# The range of priority**alpha in which sums stay finite and no step is lost, as on the host.
_LEAST_MASS, _GREATEST_MASS = 2.0**-1000, 2.0**960


def shifted(bits: Tensor, places: int) -> Tensor:
    """int64 bits, shifted right. torch's own shift would keep the sign."""
    return (bits >> places) & ((1 << (64 - places)) - 1)


def scrambled(numbers: Tensor) -> Tensor:
    """The 64 bits that SplitMix64 gives for each of these int64 counts."""
    bits = numbers * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ shifted(bits, 31)


def random_fractions(counter: Tensor, count: int) -> Tensor:
    """The next float64 numbers in [0, 1) of the stream whose place is `counter`, which moves on.

    A torch.Generator would break a compiled graph, and would draw otherwise on each device.
    """
    bits = scrambled(counter + torch.arange(count, device=counter.device))
    counter.add_(count)
    return shifted(bits, 11).double() * 2.0**-53


class Tree:
    """Levels of float64, from the leaves to the root. A node is recomputed, so sums never drift."""

    def __init__(
        self, size: int, reduce: Callable[..., Tensor], empty: float, device: torch.device
    ) -> None:
        self._reduce = reduce
        lengths = [1]
        while size > 1:
            size = -(-size // _FAN_OUT)
            lengths.insert(-1, size * _FAN_OUT)
        self.levels = [torch.full((n,), empty, dtype=torch.float64, device=device) for n in lengths]

    def root(self) -> Tensor:
        return self.levels[-1][0]

    def set(self, nodes: Tensor, values: Tensor) -> None:
        """A leaf that is named twice must get the same value twice."""
        self.levels[0].index_copy_(0, nodes, values)
        for depth in range(1, len(self.levels)):
            nodes = nodes // _FAN_OUT
            children = self.levels[depth - 1].view(-1, _FAN_OUT).index_select(0, nodes)
            self.levels[depth].index_copy_(0, nodes, self._reduce(children, 1))

    def find(self, sums: Tensor) -> Tensor:
        """The leaves at which the running total passes these sums. No leaf of 0 is ever found."""
        nodes = torch.zeros_like(sums, dtype=torch.int64)
        places = torch.arange(_FAN_OUT, device=sums.device)
        for level in self.levels[-2::-1]:
            children = level.view(-1, _FAN_OUT).index_select(0, nodes)
            before = torch.nn.functional.pad(children[:, :-1].cumsum(1), (1, 0))
            chosen = (((before <= sums[:, None]) & (children > 0)) * places).amax(1)
            sums = sums - before.gather(1, chosen[:, None])[:, 0]
            nodes = nodes * _FAN_OUT + chosen
        return nodes


class Priorities:
    """Each row's p, which is 0 where no step is stored, and always in the spare row `size`."""

    def __init__(self, options: Prioritized, size: int, device: torch.device) -> None:
        self.options, self._spare = options, size
        self._masses = Tree(size + 1, torch.sum, 0, device)
        self._least = Tree(size + 1, torch.amin, torch.inf, device)  # Of the p above 0.
        self._greatest = None
        if options.initial == "max_stored":
            self._greatest = Tree(size + 1, torch.amax, 0, device)
        # It has an axis because torch.compile loses writes to a float64 scalar on the CPU.
        self.max_seen = torch.ones(1, dtype=torch.float64, device=device)

    def tensors(self) -> list[Tensor]:
        trees = filter(None, (self._masses, self._least, self._greatest))
        return [level for tree in trees for level in tree.levels]

    def get(self, rows: Tensor) -> Tensor:
        return self._least.levels[0].index_select(0, rows).nan_to_num(posinf=0)

    def overflow(self, given: Tensor) -> Tensor:
        return self._mass(given + self.options.epsilon) > _GREATEST_MASS

    def replace(self, emptied: Tensor, filled: Tensor, given: Tensor | None) -> None:
        """Takes evicted steps out, and puts new ones in."""
        if given is not None:
            new = given + self.options.epsilon
        elif self._greatest is None:
            new = self.max_seen
        else:
            new = torch.where(self._greatest.root() > 0, self._greatest.root(), 1)
        priorities = torch.cat([new.new_zeros(len(emptied)), new.expand(len(filled))])
        self.set(torch.cat([emptied, filled]), priorities)

    def load(self, priorities: Tensor) -> None:
        every_row = torch.arange(len(priorities), device=priorities.device)
        for rows in torch.split(every_row, _LOADED_AT_ONCE):
            self.set(rows, priorities[rows])

    def set(self, rows: Tensor, priorities: Tensor) -> None:
        """Where a row is named twice, the last wins."""
        if rows.numel() == 0:
            return
        priorities = torch.where(rows == self._spare, 0, priorities)
        self.max_seen.copy_(torch.maximum(self.max_seen, priorities.amax()))
        rows, order = rows.sort(stable=True)
        priorities = priorities[order[torch.searchsorted(rows, rows, right=True) - 1]]
        self._masses.set(rows, torch.where(priorities > 0, self._mass(priorities), 0))
        self._least.set(rows, torch.where(priorities > 0, priorities, torch.inf))
        if self._greatest is not None:
            self._greatest.set(rows, priorities)

    def draw(self, counter: Tensor, count: int) -> Tensor:
        fractions = random_fractions(counter, count)
        if self.options.draw == "stratified":
            # The slices come in random order, so that any part of the batch is unbiased.
            fractions = (random_fractions(counter, count).argsort() + fractions) / count
        return self._masses.find(fractions * self._masses.root())

    def are_all_zero(self) -> Tensor:
        return self._masses.root() == 0

    def weights(self, rows: Tensor, beta: Tensor) -> Tensor:
        masses = self._masses.levels[0].index_select(0, rows)
        over_batch = self.options.normalize == "batch" and rows.numel() > 0
        least = masses.amin() if over_batch else self._mass(self._least.root())
        return (least / masses).clamp(max=1).pow(beta).float()

    def _mass(self, priorities: Tensor) -> Tensor:
        return priorities.pow(self.options.alpha).clamp(min=_LEAST_MASS)
