"""A Griffe extension that completes the reference's docstrings.

The reference is read from the sources and stubs, which lack the docstrings of compiled code and of
properties that a function makes. This takes those from the built package.
"""

from __future__ import annotations

import inspect

import griffe

# These are plain Python, and importing them would load their libraries.
NOT_IMPORTED = tuple(f"ecore.integrations.{name}" for name in ("sb3", "torch", "torchrl", "minari"))


class CompleteDocstrings(griffe.Extension):
    def on_module(self, *, mod: griffe.Module, **_: object) -> None:
        """A package's page has an introduction of its own."""
        if mod.is_init_module:
            mod.docstring = None

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Members are listed by name, which would hide a named tuple's order."""
        if cls.docstring and "NamedTuple" in map(str, cls.bases):
            fields = [
                name for name, field in cls.attributes.items() if "property" not in field.labels
            ]
            cls.docstring.value += f"\n\nIt is the named tuple `({', '.join(fields)})`."

    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring or obj.is_module or obj.path.startswith(NOT_IMPORTED):
            return
        if obj.name.startswith("_") or not (obj.is_function or obj.parent.is_class):
            return
        value = getattr(griffe.dynamic_import(obj.parent.path), obj.name, None)
        if (inspect.isroutine(value) or inspect.isdatadescriptor(value)) and value.__doc__:
            obj.docstring = griffe.Docstring(value.__doc__, parent=obj, parser="google")
