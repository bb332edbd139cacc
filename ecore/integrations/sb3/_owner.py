"""Refuses an algorithm's options that its buffer would otherwise drop in silence.

SB3 builds a custom buffer without the algorithm's `n_steps` and `gamma`, and offers no hook that
sees both objects. So the buffer looks for the algorithm on the call stack. Nothing is taken from
it: where none is found, the buffer works the same and only these checks are skipped.
"""

from __future__ import annotations

import inspect

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def check_owner(*, n_steps: int, gamma: float | None, prioritized: bool) -> None:
    """Raises ValueError if an algorithm is building this buffer, and the two disagree."""
    owner = _algorithm_being_set_up()
    if owner is None:
        return
    if owner.n_steps not in (1, n_steps):
        raise ValueError(
            f"the algorithm has n_steps={owner.n_steps}, but its buffer has {n_steps}, as SB3 does "
            "not forward it: leave it out, and pass "
            f"replay_buffer_kwargs={{'n_steps': {owner.n_steps}, 'gamma': {owner.gamma}}}"
        )
    if gamma is not None and gamma != owner.gamma:
        raise ValueError(
            f"gamma in replay_buffer_kwargs must be the algorithm's, {owner.gamma}, got {gamma}"
        )
    if prioritized and type(owner).train.__module__.startswith(
        ("stable_baselines3.", "sb3_contrib.")
    ):
        raise ValueError(
            f"sampler must be uniform for {type(owner).__name__}, which neither weights its loss "
            "nor updates priorities: use PrioritizedDQN or PrioritizedSAC"
        )


def _algorithm_being_set_up() -> OffPolicyAlgorithm | None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is OffPolicyAlgorithm._setup_model.__code__:
            algorithm: OffPolicyAlgorithm = frame.f_locals["self"]
            return algorithm
        frame = frame.f_back
    return None
