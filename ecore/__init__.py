"""Replay buffers and episodic memories for reinforcement learning."""

from ecore import backends, compat
from ecore._core.runtime import get_num_threads, set_num_threads
from ecore._fields import Ragged, Text
from ecore._persistent import load
from ecore._persistent.state import CheckpointError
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
from ecore.replay import (
    Demonstrations,
    EpisodePrioritized,
    Field,
    Frames,
    Hindsight,
    InsertLimit,
    KnnIndex,
    LinearSchedule,
    Prioritized,
    PrioritizedEviction,
    ReplayBuffer,
    TrajectoryEnergy,
    Uniform,
    WholeEpisodes,
)

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "CountBasedMemory",
    "Demonstrations",
    "DifferentiableDictionary",
    "EpisodePrioritized",
    "EpisodicMemory",
    "EpisodicNovelty",
    "Field",
    "Frames",
    "GraphMemory",
    "Hindsight",
    "InsertLimit",
    "KnnIndex",
    "LinearSchedule",
    "MaxSegmentTree",
    "MinSegmentTree",
    "Prioritized",
    "PrioritizedEviction",
    "Ragged",
    "RandomProjection",
    "ReplayBuffer",
    "SumSegmentTree",
    "Text",
    "TrajectoryEnergy",
    "Uniform",
    "WholeEpisodes",
    "__version__",
    "backends",
    "compat",
    "get_num_threads",
    "load",
    "set_num_threads",
]
