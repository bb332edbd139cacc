"""Replay buffers and episodic memories for reinforcement learning."""

from ecore._persistent import load
from ecore._runtime import get_num_threads, set_num_threads
from ecore._state import CheckpointError
from ecore._version import __version__
from ecore.episodic import RandomProjection

__all__ = [
    "CheckpointError",
    "RandomProjection",
    "__version__",
    "get_num_threads",
    "load",
    "set_num_threads",
]
