"""Makes the calls that were packed elsewhere, on the buffer that they were meant for."""

from __future__ import annotations

from typing import Any

from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.queue import ResumableWrite
from ecore.replay._bindings.store import StepStore
from ecore.replay._writers.packed import Call, Ending, PackedSteps


class Intake:
    """Makes packed calls on a buffer. It holds only the parts, so the buffer may be dropped."""

    def __init__(self, converter: StepConverter, store: StepStore) -> None:
        self._converter, self.step_store = converter, store

    def check(self, steps: PackedSteps) -> None:
        self.step_store.check(self._converter.unpack(steps))

    def store(self, steps: PackedSteps) -> Any:
        """Returns their (time, environment) handles."""
        return self.step_store.store(self._converter.unpack(steps))

    def attempt(self, call: Call, write: ResumableWrite) -> None:
        """Makes a writer's call. If that fails, it may be tried again with the same `write`."""
        if isinstance(call, Ending):
            self._end_episodes(call)
        elif self._converter.config.whole_episodes:  # Such a call is stored whole or not at all.
            self.store(call)
        else:
            write.attempt(self.step_store.engine, self._converter.unpack(call))
            self.step_store.check_forecast()

    def discard(self, call: Call, write: ResumableWrite) -> int:
        """Gives up a call that has failed, and returns how many steps are lost."""
        engine, whole_episodes = self.step_store.engine, self._converter.config.whole_episodes
        waiting = engine.count("waiting")
        self._end_episodes(Ending(call.env_ids, None, whole_episodes))
        lost = waiting - engine.count("waiting")
        if isinstance(call, Ending):
            return lost
        self.step_store.skip(self._converter.unpack(call))
        return lost + call.length * len(call.env_ids) - write.rows_done

    def _end_episodes(self, ending: Ending) -> None:
        env_ids = None if self._converter.config.num_envs is None else ending.env_ids
        self.step_store.end_episodes(*self._converter.end_episodes(env_ids, *ending[1:]))
