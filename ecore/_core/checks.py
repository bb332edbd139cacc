"""Checks for scalar options. Each returns a plain Python value, fit for a JSON config."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from ecore._core.machine import memory_bytes, warn_if_too_large


def _unwrapped(value: Any) -> Any:
    """The Python number in any library's scalar, or in its array of one element."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return value.item()
    if hasattr(value, "__index__") and not hasattr(value, "shape") and type(value) is not bool:
        return operator.index(value)
    return value


def _as_number(value: Any, name: str, expected: str) -> Any:
    if type(value) is float or type(value) is int:
        return value
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    return value


def as_int(value: Any, name: str, low: int = 0, high: int | None = 2**62) -> int:
    """An integer in [low, high]. A whole float, such as 1e6, counts as one."""
    if type(value) is not int:
        value = _as_number(value, name, "an integer")
        if value % 1 != 0:
            raise ValueError(f"{name} must be an integer, got {value!r}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value!r}")
    if high is not None and value > high:
        raise ValueError(f"{name} must be at most {high}, got {value!r}")
    return int(value)


def as_float(
    value: Any,
    name: str,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
    finite: bool = True,
) -> float:
    """A number in [low, high], or in (low, high] if `above`. Never NaN."""
    try:
        number = float(_as_number(value, name, "a number"))
    except OverflowError:
        raise ValueError(f"{name} must fit a float, got {value!r}") from None
    if math.isnan(number) or (finite and math.isinf(number)):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}, got {number}")
    if number < low or (above and number == low):
        raise ValueError(f"{name} must be {'above' if above else 'at least'} {low}, got {number}")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}")
    return number


def as_flag(value: Any, name: str) -> bool:
    """True or False, which may come as 1 or 0."""
    if type(value) is bool:
        return value
    value = _unwrapped(value)
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """One of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return str(value)


def dtype_name(dtype: Any) -> str:
    """The bare name of any library's dtype: "float32" for torch.float32 or pandas' Float32."""
    dtype = getattr(dtype, "numpy_dtype", dtype)
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2].lower()


def as_dtype(value: Any, name: str) -> np.dtype[Any]:
    """The NumPy dtype for any library's bool, integer or float of up to 64 bits."""
    found = None
    for spelling in (value, dtype_name(value)) if value is not None else ():
        try:
            found = np.dtype(spelling)
            break
        except (TypeError, ValueError):
            continue
    # A dtype that another library adds to NumPy could not be read from a file without it.
    if found is None or found.kind not in "biuf" or found.itemsize > 8 or found.isbuiltin == 2:
        is_small = dtype_name(value if found is None else found).startswith(("bfloat", "float8"))
        advice = ": declare float32, which holds its values exactly" if is_small else ""
        raise TypeError(
            f"{name} must be a boolean, integer or floating dtype that NumPy has, of up to 64 "
            f"bits, got {value!r}{advice}"
        )
    return np.dtype(f"{found.kind}{found.itemsize}")  # It is native, and `name` would be slow.


class TooLargeError(ValueError):
    """The options are sound, but not on this machine."""


def require_fit(nbytes: int, what: str, way_out: str = "lower the capacity") -> None:
    """Refuses storage that this machine could never hold, and warns if its container could not."""
    if nbytes > memory_bytes():
        raise TooLargeError(
            f"{what} would take {nbytes / 1e9:,.1f} GB when full, but this machine has "
            f"{memory_bytes() / 1e9:,.1f} GB: {way_out}"
        )
    warn_if_too_large(nbytes, what, way_out)
