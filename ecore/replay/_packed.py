"""Converted calls as plain arrays, on their way from a collector to a buffer elsewhere."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ecore.replay._buffer import ReplayBuffer


class PackedSteps(NamedTuple):
    """The steps of `add` or `extend`, as `records` of shape (time, environment, bytes).

    A record holds the inputs that were given, side by side. `sizes` has the number and the bytes
    of each. `snapshots` is indexed by time and then by environment.
    """

    records: NDArray[np.uint8]
    sizes: list[tuple[int, int]]
    env_ids: NDArray[np.int64]
    pinned: bool
    may_hold_resets: bool
    snapshots: list[list[bytes]] | None

    @property
    def length(self) -> int:
        return len(self.records)

    def at_times(self, index: Any) -> PackedSteps:
        """Some of the time steps. With snapshots, `index` must be a slice."""
        snapshots = self.snapshots and self.snapshots[index]
        return self._replace(records=self.records[index], snapshots=snapshots)

    def in_lanes(self, lanes: NDArray[np.bool_], env_ids: NDArray[np.int64]) -> PackedSteps:
        """Some environments' steps, under new numbers. Shards need this, and have no snapshots."""
        return self._replace(records=self.records[:, lanes], env_ids=env_ids)


class Ending(NamedTuple):
    """A call to `end_episodes`."""

    env_ids: NDArray[np.int64]
    bootstrap: NDArray[np.float32] | None
    discard: bool

    def in_lanes(self, lanes: NDArray[np.bool_], env_ids: NDArray[np.int64]) -> Ending:
        """The call for some of the environments, under new numbers."""
        return Ending(
            env_ids, None if self.bootstrap is None else self.bootstrap[lanes], self.discard
        )


Call: TypeAlias = PackedSteps | Ending


class Intake:
    """Makes packed calls on a buffer. It holds only the parts, so the buffer may be dropped."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._converter, self._writer = buffer._converter, buffer._writer
        self._store = buffer._store_converted_rows

    def store(self, steps: PackedSteps) -> Any:
        """Returns their (time, environment) handles."""
        return self._store(self._converter.unpack(steps))

    def make_calls(self, calls: Iterable[Call]) -> BaseException | None:
        """Makes a writer's calls as a program that catches errors would. Returns the first."""
        first_error, timed_out = None, False
        for call in calls:
            try:
                if isinstance(call, Ending):
                    self._end_episodes(call)
                elif timed_out and not call.pinned:  # Else each would wait as long again.
                    self._writer.skip(self._converter.unpack(call))
                else:
                    self._store_or_skip(call)
            except BaseException as error:
                first_error = first_error or error
                timed_out |= isinstance(error, TimeoutError)
        return first_error

    def _store_or_skip(self, steps: PackedSteps) -> None:
        rows = self._converter.unpack(steps)
        try:
            self._store(rows)
        except BaseException:
            self._writer.skip(rows)
            raise

    def _end_episodes(self, ending: Ending) -> None:
        env_ids = None if self._converter.config.num_envs is None else ending.env_ids
        self._writer.end_episodes(*self._converter.end_episodes(env_ids, *ending[1:]))
