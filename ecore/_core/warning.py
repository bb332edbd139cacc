"""Warnings that point at the user's own line."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator

_this_thread = threading.local()


def warn(message: str) -> None:
    """Issues a RuntimeWarning at the nearest line that is not ecore's own."""
    if (diverted := getattr(_this_thread, "diverted", None)) is not None:
        diverted.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ecore":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


@contextlib.contextmanager
def diverted_warnings() -> Iterator[list[str]]:
    """Lists ecore's warnings in place of issuing them: unlike `catch_warnings`, in one thread."""
    messages: list[str] = []
    _this_thread.diverted = messages
    try:
        yield messages
    finally:
        _this_thread.diverted = None
