"""Memories that outgrow one machine, on Ray's actors. Ray is imported at first use."""

from ecore.integrations.ray._backend import RayBackend
from ecore.integrations.ray._buffer import ShardedReplayBuffer
from ecore.integrations.ray._shards import ShardError
from ecore.integrations.ray._writing import ShardWriter

__all__ = ["RayBackend", "ShardError", "ShardWriter", "ShardedReplayBuffer"]
