"""Stable-Baselines3's Atari DQN with its default buffer and with ecore's.

The emulator and the network take nearly all of a step, and vary between two runs by more than
either buffer costs. So one run feeds both buffers: every `add` and `sample` goes to each, and is
timed. A buffer's steps per second count its own calls plus all the time that the two share.
"""

from __future__ import annotations

import gc
import time
from collections import Counter
from typing import Any

import ale_py
import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from bench.harness import Report, in_fresh_process, resident_bytes
from bench.report.results import Amount
from ecore.integrations.sb3 import ReplayBuffer

GAME = "MsPacman"
STOCK, OURS = "SB3", "ecore"


class Both:
    """Stands in for a buffer, and times each call on each of the real ones."""

    def __init__(self, buffers: dict[str, Any]) -> None:
        self.buffers = buffers
        self.calls: Counter[str] = Counter()
        self.seconds: Counter[tuple[str, str]] = Counter()

    def add(self, *arguments: Any) -> None:
        self._call("add", *arguments)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        return self._call("sample", batch_size, env)

    def _call(self, method: str, *arguments: Any) -> Any:
        # The second to go finds the arguments in the cache, so they take turns to be first.
        self.calls[method] += 1
        for name in sorted(self.buffers, reverse=self.calls[method] % 2 == 0):
            start = time.perf_counter()
            result = getattr(self.buffers[name], method)(*arguments)
            self.seconds[name, method] += time.perf_counter() - start
        return result


def train(game: str, warm_up: int, timed: int) -> dict[str, dict[str, float]]:
    """Each buffer's seconds per step, add and sample while training, and its resident bytes."""
    gymnasium.register_envs(ale_py)
    env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=0), 4)
    size = warm_up + timed
    model = DQN("CnnPolicy", env, buffer_size=size, learning_starts=warm_up, seed=0, device="cpu")
    ours = ReplayBuffer(size, model.observation_space, model.action_space, model.device)
    model.replay_buffer = both = Both({STOCK: model.replay_buffer, OURS: ours})
    del ours
    model.learn(warm_up)

    both.calls.clear()
    both.seconds.clear()
    start = time.perf_counter()
    model.learn(timed, reset_num_timesteps=False)
    shared = time.perf_counter() - start - both.seconds.total()

    results = {}
    for name in (OURS, STOCK):
        own = {method: both.seconds[name, method] for method in both.calls}
        results[name] = {method: own[method] / both.calls[method] for method in own}
        results[name]["step"] = (shared + sum(own.values())) / timed
        results[name]["bytes"] = _bytes_held(both.buffers, name)
    return results


def _bytes_held(buffers: dict[str, Any], name: str) -> int:
    """What the process gives back when the buffer goes, or its own count if that is more."""
    counted = buffers[name].memory.nbytes if name == OURS else 0
    gc.collect()
    before = resident_bytes()
    del buffers[name]
    gc.collect()
    return max(before - resident_bytes(), counted)


def run(report: Report, quick: bool) -> None:
    warm_up, timed = (200, 16) if quick else (19_000, 1_000)
    report.section(f"Stable-Baselines3's DQN on Ms. Pac-Man, {warm_up + timed:,} steps")
    results = in_fresh_process(train, GAME, warm_up, timed)
    ours, stock = results[OURS], results[STOCK]
    report.figure(
        "Less buffer memory",
        stock["bytes"] / ours["bytes"],
        "×",
        at_least=20,
        ours=Amount(ours["bytes"] / 1e6, "MB"),
        peers={STOCK: Amount(stock["bytes"] / 1e6, "MB")},
    )
    report.figure(
        "Training steps per second, against stock",
        100 * stock["step"] / ours["step"],
        "%",
        at_least=100,
        ours=Amount(1 / ours["step"], "/s"),
        peers={STOCK: Amount(1 / stock["step"], "/s")},
    )
    report.speedup("Add one step", ours["add"], {STOCK: stock["add"]})
    report.speedup("Sample 32 as tensors", ours["sample"], {STOCK: stock["sample"]})
