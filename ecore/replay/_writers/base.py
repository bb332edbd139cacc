"""What every writer does, whatever carries its steps."""

from __future__ import annotations

import abc
import threading
from collections.abc import Iterable
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ecore._core.checks import as_int
from ecore._core.warning import warn
from ecore.replay._adding import AddsSteps
from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._layout import Layout

Self = TypeVar("Self", bound="Writer")


def repeat_warnings(messages: Iterable[str], warned: set[str]) -> None:
    """Issues a buffer's warnings in the process that caused them, each only once."""
    for message in messages:
        if message not in warned:
            warned.add(message)
            warn(message)


def any_handle() -> int:
    """A writer cannot see the buffer's handles, so `evict` needs a type that holds any of them."""
    return 2**63 - 1


class Writer(AddsSteps, abc.ABC):
    """Adds steps to a buffer in another process. A subclass carries them."""

    def __init__(self, config: Config, batch_size: int, max_pending: int) -> None:
        self._batch_size = as_int(batch_size, "batch_size", 1)
        self._max_pending = as_int(max_pending, "max_pending", 1)
        self._converter = StepConverter(config, Layout(config), any_handle)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._own_envs: set[int] = set()
        # The arguments of the last `end_episodes` that named no environments.
        self._ending_for_new_envs: tuple[Any, bool] | None = None

    @abc.abstractmethod
    def _send_ending(self, rows: StepRows, bootstrap: Any, discard: bool, is_named: bool) -> None:
        """Takes what the converter's `end_episodes` returns."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Returns once every step added so far is stored."""

    @abc.abstractmethod
    def discard_failed(self) -> int:
        """Gives up the call that the buffer has failed to store, so that later ones can follow.

        Returns how many steps are lost, which is 0 if no call has failed. Where steps wait for
        their episode's end, those of that call's episodes go too. The writer's episodes start anew
        after the gap.
        """

    def end_episodes(
        self, env_ids: ArrayLike | None = None, *, bootstrap: Any = None, discard: bool = False
    ) -> None:
        """As `ReplayBuffer.end_episodes`, in order with the steps.

        With no `env_ids` it ends only this writer's environments: those that it has added to, and
        any other just before its first step there.
        """
        rows, bootstrap, discard = self._converter.end_episodes(env_ids, bootstrap, discard)
        with self._lock:
            if env_ids is not None or self._converter.config.num_envs is None:
                self._send_ending(rows, bootstrap, discard, True)
                self._own_envs.update(rows.env_ids.tolist())
            else:
                bootstrap = None if bootstrap is None else bootstrap.copy()
                self._end_some(self._own_envs, bootstrap, discard, is_named=False)
                self._ending_for_new_envs = bootstrap, discard

    def _end_some(self, envs: set[int], bootstrap: Any, discard: bool, *, is_named: bool) -> None:
        if ids := sorted(envs):
            values = None if bootstrap is None else bootstrap[ids]
            self._send_ending(*self._converter.end_episodes(ids, values, discard), is_named)

    def _end_new_envs(self, rows: StepRows) -> None:
        """Call it before the rows are sent."""
        if self._ending_for_new_envs is not None:
            new = set(rows.env_ids.tolist()) - self._own_envs
            self._end_some(new, *self._ending_for_new_envs, is_named=True)
            self._own_envs |= new

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()
