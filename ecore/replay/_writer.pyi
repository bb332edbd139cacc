from typing import Any, final

from ecore.replay._config import Config
from ecore.replay._engine import Engine
from ecore.replay._judge import Judge
from ecore.replay._layout import Layout

@final
class Writer:
    def __new__(
        cls, engine: Engine, config: Config, layout: Layout, judge: Judge | None
    ) -> Writer: ...
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        info: Any,
        env_ids: Any,
        episode_end: Any,
        priority: Any,
        duration: Any,
        pinned: bool,
        bootstrap: Any,
        snapshot: Any,
        evict: Any,
    ) -> Any: ...
    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        env_ids: Any,
        priority: Any,
        duration: Any,
        pinned: bool,
        bootstrap: Any,
        snapshot: Any,
        first: Any,
    ) -> Any: ...
    def replace(
        self,
        handles: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        priority: Any,
        duration: Any,
    ) -> Any: ...
    def set_extras(self, handles: Any, extras: Any) -> int: ...
    def update_priorities(self, handles: Any, priorities: Any, channel: str | None) -> int: ...
    def end_episodes(self, env_ids: Any, bootstrap: Any, discard: bool) -> None: ...
