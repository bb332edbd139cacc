"""Holds back the code that might change an object while its state is read.

The object's lock keeps other threads out. But signal handlers and finalisers run on the thread that
holds it.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from types import FrameType

from ecore._core.locks import Lock
from ecore._core.runtime import own_signal_handlers, swap_signal_handler

_pausing = Lock()
_pauses = 0
_was_collecting = False


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """Runs the handler of each signal that came once, after the block. Ctrl-C still ends it."""
    is_main = threading.current_thread() is threading.main_thread()  # Only that one runs handlers.
    if not (is_main and (handlers := own_signal_handlers())):
        yield
        return
    process, deferred, over = os.getpid(), set[int](), False

    def defer(number: int, frame: FrameType | None) -> None:
        handler = handlers[number]
        # This stays installed in a child that another thread forked, or if Ctrl-C spoils the end.
        if over or os.getpid() != process:
            handler(number, frame)
        elif number not in deferred:
            deferred.add(number)
            afterwards.callback(handler, number, frame)

    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as restoring:
        try:
            for number, handler in handlers.items():
                restoring.callback(swap_signal_handler, number, handler)
                swap_signal_handler(number, defer)
            yield
        finally:
            over = True


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps the garbage collector, and so finalisers, from running. Threads may overlap in it."""
    global _pauses, _was_collecting
    with _pausing:
        _was_collecting = gc.isenabled() or (_pauses > 0 and _was_collecting)
        _pauses += 1
    try:
        gc.disable()
        yield
    finally:
        with _pausing:
            _pauses -= 1
            if _pauses == 0 and _was_collecting:
                gc.enable()
