"""One replay buffer, and the policies that compose on it."""

from ecore._fields import Field, Frames
from ecore.replay._buffer import ReplayBuffer
from ecore.replay._energy import TrajectoryEnergy
from ecore.replay._policies import (
    Demonstrations,
    EpisodePrioritized,
    Hindsight,
    InsertLimit,
    KnnIndex,
    LinearSchedule,
    Prioritized,
    PrioritizedEviction,
    Uniform,
    WholeEpisodes,
)

__all__ = [
    "Demonstrations",
    "EpisodePrioritized",
    "Field",
    "Frames",
    "Hindsight",
    "InsertLimit",
    "KnnIndex",
    "LinearSchedule",
    "Prioritized",
    "PrioritizedEviction",
    "ReplayBuffer",
    "TrajectoryEnergy",
    "Uniform",
    "WholeEpisodes",
]
