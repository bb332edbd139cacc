"""The owner's side: a thread that lets collectors in, and one for each that stores its steps."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any

from ecore.replay._bindings.queue import Claims, Drain
from ecore.replay._bindings.rows import StepRows
from ecore.replay._writers import pipes
from ecore.replay._writers.intake import Intake
from ecore.replay._writers.losses import Losses
from ecore.replay._writers.memory import QueueFile
from ecore.replay._writers.pipes import End
from ecore.replay._writers.replies import Failure
from ecore.replay._writers.serving import Server

_SERVING_THREAD = "ecore-store"


class Receiver:
    """Serves one buffer's writers for as long as the buffer lives, without keeping it alive.

    Its threads are daemons. They go on while the exit waits for the collectors, and no longer.
    """

    def __init__(self, intake: Intake) -> None:
        self._parts = [(intake.step_store, Claims(intake.step_store.engine))]  # Empty once closed.
        self._owner, self._losses = os.getpid(), Losses()
        self._drains: dict[End, Drain] = {}
        inside, self.entrance = pipes.new_pipe(share_second=True)
        threading.Thread(
            target=self._admit, args=[inside], name="ecore-entrance", daemon=True
        ).start()

    @property
    def is_inherited(self) -> bool:
        """Whether its threads stayed in a parent process."""
        return os.getpid() != self._owner

    def raise_unread_losses(self) -> None:
        """The buffer's calls begin with this. A callback that reads the buffer must not hear it."""
        if self._losses.unread and threading.current_thread().name != _SERVING_THREAD:
            self._losses.raise_unread()

    def store_unless_lost(self, store: Callable[[StepRows], Any], rows: StepRows) -> Any:
        self.raise_unread_losses()
        return store(rows)

    def close(self) -> None:
        """Call it once the buffer is dropped. A forked child's copy may go at any time."""
        self._parts.clear()
        if not self.is_inherited:
            for drain in list(self._drains.values()):
                drain.close()
            self.entrance.shutdown(socket.SHUT_WR)

    def _admit(self, inside: End) -> None:
        with contextlib.suppress(EOFError):
            while True:
                inside.wait()
                # With no descriptor to spare, that collector finds its pipe closed.
                with contextlib.suppress(OSError, MemoryError):
                    self._admit_one(inside)
        with pipes.lock:
            inside.close()
            for end in self._drains:
                self._drains[end].close()
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def _admit_one(self, inside: End) -> None:
        end, descriptor = pipes.accept(inside)
        file = QueueFile(descriptor)
        try:
            for store, claims in self._parts:
                self._start(end, Drain(store, claims, file, end))
        except Exception as error:
            with end:
                end.sendall(pipes.REFUSED + pickle.dumps(Failure.of(error)), pipes.SEND_FLAGS)

    def _start(self, end: End, drain: Drain) -> None:
        with pipes.lock:
            threading.Thread(
                target=self._serve, args=[end, drain], name=_SERVING_THREAD, daemon=True
            ).start()
            self._drains[end] = drain

    def _serve(self, end: End, drain: Drain) -> None:
        try:
            drain.release_streams()  # A thread's first use of a lock readies it for C++ errors.
            with contextlib.suppress(OSError):
                end.send(pipes.ADMITTED, pipes.SEND_FLAGS)
            Server(drain, self._losses).serve()
        finally:
            drain.release_streams()
            with pipes.lock:
                self._drains.pop(end, None)
                end.close()
