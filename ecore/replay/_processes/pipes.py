"""Socket pairs that forked children do not keep open, and the messages that cross them.

A message is its length in 8 bytes, and then a pickle.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
import threading
import weakref
from multiprocessing import reduction
from typing import Any

HEADER_BYTES = 8
#: A program may have switched SIGPIPE back on, and a dead peer must not kill it.
SEND_FLAGS: int = getattr(socket, "MSG_NOSIGNAL", 0)

#: A fork waits for it, so that no child gets an end that is open but not yet listed.
lock = threading.RLock()
_private_ends: weakref.WeakSet[End] = weakref.WeakSet()


class End(socket.socket):
    """One end of a pipe, which closes when it is dropped. A `private` one stays in this process."""

    def __init__(self, descriptor: int, *, private: bool) -> None:
        super().__init__(fileno=descriptor)
        self.set_inheritable(False)
        self.setblocking(True)  # Whatever socket.setdefaulttimeout says.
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
