"""Socket pairs that forked children do not keep open, and how a collector hands one in."""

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

from ecore.replay._writers.replies import Failure

#: The first byte that a collector gets. After a refusal come a pickled Failure and the pipe's end.
ADMITTED, REFUSED = b"+", b"-"
#: A program may have switched SIGPIPE back on, and a dead peer must not kill it.
SEND_FLAGS: int = getattr(socket, "MSG_NOSIGNAL", 0)
_SO_NOSIGPIPE = 0x1022  # The option that does so on macOS. Python has no name for it.

#: macOS may shut a socket that is on its way to another process, unless the sender keeps it open.
#: It does so for this long at most, as an owner with no descriptor to spare never answers.
KEEPS_OPEN_MILLISECONDS = 10_000 if sys.platform == "darwin" else 0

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

    def wait(self, milliseconds: int | None = None, *others: End) -> bool:
        """Sleeps until it or another has something to read, or has lost its peer. Says if so."""
        poll = select.poll()
        for end in (self, *others):
            poll.register(end, select.POLLIN)
        return bool(poll.poll(milliseconds))


def _inherited_end(duplicate: Any) -> End:
    return End(duplicate.detach(), private=False)


def new_pipe(*, share_second: bool = False) -> tuple[End, End]:
    with lock:
        first, second = socket.socketpair()
        return End(first.detach(), private=True), End(second.detach(), private=not share_second)


# multiprocessing has functions that pass descriptors, but on some systems and versions they wait
# for an answer through the entrance, where another collector could take it.


def connect(entrance: End, file: int) -> End:
    """Hands the owner a queue's file and a new pipe. Returns the other end once it is served."""
    ours, theirs = new_pipe()
    try:
        with theirs:
            descriptors = struct.pack("2i", theirs.fileno(), file)
            entrance.sendmsg(
                [b"\1"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)], SEND_FLAGS
            )
            ours.wait(KEEPS_OPEN_MILLISECONDS, entrance)
        ours.wait(None, entrance)  # The entrance can be read only once the owner has gone.
        answer = b"" if entrance.wait(0) else ours.recv(1)
    except OSError as error:
        if not has_gone(error):
            raise
        raise buffer_is_gone() from None
    if answer == ADMITTED:
        return ours
    if answer == REFUSED:
        failure: Failure = pickle.loads(b"".join(iter(lambda: ours.recv(1 << 16), b"")))
        failure.throw("this collector could not be let in, and its next call will try again")
    if entrance.wait(100):  # An owner that is ending closes its descriptors one by one.
        raise buffer_is_gone()
    raise OSError(errno.EMFILE, "the buffer's owner has no descriptor to spare for this collector")


def accept(inside: End) -> tuple[End, int]:
    """The next pipe and file that `connect` sent. Raises EOFError after the last."""
    with lock:
        data, descriptors, _, _ = socket.recv_fds(inside, 1, 2)
        if not data:
            raise EOFError
        if len(descriptors) == 2:
            return End(descriptors[0], private=True), descriptors[1]
        for descriptor in descriptors:
            os.close(descriptor)
        raise OSError("this process has no descriptor to spare")


def buffer_is_gone() -> BrokenPipeError:
    return BrokenPipeError(
        "the writer's buffer is gone, so its steps cannot be stored: the process that owned the "
        "buffer has ended, or has dropped it"
    )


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
