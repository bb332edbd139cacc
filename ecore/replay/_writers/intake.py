"""Makes the calls that collectors have packed, on the buffer that they were meant for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.store import StepStore
from ecore.replay._writers.packed import Call, Ending, PackedSteps


class Intake:
    """Makes packed calls on a buffer. It holds only the parts, so the buffer may be dropped."""

    def __init__(self, converter: StepConverter, store: StepStore) -> None:
        self._converter, self._store = converter, store

    def abandon(self) -> None:
        """Ends any wait for the learner, once the buffer is dropped."""
        if self._store.waiter is not None:
            self._store.waiter.is_abandoned = True

    def check(self, steps: PackedSteps) -> None:
        self._store.check(self._converter.unpack(steps))

    def store(self, steps: PackedSteps) -> Any:
        """Returns their (time, environment) handles."""
        return self._store.store(self._converter.unpack(steps))

    def make_calls(self, calls: Iterable[Call]) -> BaseException | None:
        """Makes a writer's calls as a program that catches errors would. Returns the first."""
        first_error, timed_out = None, False
        for call in calls:
            try:
                if isinstance(call, Ending):
                    self._end_episodes(call)
                elif timed_out and not call.pinned:  # Else each would wait as long again.
                    self._store.skip(self._converter.unpack(call))
                else:
                    self._store_or_skip(call)
            except BaseException as error:
                first_error = first_error or error
                timed_out |= isinstance(error, TimeoutError)
        return first_error

    def _store_or_skip(self, steps: PackedSteps) -> None:
        rows = self._converter.unpack(steps)
        try:
            self._store.store(rows)
        except BaseException:
            self._store.skip(rows)
            raise

    def _end_episodes(self, ending: Ending) -> None:
        env_ids = None if self._converter.config.num_envs is None else ending.env_ids
        self._store.end_episodes(*self._converter.end_episodes(env_ids, *ending[1:]))
