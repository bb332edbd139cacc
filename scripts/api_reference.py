"""Prints docs/api.md from the public names' signatures and docstrings. `make docs` runs it."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

MODULES = [
    "ecore",
    "ecore.backends",
    "ecore.testing",
    "ecore.integrations.sb3",
    "ecore.integrations.torch",
    "ecore.integrations.ray",
    "ecore.integrations.minari",
    "ecore.compat",
]

PREAMBLE = """# API reference

`make docs` generates this page from the docstrings. Names that it does not list are private."""


def signature(name: str, function: Any) -> str:
    """The call without annotations, which the stubs and editors show better."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text)


def prose(thing: Any) -> str:
    """The docstring as Markdown: an `Args:` section becomes a list."""

    def as_list(section: re.Match[str]) -> str:
        return re.sub(r"(?m)^    (\*{0,2}\w+):", r"- `\1`:", section[1]).replace(
            "\n        ", "\n  "
        )

    return re.sub(r"Args:\n((?:    .*\n?)+)", as_list, inspect.getdoc(thing) or "")


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The documented public methods and properties that ecore defines, in order of definition."""
    seen = set()
    for base in cls.__mro__:
        if base.__module__.startswith("ecore"):
            for name in vars(base):
                member = getattr(cls, name, None)
                is_code = inspect.isroutine(member) or inspect.isdatadescriptor(member)
                if is_code and not name.startswith("_") and name not in seen:
                    seen.add(name)
                    if member.__doc__ and not member.__doc__.startswith("Alias for field"):
                        yield name, member


def describe_class(name: str, cls: type) -> Iterator[str]:
    if not issubclass(cls, BaseException):
        yield f"```text\n{signature(name, cls)}\n```"
    yield prose(cls)
    entries = []
    for member_name, member in members(cls):
        call = signature(member_name, member) if inspect.isroutine(member) else member_name
        text = re.sub(r"\n(?=.)", "\n  ", prose(member))
        entries.append(f"- **`{call}`** {text}")
    if entries:
        yield "\n".join(entries)


def describe(module: Any, depth: int = 3) -> Iterator[str]:
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if name.startswith("_") or getattr(value, "__name__", None) in MODULES:
            continue
        yield f"{'#' * depth} {name}"
        if inspect.ismodule(value):
            yield prose(value)
            yield from describe(value, depth + 1)
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield f"```text\n{signature(name, value)}\n```"
            yield prose(value)


def page() -> str:
    parts = [PREAMBLE]
    for name in MODULES:
        parts += [f"## `{name}`", *describe(importlib.import_module(name))]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
