"""Measures the memory that Python and NumPy allocate."""

import contextlib
import sys
import tracemalloc
from types import SimpleNamespace

import pytest


@contextlib.contextmanager
def traced_memory():
    """Gives an object whose `peak`, after the block, is the most bytes that the block held."""
    traced = SimpleNamespace()
    with pytest.MonkeyPatch.context() as patch:
        # pathlib interns each name. Now and then, that makes Python rebuild its table of all the
        # interned strings, which takes many megabytes once other tests have loaded their libraries.
        patch.setattr(sys, "intern", str)
        tracemalloc.start()
        try:
            yield traced
        finally:
            traced.peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
