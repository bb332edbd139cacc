from collections.abc import Callable
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._layout import Layout
from ecore.replay._writers.packed import PackedSteps

def none_issued() -> int: ...
def converter_for(config: Config) -> StepConverter: ...

@final
class StepConverter:
    def __new__(
        cls, config: Config, layout: Layout, largest_handle: Callable[[], int]
    ) -> StepConverter: ...
    config: Config
    layout: Layout
    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        extras: Any, info: Any, env_ids: Any, episode_end: Any, priority: Any, duration: Any,
        pinned: bool, bootstrap: Any, snapshot: Any, evict: Any,
    ) -> StepRows: ...  # fmt: skip
    def extend(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any,
        truncated: Any = ..., extras: Any = ..., env_ids: Any = ..., priority: Any = ...,
        duration: Any = ..., pinned: bool = ..., bootstrap: Any = ..., snapshot: Any = ...,
        first: Any = ...,
    ) -> StepRows: ...  # fmt: skip
    def lone_step(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        extras: Any,
        first: Any,
    ) -> StepRows: ...
    def replace(
        self, handles: Any, action: Any, reward: Any, next_obs: Any, terminated: Any,
        truncated: Any, extras: Any, priority: Any, duration: Any,
    ) -> StepRows: ...  # fmt: skip
    def set_rewards(self, handles: Any, rewards: Any) -> StepRows: ...
    def set_extras(self, handles: Any, extras: Any) -> StepRows: ...
    def update_priorities(
        self, handles: Any, priorities: Any, channel: str | None
    ) -> tuple[int, NDArray[np.int64], NDArray[np.float64], float]: ...
    def end_episodes(
        self, env_ids: Any, bootstrap: Any, discard: bool
    ) -> tuple[StepRows, NDArray[np.float32] | None, bool]: ...
    def unpack(self, packed: PackedSteps, handles: Any = None) -> StepRows: ...
    def channel_number(self, name: str | None) -> int: ...
