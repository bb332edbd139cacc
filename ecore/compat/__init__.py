"""Familiar signatures as thin adapters, so that a program runs after changing its import."""

from ecore.compat import knn_cuda_fixmem
from ecore.compat._lru_knn import LRU_KNN
from ecore.compat._qdnd import QDND

__all__ = [
    "LRU_KNN",
    "QDND",
    "knn_cuda_fixmem",
]
