"""What every writer does, whatever carries its steps: check, batch, and wait for a slow buffer."""

from __future__ import annotations

import abc
import threading
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ecore._core.checks import as_int
from ecore._core.warning import warn
from ecore.replay._adding import AddsSteps
from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.packing import StepQueue
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._layout import Layout
from ecore.replay._writers.packed import Call

Self = TypeVar("Self", bound="BatchingWriter")


def repeat_warnings(messages: Iterable[str], warned: set[str]) -> None:
    """Issues a buffer's warnings in the process that caused them, each only once."""
    for message in messages:
        if message not in warned:
            warned.add(message)
            warn(message)


def any_handle() -> int:
    """A writer cannot see the buffer's handles, so `evict` needs a type that holds any of them."""
    return 2**63 - 1


class BatchingWriter(AddsSteps, abc.ABC):
    """Adds steps to a buffer in another process. A subclass carries the messages."""

    def __init__(self, config: Config, batch_size: int, max_pending: int) -> None:
        self._batch_size = as_int(batch_size, "batch_size", 1)
        self._max_pending = as_int(max_pending, "max_pending", 1)
        self._converter = StepConverter(config, Layout(config), any_handle)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._queue = StepQueue(self._converter.config)
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._warned_of_unsent = False

    @abc.abstractmethod
    def _send(self, calls: list[Call]) -> None:
        """Starts a message on its way."""

    @abc.abstractmethod
    def _wait_until(self, most_pending: int) -> None:
        """Waits until at most so many messages are not yet stored. Raises what the others did."""

    def end_episodes(
        self, env_ids: ArrayLike | None = None, *, bootstrap: Any = None, discard: bool = False
    ) -> None:
        """As `ReplayBuffer.end_episodes`, and sent at once after the steps before it.

        With no `env_ids` it ends every environment's episode, other collectors' too.
        """
        ending = self._converter.end_episodes(env_ids, bootstrap, discard)
        with self._lock:
            self._wait_until(self._max_pending - 1)
            self._queue.put_ending(*ending)
            self._send(self._queue.take())

    def flush(self) -> None:
        """Returns once every step added so far is stored."""
        with self._lock:
            if self._queue:
                self._send(self._queue.take())
            self._wait_until(0)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def __del__(self) -> None:
        if hasattr(self, "_queue"):  # The constructor may have refused its arguments.
            self._warn_of_unsent()

    def _warn_of_unsent(self) -> None:
        # It cannot send them now: a finaliser that waits for another process may deadlock.
        if self._queue and not self._warned_of_unsent:
            self._warned_of_unsent = True
            message = f"a writer was dropped with {len(self._queue)} steps unsent: flush() it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _store_converted_rows(self, rows: StepRows) -> None:
        with self._lock:
            if not self._queue.put(rows, self._batch_size):
                # Waiting may raise. It comes first, so that the call can simply be made again.
                self._wait_until(self._max_pending - 1)
                self._queue.put(rows)
                self._send(self._queue.take())
