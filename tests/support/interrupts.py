"""Ctrl-C at a moment that the test names, and not after a delay that a busy machine may outlast."""

import signal
import threading

import pytest


def assert_ctrl_c_ends(call, once=lambda: True):
    """Another thread keeps signalling. The first signal inside `call` while `once()` raises."""
    over, is_inside = threading.Event(), False

    def interrupt(*_):
        nonlocal is_inside
        if is_inside and once() and is_inside:  # Another signal may have come during `once`.
            is_inside = False
            raise KeyboardInterrupt

    def keep_pressing():
        while not over.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    presser, before = (
        threading.Thread(target=keep_pressing),
        signal.signal(signal.SIGINT, interrupt),
    )
    presser.start()
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            is_inside = True
            call()
    finally:
        is_inside = False
        over.set()
        presser.join()
        signal.signal(signal.SIGINT, before)
