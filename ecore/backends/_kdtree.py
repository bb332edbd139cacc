"""The ``kdtree`` backend: the native index, and the default on a CPU."""

from __future__ import annotations

from ecore._core.checks import as_float
from ecore._core.options import fixed_options
from ecore.backends import _key_store
from ecore.backends._base import KnnBackend


@fixed_options()
class KdTreeBackend(KnnBackend):
    """A KD-tree over short codes, updated in place by every write.

    Args:
        capacity: The number of slots.
        dim: The keys' width.
        recall: The least mean share of the true k nearest that searches find, from 0.9 to 1. At 1
            they are exact. Below it, the index holds that share by answering a few queries exactly.
    """

    name = "kdtree"
    api_version = 1

    def __init__(self, capacity: int, dim: int, *, recall: float = 1.0) -> None:
        super().__init__(capacity, dim)
        self.min_recall = as_float(recall, "recall", 0.9, 1)
        self.exact = self.min_recall == 1
        self._tree = _key_store.KdTree(self._keys, self.min_recall)
