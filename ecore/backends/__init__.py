"""Nearest-neighbour search as a plug-in: the base class, and the registry of backends."""

# The usual backend is imported now, since a fork could otherwise catch it half imported.
from ecore.backends import _kdtree  # noqa: F401
from ecore.backends._base import BackendUnavailableError, KnnBackend
from ecore.backends._registry import available, create, resolve

__all__ = ["BackendUnavailableError", "KnnBackend", "available", "create", "resolve"]
