"""ecore's memories in torch programs."""

from ecore.integrations.torch._dictionary import DictionaryModule

__all__ = ["DictionaryModule"]
