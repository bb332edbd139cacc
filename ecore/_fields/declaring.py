"""Checks the declarations that buffers and memories take, and writes options as JSON and back."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from ecore._fields import Field, Frames, Ragged, Text
from ecore._fields.nesting import MAX_DEPTH, require_within_limits
from ecore._fields.spaces import from_space, is_space

#: A leaf, such as a Field, or a dict or tuple of specs. In a dict, None marks a key to leave out.
Spec = Any

#: The dataclasses that an option may hold, by name.
Classes = Mapping[str, Any]

LEAF_CLASSES: Classes = {cls.__name__: cls for cls in (Field, Frames, Text, Ragged)}


def _as_key(key: Any, name: str) -> str | int:
    """NumPy's integers and an IntEnum's members become plain ones, which they equal as keys."""
    if isinstance(key, str):
        return key
    if isinstance(key, numbers.Integral):
        return int(key)
    raise TypeError(f"the keys of {name} must be strings or integers, got {key!r}")


def as_spec(value: Any, name: str) -> Spec:
    """A declaration as plain dicts and tuples of leaves."""
    require_within_limits(value, name)
    return _as_spec(value, name)


def _as_spec(value: Any, name: str) -> Spec:
    if isinstance(value, tuple(LEAF_CLASSES.values())):
        return value
    if is_space(value):
        return _as_spec(from_space(value, name), name)
    if isinstance(value, Mapping):
        keys = [_as_key(key, name) for key in value]
        if twins := [key for key in keys if isinstance(key, int) and str(key) in value]:
            raise ValueError(
                f"{name} has the keys {twins[0]} and '{twins[0]}', which a dotted name in fields= "
                "could not tell apart: rename one"
            )
        return {
            key: None if part is None else _as_spec(part, f"{name}[{key!r}]")
            for key, part in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, tuple):
        return tuple(_as_spec(part, f"{name}[{i}]") for i, part in enumerate(value))
    raise TypeError(
        f"{name} must be a Field, Frames, Text, Ragged, a Gymnasium space, or a dict or tuple of "
        f"them, got {value!r}"
    )


def encode(
    value: Any, name: str, callbacks: dict[str, Any], classes: Classes = LEAF_CLASSES
) -> Any:
    """An option as JSON. Users' functions go into `callbacks`, under their options' names."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, dict):
        return {
            "dict": [[key, encode(part, name, callbacks, classes)] for key, part in value.items()]
        }
    if isinstance(value, tuple):
        return [encode(part, name, callbacks, classes) for part in value]
    if isinstance(value, float) and math.isinf(value):
        return {"float": "inf"}
    # A user's subclass of a callable one is a function like any other.
    for cls in (type(value),) if callable(value) and name != "beta" else type(value).__mro__:
        if classes.get(cls.__name__) is cls:
            names = [one.name for one in dataclasses.fields(cls) if not one.metadata.get("apart")]
            return {
                cls.__name__: {n: encode(getattr(value, n), n, callbacks, classes) for n in names}
            }
    if callable(value):
        callbacks[name] = value
        return {"function": name}
    return value.name if name == "dtype" else value


def decode(
    value: Any,
    callback: Callable[[str], Any] | None = None,
    classes: Classes = LEAF_CLASSES,
    depth: int = 0,
) -> Any:
    """Undoes `encode`, asking `callback` for each function by name."""
    if depth > 2 * MAX_DEPTH:
        raise ValueError("the options nest too deep")
    if isinstance(value, list):
        return tuple(decode(part, callback, classes, depth + 1) for part in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "function" and callback:
        return callback(content)
    if kind == "float":
        return float(content)
    parts = {key: decode(part, callback, classes, depth + 1) for key, part in dict(content).items()}
    return parts if kind == "dict" else classes[kind](**parts)
