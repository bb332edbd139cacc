"""Holds back signal handlers while an object's state is read, since they might change it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """Runs the handler of each signal that came once, after the block. Plain Ctrl-C still ends it.

    The lock keeps other threads out, but a handler runs on the thread that holds it.
    """
    if threading.current_thread() is not threading.main_thread():  # Only that one runs handlers.
        yield
        return
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    process, deferred = os.getpid(), set[int]()

    def defer(number: int, frame: FrameType | None) -> None:
        handler = handlers[number]
        assert callable(handler)
        if os.getpid() != process:  # In a child that another thread forked, the block never ends.
            handler(number, frame)
        elif number not in deferred:
            deferred.add(number)
            afterwards.callback(handler, number, frame)

    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as restoring:
        for number, handler in handlers.items():
            if callable(handler) and handler is not signal.default_int_handler:
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, defer)
        yield
