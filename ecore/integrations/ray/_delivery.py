"""A shard's record of how far one writer's messages have come, so that any may be sent again."""

from __future__ import annotations

import traceback
from typing import NamedTuple

from ecore.integrations.ray._claims import Claims, Collector
from ecore.replay import ReplayBuffer
from ecore.replay._bindings.queue import ResumableWrite
from ecore.replay._writers.packed import Call, Ending

#: How many steps were lost, and why.
Loss = tuple[int, str]


class Message(NamedTuple):
    writer: Collector
    number: int
    oldest: int  # The number of the oldest message that the writer still holds.
    calls: list[Call]
    releases: bool  # Whether the writer's streams are free once these calls are made.


def steps_in(call: Call) -> int:
    return 0 if isinstance(call, Ending) else call.length * len(call.env_ids)


class Delivery:
    """Makes each call once and in order, however often its message comes."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._move_to(0, 0)

    def _move_to(self, number: int, call: int) -> None:
        self._number, self._call, self._write = number, call, ResumableWrite()
        self._has_failed = False

    def restart_call(self) -> None:
        """For a buffer that takes another's place, and so lacks a failed call's first rows."""
        self._write = ResumableWrite()

    def store(self, message: Message, buffer: ReplayBuffer) -> None:
        """Does nothing if it is stored already, or must be sent again after an earlier one."""
        if message.oldest > self._number:  # This shard was restored, and missed those before.
            self._move_to(message.oldest, 0)
        if message.number != self._number:
            return
        for call in message.calls[self._call :]:
            self._has_failed = True
            own = self._claims.use(message.writer, call, buffer)
            if len(own.env_ids):
                self._attempt(message.writer.sender, own, buffer)
            self._move_to(self._number, self._call + 1)
        if message.releases:
            self._claims.release(message.writer)
        self._move_to(self._number + 1, 0)

    def _attempt(self, sender: int, call: Call, buffer: ReplayBuffer) -> None:
        if isinstance(call, Ending):
            buffer._intake().attempt(call, self._write)
            return
        marked = self._claims.catch_up(sender, call, buffer, is_resumed=self._write.rows_done > 0)
        buffer._intake().attempt(marked, self._write)
        self._claims.note_sender(sender, call)

    def discard_failed(self, message: Message, buffer: ReplayBuffer) -> int:
        """Gives up the call of this message that has failed, if any. Returns the steps lost."""
        if message.number != self._number or not self._has_failed:
            return 0
        call = message.calls[self._call]
        own = self._claims.own_part(message.writer, call)  # Others' episodes must go on.
        lost = steps_in(call) - steps_in(own)
        if len(own.env_ids):
            lost += buffer._intake().discard(own, self._write)
        self._move_to(self._number, self._call + 1)
        return lost

    def store_what_can_be(self, message: Message, buffer: ReplayBuffer) -> list[Loss]:
        """For a writer that is ending: gives up each call that fails twice in a row."""
        losses, failed_at = list[Loss](), None
        while True:
            try:
                self.store(message, buffer)
                return losses
            except Exception:
                if failed_at == self._call:
                    losses.append((self.discard_failed(message, buffer), traceback.format_exc()))
                else:
                    failed_at = self._call
