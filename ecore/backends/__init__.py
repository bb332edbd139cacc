"""Nearest-neighbour search as a plug-in: the base class, and the registry of backends."""

from ecore.backends._base import BackendUnavailableError, KnnBackend
from ecore.backends._registry import available, create, resolve

__all__ = ["BackendUnavailableError", "KnnBackend", "available", "create", "resolve"]
