"""`add` and `extend`, for every class that takes steps."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.rows import StepRows


class AddsSteps:
    """Converts steps. A subclass says how they are stored, and what its calls return."""

    _converter: StepConverter

    def _store_converted_rows(self, rows: StepRows) -> Any:
        raise NotImplementedError

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        extras: Any = None,
        info: Any = None,
        env_ids: ArrayLike | None = None,
        episode_end: Any = None,
        priority: Any = None,
        duration: Any = None,
        pinned: bool = False,
        bootstrap: Any = None,
        snapshot: Any = None,
        evict: ArrayLike | None = None,
    ) -> Any:
        """Stores one step of each environment, and returns its handle or their (n,) int64 handles.

        A handle is -1 for a row that only reset its environment, or that waits for its episode.
        `env_ids` names a subset of the environments; with one integer, the arguments have no
        environment axis. `truncated` may be left out, unless a vector environment resets itself.
        `info` is what the environment's step returned: its "final_obs" or "final_observation"
        replaces `next_obs`, and same-step autoreset needs one. `episode_end` tells which
        environments really reset, if not just those that terminated or were truncated; ale-py's
        `info` tells that by itself.

        `priority` serves every channel, or is a dict by channel. `bootstrap` is the value of
        `next_obs`, for the returns of an episode that ends here without terminating. `snapshot`
        is bytes, or a list of them. `evict` gives the handle whose place each step takes.

        Raises ValueError, TypeError or IndexError, and changes nothing, if any argument is bad, or
        if a row may be a step that never happened. A child process's copy raises RuntimeError.
        A writer returns None, since it does not wait for the handles.
        """
        rows = self._converter.add(
            obs, action, reward, next_obs, terminated, truncated, extras, info, env_ids,
            episode_end, priority, duration, pinned, bootstrap, snapshot, evict,
        )  # fmt: skip
        return self._store_converted_rows(rows)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        extras: Any = None,
        env_ids: ArrayLike | None = None,
        priority: Any = None,
        duration: Any = None,
        pinned: bool = False,
        bootstrap: Any = None,
        snapshot: Any = None,
    ) -> Any:
        """As `add`, with a leading time axis. Returns (T,) or (T, n) int64 handles.

        With an environment axis the rows are a rollout, whose reset rows are treated as `add`
        treats them. Without one, every row is a real transition. If there are more rows than the
        buffer holds, the earliest handles are stale already.
        """
        rows = self._converter.extend(
            obs, action, reward, next_obs, terminated, truncated, extras, env_ids, priority,
            duration, pinned, bootstrap, snapshot,
        )  # fmt: skip
        return self._store_converted_rows(rows)
