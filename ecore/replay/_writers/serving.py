"""Serves one collector in the owner: runs its drain, and decides what follows a failure."""

from __future__ import annotations

import pickle
from collections.abc import Callable

from ecore._core.warning import diverted_warnings
from ecore.replay._bindings.queue import LASTING_FAILURE, PASSING_FAILURE, WARNINGS, Drain
from ecore.replay._writers.losses import Losses
from ecore.replay._writers.replies import Failure, Reply

_FIRST_REST, _LONGEST_REST = 5, 500  # The milliseconds between attempts at a call that failed.
_NO_MEMORY = Failure.of(MemoryError("the buffer's owner has no memory to spare"))


class Server:
    """A call that fails stays first in its queue, and holds up only the calls behind it.

    If memory or disk was lacking, it is tried again until it passes. After any other error it is
    tried again whenever the collector calls, and is given up only if that asks. Once the collector
    has gone, it gets one last try, and is then reported as lost so that the rest can be stored.
    """

    def __init__(self, drain: Drain, losses: Losses) -> None:
        self._drain, self._losses = drain, losses
        self._warnings: list[str] = []
        self._failure: Failure | None = None
        self._is_reported = False
        self._rest = _FIRST_REST

    def serve(self) -> None:
        """Returns once the collector has gone and its queue is empty, or the buffer is dropped."""
        while not self._drain.is_closed:
            try:
                if not self._take_turn():
                    break
            except (MemoryError, OSError):
                self._drain.rest(_FIRST_REST)

    def _take_turn(self) -> bool:
        drain = self._drain
        if request := drain.request():
            self._answer(*request)
        elif self._failure is None:
            return self._attempt(drain.run)
        elif self._failure.may_pass:
            drain.rest(self._rest)
            self._rest = min(2 * self._rest, _LONGEST_REST)
            self._attempt(drain.retry)
        elif drain.is_alone:
            self._try_for_the_last_time()
        else:
            drain.rest(-1)
        return True

    def _try_for_the_last_time(self) -> None:
        head = self._drain.head
        self._attempt(self._drain.retry)
        if self._failure is not None and not self._failure.may_pass and self._drain.head == head:
            cause = self._failure.text
            self._losses.report(self._discard(), cause)

    def _attempt(self, work: Callable[[], bool]) -> bool:
        goes_on = True
        with diverted_warnings() as warnings:
            try:
                goes_on = work()
                self._failure, self._rest = None, _FIRST_REST
            except BaseException as error:
                self._failure, self._is_reported = _NO_MEMORY, False  # In case the next line fails.
                self._failure = Failure.of(error)
        self._warnings += warnings
        self._publish()
        return goes_on

    def _discard(self) -> int:
        lost, self._failure = self._drain.discard(), None
        self._publish()
        return lost

    def _answer(self, number: int, discard: bool) -> None:
        discarded = 0
        if self._failure is not None:
            if discard:
                discarded = self._discard()
            elif self._is_reported or self._failure.may_pass:
                self._attempt(self._drain.retry)
        reply = pickle.dumps(Reply(self._warnings, self._failure, discarded))
        self._warnings, self._is_reported = [], True
        self._publish()
        self._drain.answer(number, reply)

    def _publish(self) -> None:
        news = WARNINGS if self._warnings else 0
        if self._failure is not None:
            news |= PASSING_FAILURE if self._failure.may_pass else LASTING_FAILURE
        self._drain.set_news(news)
