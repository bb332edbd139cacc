"""The collector's side: the writer that `ReplayBuffer.writer` makes."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import context
from typing import Any, NoReturn

from ecore._core.forks import call_in_forked_children
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config, decode, encode
from ecore.replay._writers.base import Writer
from ecore.replay._writers.link import Link
from ecore.replay._writers.pipes import End


def _stays_with_the_owner(*arguments: object) -> NoReturn:
    raise AssertionError("a collector never runs the buffer's callbacks")


def portable_options(config: Config) -> dict[str, Any]:
    """What a collector needs of the options: no function of the user's, and no room for steps."""
    options = config.options() | {"capacity": 1}
    return {name: encode(value, name, {}) for name, value in options.items()}


class ProcessWriter(Writer):
    """Adds steps to a buffer that another process owns. `ReplayBuffer.writer` makes one."""

    def __init__(
        self, entrance: End, options: dict[str, Any], batch_size: int, max_pending: int
    ) -> None:
        decoded = {
            name: decode(one, lambda _: _stays_with_the_owner) for name, one in options.items()
        }
        super().__init__(Config(**decoded), batch_size, max_pending)
        self._entrance, self._options = entrance, options
        # The queue belongs to the parent.
        call_in_forked_children(ProcessWriter._start_afresh, self)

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

    def _store_converted_rows(self, rows: StepRows) -> None:
        if self._link is not None and self._link.outbox.put_steps(rows):
            return
        with self._lock:
            self._end_new_envs(rows)
            outbox = self._connected().outbox
            self._put_when_granted(lambda: outbox.put_steps(rows), rows, to_end=False)

    def _send_ending(self, rows: StepRows, bootstrap: Any, discard: bool, is_named: bool) -> None:
        link = self._connected()

        def put() -> bool:
            return link.outbox.put_ending(rows, bootstrap, discard, is_named)

        if is_named:
            self._put_when_granted(put, rows, to_end=True)
        else:
            link.wait_until(put)

    def _connected(self) -> Link:
        if self._link is None:
            max_steps = min(self._batch_size * self._max_pending, 2**62)
            self._link = Link(self._entrance, self._converter, max_steps)
        return self._link

    def _put_when_granted(self, put: Callable[[], bool], rows: StepRows, *, to_end: bool) -> None:
        link, is_put = self._connected(), False

        def is_put_or_recalled() -> bool:
            nonlocal is_put
            is_put = put()
            return is_put or not link.outbox.is_granted(rows, to_end)

        while not is_put:
            if not link.outbox.is_granted(rows, to_end):
                link.ask_for_streams(rows, to_end)
                self._own_envs.update(rows.env_ids.tolist())
            link.wait_until(is_put_or_recalled)

    def flush(self) -> None:
        """Returns once every step added so far is visible. They are stored without it too."""
        with self._lock:
            if self._link is not None:
                self._link.flush()

    def discard_failed(self) -> int:
        with self._lock:
            return 0 if self._link is None else self._link.hear(discard=True)

    def __exit__(self, *exception: object) -> None:
        """Flushes, and lets other collectors have this one's environments."""
        try:
            # The queued steps are safe, so a job that is told to stop need not wait for them.
            if not isinstance(exception[1], KeyboardInterrupt | SystemExit | TimeoutError):
                self.flush()
        finally:
            if self._link is not None:
                self._link.outbox.put_release()
