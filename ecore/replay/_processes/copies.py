"""Tells a child process that what it adds to its copy of a buffer never reaches the parent."""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING, Any

from ecore._core.warning import warn
from ecore.replay._bindings.rows import StepRows

if TYPE_CHECKING:
    from ecore.replay._buffer import ReplayBuffer

#: By id, since a user's subclass may be unhashable.
buffers: weakref.WeakValueDictionary[int, ReplayBuffer] = weakref.WeakValueDictionary()


class FirstStore:
    """Stands in for a copied buffer's store until it has warned, so that no other add pays."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, self._store = weakref.ref(buffer), buffer._store_converted_rows

    def __call__(self, rows: StepRows) -> Any:
        if (buffer := self._buffer()) is not None:
            warn_if_copied(buffer)
        return self._store(rows)


def mark_as_copy(buffer: ReplayBuffer) -> None:
    buffer._receiver = None
    if not isinstance(buffer._store_converted_rows, FirstStore):
        buffer._store_converted_rows = FirstStore(buffer)


def warn_if_copied(buffer: ReplayBuffer) -> None:
    if isinstance(first := buffer._store_converted_rows, FirstStore):
        buffer._store_converted_rows = first._store
        warn(
            "this process has its own copy of the replay buffer, so the parent process will not "
            "see the steps that are added here. To send them there, call an ecore.ReplayBuffer's "
            "writer() in the parent, and pass the writer to this process"
        )


def _after_fork_in_child() -> None:
    for buffer in list(buffers.values()):
        mark_as_copy(buffer)


os.register_at_fork(after_in_child=_after_fork_in_child)
