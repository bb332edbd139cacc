"""Random numbers and priorities that live on the device, and never pass over the whole capacity."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ecore.replay import Prioritized

_FAN_OUT_BITS, _FAN_OUT, _WIDEST_TOP = 4, 16, 512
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
    """Levels of float64, from the leaves up. A node is recomputed, so sums never drift.

    Each level costs several operations, so the tree stops at one that is cheap to read whole.
    """

    def __init__(
        self, size: int, reduce: Callable[..., Tensor], empty: float, device: torch.device
    ) -> None:
        self._reduce, lengths = reduce, [size]
        while lengths[-1] > _WIDEST_TOP:
            parents = -(-lengths.pop() // _FAN_OUT)
            lengths += [parents * _FAN_OUT, parents]
        self.levels = [torch.full((n,), empty, dtype=torch.float64, device=device) for n in lengths]

    def root(self) -> Tensor:
        return self._reduce(self.levels[-1], 0)

    def set(self, nodes: Tensor, values: Tensor) -> None:
        """A leaf that is named twice must get the same value twice."""
        self.levels[0].index_copy_(0, nodes, values)
        for depth in range(1, len(self.levels)):
            children, nodes = self.levels[depth - 1].view(-1, _FAN_OUT), nodes >> _FAN_OUT_BITS
            if nodes.numel() >= len(children):  # Recomputing the whole level is then less work.
                self.levels[depth][: len(children)] = self._reduce(children, 1)
            else:
                totals = self._reduce(children.index_select(0, nodes), 1)
                self.levels[depth].index_copy_(0, nodes, totals)

    def find(self, fractions: Tensor) -> Tensor:
        """The leaves at these fractions, in (0, 1], of the total. No leaf of 0 is ever found."""
        # A GPU adds in another order, so its running total may fall, or rise at a node of 0.
        top = self.levels[-1]
        ends = (top.cumsum(0) * (top > 0)).cummax(0).values
        sums = fractions * ends[-1]
        nodes = torch.searchsorted(ends, sums)
        sums = (sums - (ends - top).index_select(0, nodes)).clamp(min=0)[:, None]
        places = torch.arange(_FAN_OUT, dtype=torch.uint8, device=sums.device)
        for level in self.levels[-2::-1]:
            children = level.view(-1, _FAN_OUT).index_select(0, nodes)
            before = children.cumsum(1).sub_(children)
            chosen = (((before <= sums) & children.bool()) * places).amax(1).long()
            sums = sums - before.gather(1, chosen[:, None])
            nodes = chosen.add(nodes, alpha=_FAN_OUT)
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
        """Takes evicted steps out, and puts new ones in. Only the spare row may come twice."""
        if given is not None:
            new = given + self.options.epsilon
        elif self._greatest is None:
            new = self.max_seen
        else:
            new = torch.where((greatest := self._greatest.root()) > 0, greatest, 1)
        new = self._seen(filled, new)
        self.set(torch.cat([emptied, filled]), torch.cat([new.new_zeros(len(emptied)), new]))

    def update(self, rows: Tensor, given: Tensor) -> None:
        """Where a row is named twice, the last wins."""
        priorities = self._seen(rows, given + self.options.epsilon)
        rows, order = rows.sort(stable=True)
        is_last = rows != torch.cat([rows, rows.new_full((1,), -1)])[1:]
        self.set(torch.where(is_last, rows, self._spare), priorities[order] * is_last)

    def _seen(self, rows: Tensor, priorities: Tensor) -> Tensor:
        """The priorities, with 0 for the spare row. It raises `max_seen` to the greatest."""
        priorities = torch.where(rows == self._spare, 0, priorities)
        self.max_seen.copy_(torch.cat([self.max_seen, priorities]).amax(0, keepdim=True))
        return priorities

    def set(self, rows: Tensor, priorities: Tensor) -> None:
        is_zero = priorities == 0
        self._masses.set(rows, self._mass(priorities).masked_fill(is_zero, 0))
        self._least.set(rows, priorities.masked_fill(is_zero, torch.inf))
        if self._greatest is not None:
            self._greatest.set(rows, priorities)

    def draw(self, counter: Tensor, count: int) -> Tensor:
        fractions = 1 - random_fractions(counter, count)
        if self.options.draw == "stratified":
            # The slices come in random order, so that any part of the batch is unbiased.
            fractions = (random_fractions(counter, count).argsort() + fractions) / count
        return self._masses.find(fractions)

    def are_all_zero(self) -> Tensor:
        return self._masses.root() == 0

    def weights(self, rows: Tensor, beta: Tensor | float) -> Tensor:
        masses = self._masses.levels[0].index_select(0, rows)
        over_batch = self.options.normalize == "batch" and rows.numel() > 0
        least = masses.amin() if over_batch else self._mass(self._least.root())
        return (least / masses).clamp(max=1).pow(beta).float()

    def _mass(self, priorities: Tensor) -> Tensor:
        return priorities.pow(self.options.alpha).clamp(min=_LEAST_MASS)
