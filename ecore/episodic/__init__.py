"""Episodic memories: LRU tables that are searched by k nearest neighbours."""

from ecore.episodic._random_projection import RandomProjection

__all__ = [
    "RandomProjection",
]
