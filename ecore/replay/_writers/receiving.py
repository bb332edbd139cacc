"""The owner's side: a thread that lets collectors in, and one for each that stores its steps."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import threading
import traceback
from typing import NamedTuple

import numpy as np

from ecore._core.warning import diverted_warnings
from ecore.replay._writers import pipes
from ecore.replay._writers.intake import Intake
from ecore.replay._writers.pipes import End

_READ_BYTES = 1 << 20


class Failure(NamedTuple):
    """An error of the owner's. Its class may be one that cannot cross to another process."""

    pickled: bytes
    text: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(pickled, "".join(traceback.format_exception(error)))

    def throw(self) -> None:
        cause = RuntimeError(f"the buffer's owner could not store earlier steps:\n{self.text}")
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            raise cause from None
        raise error from cause


class Reply(NamedTuple):
    """`done` counts all of a collector's messages so far. The rest is news since the last reply."""

    done: int
    warnings: list[str]
    failure: Failure | None


class Receiver:
    """Serves one buffer's writers for as long as the buffer lives, without keeping it alive.

    Its threads are daemons. They go on while the exit waits for the collectors, and no longer.
    """

    def __init__(self, intake: Intake) -> None:
        self._intake: Intake | None = intake
        self._owner = os.getpid()
        self._ends: set[End] = set()
        inside, self.entrance = pipes.new_pipe(share_second=True)
        threading.Thread(
            target=self._admit, args=[inside], name="ecore-entrance", daemon=True
        ).start()

    @property
    def is_inherited(self) -> bool:
        """Whether its threads stayed in a parent process."""
        return os.getpid() != self._owner

    def close(self) -> None:
        """Call it once the buffer is dropped. A forked child's copy may go at any time."""
        intake, self._intake = self._intake, None
        if intake is not None and not self.is_inherited:
            intake.abandon()
            self.entrance.shutdown(socket.SHUT_WR)

    def _admit(self, inside: End) -> None:
        with contextlib.suppress(EOFError):
            while True:
                inside.wait()
                # With no descriptor or thread to spare, that collector finds its pipe closed.
                with contextlib.suppress(OSError, RuntimeError):
                    self._admit_one(inside)
        with pipes.lock:
            inside.close()
            for end in self._ends:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def _admit_one(self, inside: End) -> None:
        with pipes.lock:
            end = pipes.accept(inside)
            threading.Thread(
                target=self._serve, args=[end], name="ecore-store", daemon=True
            ).start()
            self._ends.add(end)

    def _serve(self, end: End) -> None:
        room, done = np.empty(_READ_BYTES, np.uint8).data, 0
        try:
            if pipes.ANSWERS_ON_ARRIVAL:
                _answer(end, Reply(done, [], None))
            while True:
                messages = _receive(end, room)
                done += len(messages)
                _answer(end, Reply(done, *self._store(messages)))
        except EOFError:
            pass
        finally:
            with pipes.lock:
                self._ends.discard(end)
                end.close()

    def _store(self, messages: list[memoryview]) -> tuple[list[str], Failure | None]:
        if (intake := self._intake) is None:
            raise EOFError
        with diverted_warnings() as warnings:
            error = intake.make_calls(call for one in messages for call in pickle.loads(one))
        if self._intake is None:
            raise EOFError
        return warnings, None if error is None else Failure.of(error)


def _answer(end: End, reply: Reply) -> None:
    try:
        end.sendall(pipes.as_message(reply), pipes.SEND_FLAGS)
    except OSError as error:
        if not pipes.has_gone(error):  # A dead collector may have sent more.
            raise


def _receive(end: End, room: memoryview) -> list[memoryview]:
    """All the messages that have come, and at least one. Raises EOFError after the last.

    Each system call costs a wait for the GIL, which a busy learner holds. So one call takes all
    that is there, and one more the rest of a long message.
    """
    messages, rest = pipes.whole_messages(room[: _read_into(end, room)])
    try:
        if rest:
            rest = _extended(end, rest, pipes.HEADER_BYTES)
            messages.append(_extended(end, rest, pipes.message_bytes(rest))[pipes.HEADER_BYTES :])
    except EOFError:  # The collector died in this message, but the ones before it are whole.
        if not messages:
            raise
    return messages


def _extended(end: End, start: memoryview, size: int) -> memoryview:
    """These bytes and the next from the pipe, at least `size` in all."""
    if len(start) >= size:
        return start
    whole, filled = np.empty(size, np.uint8).data, len(start)
    whole[:filled] = start
    while filled < size:
        filled += _read_into(end, whole[filled:], socket.MSG_WAITALL)
    return whole


def _read_into(end: End, room: memoryview, flags: int = 0) -> int:
    try:
        if count := end.recv_into(room, 0, flags):
            return count
    except OSError as error:
        if not pipes.has_gone(error):
            raise
    raise EOFError
