"""A collector's queue, and all its waiting: for room, for the owner's word, and for a flush."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable

from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.queue import CLOSED, WARNINGS, Outbox
from ecore.replay._bindings.rows import StepRows
from ecore.replay._insert_limit import held_too_long
from ecore.replay._writers import pipes
from ecore.replay._writers.base import repeat_warnings
from ecore.replay._writers.memory import new_queue_file
from ecore.replay._writers.pipes import End
from ecore.replay._writers.replies import Reply

_SLEEP_MILLISECONDS = 20  # How often a wait looks at the time, and at signals for other threads.
_STILL_QUEUED = (
    "an earlier call could not be stored. Its steps and all later ones are still queued, and will "
    "be tried again. To give up that call, use writer.discard_failed()"
)


class Link:
    """One thread at a time may use it, but any may push onto its `outbox`.

    All state is in the queue, so Ctrl-C at any moment leaves the link usable.
    """

    def __init__(self, entrance: End, converter: StepConverter, max_steps: int) -> None:
        file = new_queue_file(max_steps, converter.layout.value_bytes)
        self.outbox = Outbox(converter, file, pipes.connect(entrance, file.fileno()), max_steps)
        limit = converter.config.insert_limit
        self._timeout = float("inf") if limit is None else limit.timeout
        self._warned: set[str] = set()

    def ask_for_streams(self, rows: StepRows, to_end: bool) -> None:
        """Returns once the owner has granted them. Raises ValueError if it refuses the rows."""
        outbox = self.outbox
        while not outbox.is_granted(rows, to_end):
            self.wait_until(lambda: outbox.put_question(rows, to_end))
            self.flush()
            outbox.take_answer(rows, to_end)

    def flush(self) -> None:
        outbox, end = self.outbox, self.outbox.tail
        self.wait_until(lambda: outbox.head >= end)
        if outbox.news == WARNINGS:
            self.hear()

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Raises what keeps the oldest call from being stored, if that is what it waits for."""
        outbox, head = self.outbox, -1
        while not is_done():
            if outbox.head != head:
                head, began, first_hold = outbox.head, time.monotonic(), outbox.holds[0]
            hold, inserts, samples = outbox.holds
            # The first new hold may rest on counts from before this wait.
            if hold > first_hold + 1 and (waited := time.monotonic() - began) >= self._timeout:
                raise held_too_long(waited, inserts, samples)
            outbox.expect_bell()
            news = outbox.news
            if is_done():
                return
            if news:
                self.hear()
            else:
                outbox.sleep(_SLEEP_MILLISECONDS)

    def hear(self, *, discard: bool = False) -> int:
        """Issues the owner's warnings and raises its failure. Returns the steps it discarded."""
        outbox = self.outbox
        outbox.request(discard)
        while True:
            outbox.expect_bell()
            if (data := outbox.reply()) is not None:
                break
            if outbox.news & CLOSED:
                raise pipes.buffer_is_gone()
            outbox.sleep(_SLEEP_MILLISECONDS)
        reply: Reply = pickle.loads(data)
        repeat_warnings(reply.warnings, self._warned)
        if reply.failure is not None:
            reply.failure.throw(_STILL_QUEUED)
        return reply.discarded
