"""Minari's datasets into replay buffers, and back."""

from ecore.integrations.minari._reading import from_minari
from ecore.integrations.minari._writing import to_minari

__all__ = ["from_minari", "to_minari"]
