"""The ``kdtree`` backend: the native exact index, and the default on a CPU."""

from __future__ import annotations

from ecore.backends import _key_store
from ecore.backends._base import KnnBackend


class KdTreeBackend(KnnBackend):
    """A KD-tree over 8-bit codes, updated in place by every write. It has no options."""

    name = "kdtree"
    api_version = 1

    def __init__(self, capacity: int, dim: int) -> None:
        super().__init__(capacity, dim)
        self._tree = _key_store.KdTree(self._keys)
