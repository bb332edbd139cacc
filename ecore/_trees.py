"""The sum, min and max segment trees."""

from __future__ import annotations

from typing import Any

import numpy as np

from ecore._core.options import fixed_options
from ecore._persistent import Persistent
from ecore._persistent.state import Source, State
from ecore._segtree import SearchableTree, Tree

_LEAVES_PER_LOAD = 8192  # Longer arrays of indices would each take fresh pages from the system.


@fixed_options()
class _SegmentTree(Tree, Persistent):
    def __init__(self, capacity: int) -> None:  # A compiled constructor shows help() no signature.
        super().__init__(capacity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)})"

    def _state(self) -> State:
        return State({"capacity": len(self)}, {"leaves": self._leaves})

    @classmethod
    def _restore(cls, source: Source) -> Any:
        tree = cls(source.config["capacity"])
        for start, values in source.chunks("leaves", np.float64, (None,), rows=_LEAVES_PER_LOAD):
            tree[np.arange(start, start + len(values))] = values
        return tree


class SumSegmentTree(_SegmentTree, SearchableTree, kind="SumSegmentTree"):
    """`capacity` float64 leaves, 0 at first, with O(log n) updates, range sums and weighted draws.

    `tree[i] = v` and `tree[i]` take one index in [0, capacity) or an array of them, where the
    last duplicate wins. Sums are recomputed from the leaves, so rounding never accumulates. Setting
    m consecutive leaves takes O(m + log n). `find_prefixsum_idx` treats a mass that rounding has
    put up to a millionth above the total as the total. Raises ValueError for a negative or
    non-finite value, or one that would overflow the total.

    Args:
        capacity: The number of leaves.
    """

    _operation = b"sum"

    def sum(self, start: int = 0, end: int | None = None) -> float:
        """The sum of the leaves in [start, end), as `reduce` gives it."""
        return self.reduce(start, end)


class MinSegmentTree(_SegmentTree, kind="MinSegmentTree"):
    """`capacity` float64 leaves, +inf at first, with O(log n) updates and range minima.

    It is indexed as `SumSegmentTree` is, and takes any value but NaN.

    Args:
        capacity: The number of leaves.
    """

    _operation = b"min"

    def min(self, start: int = 0, end: int | None = None) -> float:
        """The least leaf in [start, end), as `reduce` gives it."""
        return self.reduce(start, end)


class MaxSegmentTree(_SegmentTree, kind="MaxSegmentTree"):
    """`capacity` float64 leaves, -inf at first, with O(log n) updates and range maxima.

    It is indexed as `SumSegmentTree` is, and takes any value but NaN.

    Args:
        capacity: The number of leaves.
    """

    _operation = b"max"

    def max(self, start: int = 0, end: int | None = None) -> float:
        """The greatest leaf in [start, end), as `reduce` gives it."""
        return self.reduce(start, end)
