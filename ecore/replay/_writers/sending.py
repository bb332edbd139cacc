"""The collector's side: a writer, and its pipe to the owner."""

from __future__ import annotations

import contextlib
import pickle
import socket
import weakref
from collections.abc import Callable
from multiprocessing import context, util
from typing import Any, NamedTuple, NoReturn

from ecore._core.forks import call_in_forked_children
from ecore.replay._config import Config, decode, encode
from ecore.replay._writers import pipes
from ecore.replay._writers.batching import BatchingWriter, repeat_warnings
from ecore.replay._writers.packed import Call
from ecore.replay._writers.pipes import End
from ecore.replay._writers.receiving import Reply

_GONE = (
    "the writer's buffer is gone, so its steps cannot be stored: the process that owned the buffer "
    "has ended, or has dropped it"
)
_PIPE_BYTES = 4 << 20  # The system may grant less.


def _record(results: list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    """Appends a call's result. No bytecode runs between the two, so Ctrl-C cannot lose it."""
    results.extend(map(function, *zip(arguments)))


class Outgoing(NamedTuple):
    number: int
    data: memoryview
    written: list[int]  # What each system call took of it.


class Link:
    """A collector's pipe. After Ctrl-C, the next call goes on with a message where it stopped.

    It reads replies while it writes, or else each side could wait for the other to make room.
    """

    def __init__(self, entrance: End) -> None:
        self._end = pipes.connect(entrance)
        self._end.setblocking(False)
        with contextlib.suppress(OSError):
            self._end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PIPE_BYTES)
        self._outgoing = Outgoing(0, memoryview(b""), [])
        self._incoming: list[bytes] = []
        self._done = 0
        #: The replies that have a warning or an error, for the writer to take.
        self.news: list[Reply] = []

    def send(self, calls: list[Call]) -> None:
        """Returns once the message is in the pipe, where it outlives this process."""
        self._finish_writing()
        self._outgoing = Outgoing(self._outgoing.number + 1, pipes.as_message(calls), [])
        self._finish_writing()

    def wait_until(self, most_pending: int) -> None:
        while True:
            written, is_open = self._write(), self._read()
            if self._outgoing.number - self._done <= most_pending:
                return
            if not is_open:
                raise BrokenPipeError
            self._end.wait(to_write=not written)

    def _finish_writing(self) -> None:
        while not self._write():
            self._end.wait(to_write=True)
            self._read()

    def _write(self) -> bool:
        """Writes what the pipe will take, and tells whether that was all."""
        _, data, written = self._outgoing
        if rest := data[sum(written) :]:
            with contextlib.suppress(BlockingIOError):
                _record(written, self._end.send, rest, pipes.SEND_FLAGS)
        return sum(written) == len(data)

    def _read(self) -> bool:
        """Takes in the replies that have come, and tells whether more can."""
        is_open = True
        try:
            _record(self._incoming, self._end.recv, 1 << 16)
            is_open = bool(self._incoming[-1])
        except BlockingIOError:
            pass
        replies, rest = pipes.whole_messages(memoryview(b"".join(self._incoming)))
        for reply in map(pickle.loads, replies):
            if reply.done > self._done and (reply.warnings or reply.failure):
                self.news.append(reply)
            self._done = max(self._done, reply.done)
        self._incoming = [bytes(rest)]
        return is_open


def _stays_with_the_owner(*arguments: object) -> NoReturn:
    raise AssertionError("a collector never runs the buffer's callbacks")


def portable_options(config: Config) -> dict[str, Any]:
    """What a collector needs of the options: no function of the user's, and no room for steps."""
    options = config.options() | {"capacity": 1}
    return {name: encode(value, name, {}) for name, value in options.items()}


class ProcessWriter(BatchingWriter):
    """Adds steps to a buffer that another process owns. `ReplayBuffer.writer` makes one."""

    def __init__(
        self, entrance: End, options: dict[str, Any], batch_size: int, max_pending: int
    ) -> None:
        decoded = {
            name: decode(one, lambda _: _stays_with_the_owner) for name, one in options.items()
        }
        super().__init__(Config(**decoded), batch_size, max_pending)
        self._entrance, self._options = entrance, options
        # The unsent steps and the pipe belong to the parent.
        call_in_forked_children(ProcessWriter._start_afresh, self)
        self._warn_at_exit()
        util.register_after_fork(self, ProcessWriter._warn_at_exit)

    def __reduce__(self) -> tuple[Any, ...]:
        # At any other time, multiprocessing would open a listening socket to pass the pipe.
        if context.get_spawning_popen() is None:
            raise TypeError(
                "a writer can reach a process only as that process starts: put it in the args of a "
                "multiprocessing.Process, or in the initargs of a pool"
            )
        return ProcessWriter, (self._entrance, self._options, self._batch_size, self._max_pending)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._link: Link | None = None

    def _warn_at_exit(self) -> None:
        """A multiprocessing child ends without dropping its objects, so __del__ never runs."""
        util.Finalize(self, _warn_if_alive, (weakref.ref(self),), exitpriority=0)

    def _send(self, calls: list[Call]) -> None:
        try:
            self._link = self._link or Link(self._entrance)
            self._link.send(calls)
        except OSError as error:
            if not pipes.has_gone(error):
                raise
            raise BrokenPipeError(_GONE) from None

    def _wait_until(self, most_pending: int) -> None:
        if self._link is None:
            return
        try:
            self._link.wait_until(most_pending)
        except OSError as error:
            if not pipes.has_gone(error):
                raise
            self._queue.take()
            raise BrokenPipeError(_GONE) from None
        news, self._link.news = self._link.news, []
        repeat_warnings((text for reply in news for text in reply.warnings), self._warned)
        for reply in news:
            if reply.failure is not None:
                reply.failure.throw()


def _warn_if_alive(reference: weakref.ref[ProcessWriter]) -> None:
    if (writer := reference()) is not None:
        writer._warn_of_unsent()
