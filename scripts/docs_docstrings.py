"""A Griffe extension for the docstrings that exist only at run time.

The reference is read from the sources and stubs, which lack the docstrings of compiled code and of
properties that a function makes. This takes those from the built package.
"""

from __future__ import annotations

import inspect

import griffe


class RuntimeDocstrings(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, loader: griffe.GriffeLoader, **_: object) -> None:
        # Integrations are plain Python, and importing them would load their libraries.
        if obj.docstring or obj.is_module or obj.path.startswith("ecore.integrations"):
            return
        if obj.name.startswith("_") or not (obj.is_function or obj.parent.is_class):
            return
        value = getattr(griffe.dynamic_import(obj.parent.path), obj.name, None)
        if (inspect.isroutine(value) or inspect.isdatadescriptor(value)) and value.__doc__:
            obj.docstring = griffe.Docstring(value.__doc__, parent=obj, parser="google")
