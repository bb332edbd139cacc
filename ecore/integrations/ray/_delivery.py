"""A shard's record of how far one writer's messages have come, so that any may be sent again."""

from __future__ import annotations

from typing import NamedTuple

from ecore.replay._bindings.queue import ResumableWrite
from ecore.replay._writers.intake import Intake
from ecore.replay._writers.packed import Call


class Message(NamedTuple):
    writer: str
    number: int
    oldest: int  # The number of the oldest message that the writer still holds.
    calls: list[Call]


class Delivery:
    """Makes each call once and in order, however often its message comes."""

    def __init__(self) -> None:
        self._move_to(0, 0)

    def _move_to(self, number: int, call: int) -> None:
        self._number, self._call, self._write = number, call, ResumableWrite()
        self._has_failed = False

    def store(self, message: Message, intake: Intake) -> None:
        """Does nothing if it is stored already, or must be sent again after an earlier one."""
        if message.oldest > self._number:  # This shard was restored, and missed those before.
            self._move_to(message.oldest, 0)
        if message.number != self._number:
            return
        for call in message.calls[self._call :]:
            self._has_failed = True
            intake.attempt(call, self._write)
            self._move_to(self._number, self._call + 1)
        self._move_to(self._number + 1, 0)

    def discard_failed(self, message: Message, intake: Intake) -> int:
        """Gives up the call of this message that has failed, if any. Returns the steps lost."""
        if message.number != self._number or not self._has_failed:
            return 0
        lost = intake.discard(message.calls[self._call], self._write)
        self._move_to(self._number, self._call + 1)
        return lost
