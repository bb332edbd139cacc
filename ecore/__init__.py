"""Replay buffers and episodic memories for reinforcement learning."""

from ecore import backends
from ecore._persistent import load
from ecore._runtime import get_num_threads, set_num_threads
from ecore._state import CheckpointError
from ecore._trees import MaxSegmentTree, MinSegmentTree, SumSegmentTree
from ecore._version import __version__
from ecore.backends import BackendUnavailableError
from ecore.episodic import (
    CountBasedMemory,
    DifferentiableDictionary,
    EpisodicMemory,
    EpisodicNovelty,
    GraphMemory,
    RandomProjection,
)

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "CountBasedMemory",
    "DifferentiableDictionary",
    "EpisodicMemory",
    "EpisodicNovelty",
    "GraphMemory",
    "MaxSegmentTree",
    "MinSegmentTree",
    "RandomProjection",
    "SumSegmentTree",
    "__version__",
    "backends",
    "get_num_threads",
    "load",
    "set_num_threads",
]
