"""The file behind a collector's queue. It has no name, so it goes with its last user."""

from __future__ import annotations

import os
import tempfile

from ecore.replay._bindings.queue import FRONT_BYTES

#: The ring has room for its bound in steps, within these sizes. The least is for steps whose size
#: is not known beforehand.
LEAST_RING_BYTES, MOST_RING_BYTES = 1 << 20, 16 << 20
_HEADER_BYTES = 256  # About what a step's record takes besides its values.


class QueueFile:
    """A descriptor that closes when it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._close = descriptor, os.close  # `os` may be gone at exit.
        os.set_inheritable(descriptor, False)

    def fileno(self) -> int:
        return self._descriptor

    def __del__(self) -> None:
        self._close(self._descriptor)


def new_queue_file(max_steps: int, step_bytes: int) -> QueueFile:
    ring = min(max(max_steps * (step_bytes + _HEADER_BYTES), LEAST_RING_BYTES), MOST_RING_BYTES)
    size = FRONT_BYTES * (1 + ring // FRONT_BYTES)
    if create := getattr(os, "memfd_create", None):  # The size of /dev/shm does not limit it.
        file = QueueFile(create("ecore-queue"))
        os.ftruncate(file.fileno(), size)
        return file
    with tempfile.TemporaryFile() as temporary:
        temporary.write(bytes(size))  # A full disk must be an error now, and not a signal later.
        temporary.flush()
        return QueueFile(os.dup(temporary.fileno()))
