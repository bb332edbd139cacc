"""Holds a buffer against the algorithm that builds or loads it.

SB3 builds a custom buffer without the algorithm's `n_steps` and `gamma`, and offers no hook that
sees both objects. So the buffer looks for the algorithm on the call stack. Where none is found, the
checks are skipped, and the buffer assumes nothing about how its actions are scaled.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

# The `train` of these packages' algorithms neither weights its loss nor updates priorities.
_STOCK = ("stable_baselines3.", "sb3_contrib.", "sbx.")
_DEFAULT_GAMMA = 0.99


def algorithm_inside(method: str, variable: str = "self") -> OffPolicyAlgorithm | None:
    """The algorithm whose method of this name has led to this call. SBX has methods of its own."""
    return _variables_of(method, variable).get(variable)


def _variables_of(method: str, variable: str) -> Mapping[str, Any]:
    """The local variables of the nearest call of this name in which `variable` is an algorithm."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(
            frame.f_locals.get(variable), OffPolicyAlgorithm
        ):
            return frame.f_locals
        frame = frame.f_back
    return {}


def builder() -> OffPolicyAlgorithm | None:
    """The algorithm that is building its buffer. Any further buffer is its own business."""
    owner = algorithm_inside("_setup_model")
    return owner if owner is not None and owner.replay_buffer is None else None


class ResetWatch:
    """Notices when an algorithm resets its environments, of which SB3 tells no buffer.

    An off-policy algorithm makes a new `_last_episode_starts` at each reset, and at no other time.
    """

    def __init__(self, owner: OffPolicyAlgorithm) -> None:
        self._owner, self._seen = weakref.ref(owner), owner._last_episode_starts

    def has_reset(self) -> bool:
        """Whether it has done so since the last call."""
        owner, before = self._owner(), self._seen
        if owner is not None:
            self._seen = owner._last_episode_starts
        return self._seen is not before


def check_owner(
    owner: OffPolicyAlgorithm, *, n_steps: int, gamma: float | None, prioritized: bool
) -> None:
    """Raises ValueError if the algorithm and the buffer that it builds disagree."""
    if owner.n_steps not in (1, n_steps):
        raise ValueError(
            f"the algorithm has n_steps={owner.n_steps}, but replay_buffer_kwargs has {n_steps}: "
            "leave one of them out"
        )
    # As in SB3, n-step batches carry the buffer's discount, which then replaces the algorithm's.
    if gamma not in (None, owner.gamma) and (n_steps == 1 or _was_given_gamma(owner)):
        raise ValueError(
            f"gamma in replay_buffer_kwargs must be the algorithm's, {owner.gamma}, got {gamma}: "
            "to the constructor or to load, pass "
            f"replay_buffer_kwargs={{'n_steps': {n_steps}, 'gamma': {owner.gamma}}}"
        )
    if prioritized and _is_stock(owner):
        raise ValueError(
            f"sampler must be uniform for {type(owner).__name__}, which neither weights its loss "
            "nor updates priorities: use PrioritizedDQN or PrioritizedSAC"
        )


def buffer_settings(owner: OffPolicyAlgorithm, loaded: object) -> dict[str, Any]:
    """What this algorithm asks of a loaded buffer, named as in `replay_buffer_kwargs`."""
    present: Any = getattr(owner, "replay_buffer", None)
    own = {"n_steps": owner.n_steps, "sampler": getattr(owner, "sampler", None)}
    has_its_own = present is not loaded and hasattr(present, "_settings")
    given = present._settings() if has_its_own else owner.replay_buffer_kwargs
    gamma = None if _was_given_gamma(owner) else owner.replay_buffer_kwargs.get("gamma")
    return own | given | {"gamma": owner.gamma if gamma is None else gamma}


def _was_given_gamma(owner: OffPolicyAlgorithm) -> bool:
    """Whether the user chose the algorithm's discount, which must then not be passed over."""
    loading = _variables_of("load", "model")
    overridden = {*loading.get("kwargs", ()), *(loading.get("custom_objects") or ())}
    return owner.gamma != _DEFAULT_GAMMA or "gamma" in overridden


def _is_stock(owner: OffPolicyAlgorithm) -> bool:
    return type(owner).train.__module__.startswith(_STOCK)
