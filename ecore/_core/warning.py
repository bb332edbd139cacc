"""Warnings that point at the user's own line."""

import sys
import warnings


def warn(message: str) -> None:
    """Issues a RuntimeWarning at the nearest line that is not ecore's own."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ecore":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
