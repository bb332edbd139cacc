"""Familiar signatures as thin adapters, so that a program runs after changing its import."""

from ecore._trees import MinSegmentTree, SumSegmentTree
from ecore.compat import knn_cuda_fixmem
from ecore.compat._baselines import PrioritizedReplayBuffer, ReplayBuffer
from ecore.compat._fast_replay import FastReplayBuffer, FiGARReplayBuffer
from ecore.compat._frame_history import FrameHistoryBuffer
from ecore.compat._lru_knn import LRU_KNN
from ecore.compat._qdnd import QDND, load_dnd

__all__ = [
    "LRU_KNN",
    "QDND",
    "FastReplayBuffer",
    "FiGARReplayBuffer",
    "FrameHistoryBuffer",
    "MinSegmentTree",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "SumSegmentTree",
    "knn_cuda_fixmem",
    "load_dnd",
]
