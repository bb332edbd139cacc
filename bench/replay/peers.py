"""The other libraries' replay buffers, filled with the same steps and each used at its fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99

Calls = dict[str, Callable[[], object]]


class Steps(NamedTuple):
    """Consecutive steps, in the order of ecore's `extend` arguments."""

    obs: Any
    action: NDArray[np.float32]
    reward: NDArray[np.float32]
    next_obs: Any
    terminated: NDArray[np.bool_]


def _cpprb(steps: Steps, *, prioritized: bool = False, **options: Any) -> Any:
    import cpprb

    obs = {"shape": steps.obs.shape[1]}
    fields = {"obs": obs, "act": {"shape": steps.action.shape[1]}, "rew": {}, "done": {}}
    if "next_of" not in options:
        fields["next_obs"] = obs
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(len(steps.reward), fields, **options)
    buffer.add(**_cpprb_step(steps))
    return buffer


def _cpprb_step(step: Steps) -> dict[str, Any]:
    return dict(zip(("obs", "act", "rew", "next_obs", "done"), step, strict=True))


def _tianshou(steps: Steps, *, prioritized: bool = False) -> Any:
    from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer

    size, never = len(steps.reward), np.zeros_like(steps.terminated)
    buffer = ReplayBuffer.from_data(
        *(steps.obs.copy(), steps.action.copy(), steps.reward.copy()),
        *(steps.terminated.copy(), never, steps.terminated.copy(), steps.next_obs.copy()),
    )
    if not prioritized:
        return buffer
    weighted = PrioritizedReplayBuffer(size, alpha=ALPHA, beta=BETA)
    weighted.set_batch(buffer._meta)
    weighted._size = size
    return weighted


def _box(array: NDArray[Any]) -> Any:
    from gymnasium.spaces import Box

    return Box(-np.inf, np.inf, array.shape[1:], np.float32)


def _sb3(steps: Steps, **n_step: Any) -> Any:
    from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

    kind = NStepReplayBuffer if n_step else ReplayBuffer
    buffer = kind(len(steps.reward), _box(steps.obs), _box(steps.action), "cpu", **n_step)
    buffer.observations[:, 0], buffer.next_observations[:, 0] = steps.obs, steps.next_obs
    _fill_sb3_scalars(buffer, steps)
    return buffer


def _fill_sb3_scalars(buffer: Any, steps: Steps) -> None:
    """SB3 adds one step at a time, which takes too long at this size."""
    buffer.actions[:, 0], buffer.rewards[:, 0] = steps.action, steps.reward
    buffer.dones[:, 0] = steps.terminated
    buffer.full = True


def uniform(steps: Steps, batch_size: int, step: Steps) -> tuple[Calls, Calls]:
    """The calls that sample a batch, and those that add `step`."""
    from tianshou.data import Batch

    cpprb, shared = _cpprb(steps), _cpprb(steps, next_of="obs")
    tianshou, sb3 = _tianshou(steps), _sb3(steps)
    obs, act, rew, next_obs, done = step
    # Each library gets the step in its own form, made ahead of the timing.
    batch = Batch(obs=obs, act=act, rew=rew, terminated=done, truncated=False, obs_next=next_obs)
    rows = obs[None], next_obs[None], act[None], np.array([rew]), np.array([done]), [{}]
    sample = {
        "cpprb": lambda: cpprb.sample(batch_size),
        "cpprb next_of": lambda: shared.sample(batch_size),
        "Tianshou": lambda: tianshou.sample(batch_size),
        "SB3": lambda: sb3.sample(batch_size),
    }
    add = {
        "cpprb": lambda: cpprb.add(obs=obs, act=act, rew=rew, next_obs=next_obs, done=done),
        "Tianshou": lambda: tianshou.add(batch),
        "SB3": lambda: sb3.add(*rows),
    }
    return sample, add


def prioritized(steps: Steps, initial: NDArray[Any], errors: Callable[[], NDArray[Any]]) -> Calls:
    """The calls that sample a batch and give it new priorities. SB3 has no such buffer."""
    cpprb = _cpprb(steps, prioritized=True, alpha=ALPHA)
    tianshou = _tianshou(steps, prioritized=True)
    cpprb.update_priorities(np.arange(len(initial)), initial)
    tianshou.update_weight(np.arange(len(initial)), initial)
    size = len(errors())
    return {
        "cpprb": lambda: cpprb.update_priorities(cpprb.sample(size, BETA)["indexes"], errors()),
        "Tianshou": lambda: tianshou.update_weight(tianshou.sample(size)[1], errors()),
    }


def n_step(steps: Steps, batch_size: int, n: int) -> Calls:
    """cpprb sums its windows as steps are added, so it samples as fast as at one step.

    Tianshou sums them in its algorithms, not its buffer, after a sample that is already slower.
    """
    cpprb = _cpprb(steps, Nstep={"size": n, "gamma": GAMMA, "rew": "rew", "next": "next_obs"})
    cpprb.on_episode_end()
    sb3 = _sb3(steps, n_steps=n, gamma=GAMMA)
    return {"cpprb": lambda: cpprb.sample(batch_size), "SB3": lambda: sb3.sample(batch_size)}


def hindsight(steps: Steps, length: int, reward: Callable[..., Any]) -> Any:
    """SB3's HerReplayBuffer, holding episodes of `length` steps."""
    from gymnasium import Env
    from gymnasium.spaces import Dict
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Goals(Env):
        observation_space = Dict({key: _box(array) for key, array in steps.obs.items()})
        action_space = _box(steps.action)
        compute_reward = staticmethod(reward)

    size = len(steps.reward)
    spaces = Goals.observation_space, Goals.action_space
    buffer = HerReplayBuffer(size, *spaces, DummyVecEnv([Goals]), "cpu")
    for key in steps.obs:
        buffer.observations[key][:, 0] = steps.obs[key]
        buffer.next_observations[key][:, 0] = steps.next_obs[key]
    _fill_sb3_scalars(buffer, steps)
    buffer.ep_start[:, 0] = np.arange(size) // length * length
    buffer.ep_length[:] = length
    return buffer
