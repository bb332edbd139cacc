"""Checks for scalar options. Each returns a plain Python value, fit for a JSON config."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.machine import memory_bytes, warn_if_too_large


def _as_number(value: Any, name: str, expected: str) -> Any:
    """Unwraps a NumPy scalar, or an array or tensor of one element."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    return value


def as_int(value: Any, name: str, low: int = 0, high: int = 2**62) -> int:
    """An integer in [low, high]. A whole float, such as 1e6, counts as one."""
    if type(value) is not int:
        value = _as_number(value, name, "an integer")
        if value % 1 != 0:
            raise ValueError(f"{name} must be an integer, got {value!r}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value!r}")
    if value > high:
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
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """One of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return str(value)


def random_state(seed: Any) -> NDArray[np.uint64]:
    """The four words that start a native random stream. A seed of None draws fresh ones."""
    entropy = None if seed is None else as_int(seed, "seed", 0, 2**128)
    return np.asarray(np.random.SeedSequence(entropy).generate_state(4, np.uint64), np.uint64)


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
