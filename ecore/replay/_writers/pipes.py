"""Socket pairs that forked children do not keep open, and the messages that cross them.

A message is its length in 8 bytes, and then a pickle.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import sys
import threading
import weakref
from multiprocessing import reduction
from typing import Any

HEADER_BYTES = 8
#: A program may have switched SIGPIPE back on, and a dead peer must not kill it.
SEND_FLAGS: int = getattr(socket, "MSG_NOSIGNAL", 0)
_SO_NOSIGPIPE = 0x1022  # The option that does so on macOS. Python has no name for it.

#: macOS may shut a socket that is on its way to another process, unless the sender keeps it open.
#: So there the receiver answers at once, and the sender waits for that.
ANSWERS_ON_ARRIVAL = sys.platform == "darwin"
_ARRIVAL_MILLISECONDS = 10_000  # A receiver with no descriptor to spare never answers.

#: A fork waits for it, so that no child gets an end that is open but not yet listed.
lock = threading.RLock()
_private_ends: weakref.WeakSet[End] = weakref.WeakSet()


class End(socket.socket):
    """One end of a pipe, which closes when it is dropped. A `private` one stays in this process."""

    def __init__(self, descriptor: int, *, private: bool) -> None:
        super().__init__(fileno=descriptor)
        self.set_inheritable(False)
        self.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        if sys.platform == "darwin":
            with contextlib.suppress(OSError):  # It is refused once the peer has gone.
                self.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
        if private:
            _private_ends.add(self)

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited_end, (reduction.DupFd(self.fileno()),)

    def wait(self, *, to_write: bool = False) -> None:
        """Sleeps until there is something to read, the peer has gone, or a write can go on."""
        poll = select.poll()
        poll.register(self, select.POLLIN | (select.POLLOUT if to_write else 0))
        poll.poll()


def _inherited_end(duplicate: Any) -> End:
    return End(duplicate.detach(), private=False)


def new_pipe(*, share_second: bool = False) -> tuple[End, End]:
    with lock:
        first, second = socket.socketpair()
        return End(first.detach(), private=True), End(second.detach(), private=not share_second)


# multiprocessing has functions that pass descriptors, but on some systems and versions they wait
# for an answer through the entrance, where another collector could take it.


def connect(entrance: End) -> End:
    """Makes a pipe, sends one end through the entrance, and returns the other."""
    ours, theirs = new_pipe()
    with theirs:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))
        entrance.sendmsg([b"\1"], [rights], SEND_FLAGS)
        if ANSWERS_ON_ARRIVAL:
            poll = select.poll()
            poll.register(ours, select.POLLIN)
            poll.register(entrance, select.POLLIN)  # It can be read only once the owner has gone.
            poll.poll(_ARRIVAL_MILLISECONDS)
    return ours


def accept(inside: End) -> End:
    """The next end that `connect` sent. Raises EOFError after the last."""
    data, descriptors, _, _ = socket.recv_fds(inside, 1, 1)
    if not data:
        raise EOFError
    if not descriptors:
        raise OSError("this process has no descriptor to spare")
    return End(descriptors[0], private=True)


def has_gone(error: OSError) -> bool:
    """Whether an error means that the peer has gone. macOS has two more ways to say so."""
    return isinstance(error, ConnectionError) or error.errno in (errno.ENOTCONN, errno.EPROTOTYPE)


def _after_fork_in_child() -> None:
    for end in list(_private_ends):
        end.close()
    lock.release()


os.register_at_fork(
    before=lock.acquire, after_in_parent=lock.release, after_in_child=_after_fork_in_child
)


def as_message(content: object) -> memoryview:
    data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    return memoryview(len(data).to_bytes(HEADER_BYTES, "little") + data)


def message_bytes(start: memoryview) -> int:
    """The size of the message that starts so, with its header."""
    return HEADER_BYTES + int.from_bytes(start[:HEADER_BYTES], "little")


def whole_messages(data: memoryview) -> tuple[list[memoryview], memoryview]:
    """The pickles of the messages that have come in full, and the start of the next message."""
    pickles = []
    while len(data) >= (size := message_bytes(data)):
        pickles.append(data[HEADER_BYTES:size])
        data = data[size:]
    return pickles, data
