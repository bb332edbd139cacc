"""The calls of the torch, SB3 and Minari adapters. SB3's baselines are its own buffers."""

from __future__ import annotations

import copy
import itertools
import os
import shutil
from typing import Any, ClassVar

import gymnasium
import minari
import numpy as np
import torch
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import ecore
from bench.calls.episodic import DIM, K, Keys
from bench.calls.replay import ACTION, EPISODE, FIELDS, OBS, Ring, Steps
from bench.calls.table import RESEEDING, SAVING, Rows, Scene, Size, both
from ecore.integrations import sb3
from ecore.integrations.minari import from_minari, to_minari
from ecore.integrations.torch import DeviceReplayBuffer, DictionaryModule, Prefetcher, to_tensors

SPACES = {
    "observation_space": gymnasium.spaces.Box(0, 1, (OBS,)),
    "action_space": gymnasium.spaces.Box(-1, 1, (ACTION,)),
}


class Tensors(Steps):
    of = "torch"
    rows: ClassVar[Rows] = {
        "to_tensors": (
            lambda s: to_tensors(s.drawn),
            lambda s: {key: torch.from_numpy(array) for key, array in s.drawn.items()},
        ),
        "torch.Prefetcher.__next__": (
            lambda s: next(s.batches),
            lambda s: [torch.from_numpy(array) for array in s.plain.sample(s.batch)],
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.fill(ecore.ReplayBuffer(size.stored, **FIELDS))
        self.drawn = self.ours.sample(self.batch)
        self.batches = Prefetcher(lambda: self.ours.sample(self.batch))

    def close(self) -> None:
        self.batches.close()
        super().close()


def gather(s: Any, rows: Any) -> list[Any]:
    return [column.flatten(0, 1).index_select(0, rows) for column in s.plain.columns]


class Device(Steps):
    """The device is the CPU here. The baseline is a ring of tensors."""

    of = "torch.DeviceReplayBuffer"
    sampler: ClassVar[Any] = ecore.Uniform()
    rows: ClassVar[Rows] = {
        "__len__": both(lambda s, x: len(x)),
        "sample": (
            lambda s: s.ours.sample(s.batch),
            lambda s: gather(s, torch.randint(len(s.masses), (s.batch,))),
        ),
        "get": (lambda s: s.ours.get(s.handles), lambda s: gather(s, s.places)),
        "state_dict load_state_dict": (
            lambda s: s.ours.load_state_dict(s.ours.state_dict()),
            lambda s: [column.copy_(column.clone()) for column in s.plain.columns],
        ),
        "add": both(lambda s, x: x.add(*s.step())),
        "end_episodes": (
            lambda s: s.ours.end_episodes(),
            lambda s: s.plain.columns[4].__setitem__(s.plain.at - 1, True),
        ),
        "for_env": (
            lambda s: DeviceReplayBuffer.for_env(s.env, s.size.stored, device="cpu"),
            lambda s: [torch.zeros_like(column) for column in s.plain.columns],
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        steps, length = self.vector_steps(size.envs), size.stored // size.envs
        self.step = itertools.cycle([to_tensors(step) for step in steps]).__next__
        self.plain = Ring(*(np.stack([x] * length) for x in steps[0]))
        self.plain.columns = to_tensors(self.plain.columns)
        self.masses = torch.ones(length * size.envs)
        options = {"num_envs": size.envs, "sampler": self.sampler, "autoreset": "disabled"}
        self.ours = DeviceReplayBuffer(length * size.envs, **FIELDS, **options, device="cpu")
        for _ in range(4 * (length // 4 + 1)):
            self.ours.add(*self.step())
        self.handles = self.ours.sample(self.batch)["handle"]
        self.places, self.numbers = to_tensors((self.places % len(self.masses), self.numbers))
        self.env = gymnasium.make("Pendulum-v1")
        self.env.observation_space, self.env.action_space = SPACES.values()


def add_with_masses(s: Any) -> None:
    s.masses.view(len(s.plain), -1)[s.plain.at] = 1
    s.plain.add(*s.step())


def sample_by_masses(s: Any) -> Any:
    rows = torch.multinomial(s.masses, s.batch, replacement=True)
    return gather(s, rows), (s.masses[rows] / s.masses.min()) ** -0.4


class PrioritizedDevice(Device):
    """The baseline keeps no tree, so each of its draws passes over every priority."""

    sampler = ecore.Prioritized()
    rows: ClassVar[Rows] = {
        "sample (prioritized)": (lambda s: s.ours.sample(s.batch), sample_by_masses),
        "update_priorities": (
            lambda s: s.ours.update_priorities(s.handles, s.numbers),
            lambda s: s.masses.__setitem__(s.places, s.numbers**0.6),
        ),
        "state_dict load_state_dict (prioritized)": Device.rows["state_dict load_state_dict"],
        "add (prioritized)": (lambda s: s.ours.add(*s.step()), add_with_masses),
    }


def attend(s: Any) -> Any:
    distances, slots = (torch.cdist(s.inputs, s.weights) ** 2).topk(K, largest=False)
    kernels = 1 / (distances + 1e-3)
    return (kernels * s.values[slots]).sum(dim=1) / kernels.sum(dim=1)


def learn(s: Any, finish: Any) -> None:
    s.ours(s.inputs).sum().backward()
    finish()
    s.ours.zero_grad()


def learn_plainly(s: Any) -> None:
    attend(s).sum().backward()
    s.optimizer.step()
    s.optimizer.zero_grad()


class Module(Keys):
    of = "torch.DictionaryModule"
    rows: ClassVar[Rows] = {
        "forward": (lambda s: s.ours(s.inputs), attend),
        "forward step zero_grad": (lambda s: learn(s, s.ours.step), learn_plainly),
        "forward take_gradients": (lambda s: learn(s, s.ours.take_gradients), learn_plainly),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        dictionary, values = (
            ecore.DifferentiableDictionary(self.count, DIM, k=K),
            self.floats(self.count),
        )
        dictionary.write(self.all, values)
        self.ours = DictionaryModule(dictionary, learning_rate=1e-6)
        tensors = (torch.tensor(x, requires_grad=True) for x in (self.queries, self.all, values))
        self.inputs, self.weights, self.values = tensors
        self.optimizer = torch.optim.SGD([self.weights, self.values], lr=1e-6)


def extend_plainly(s: Any) -> None:
    """SB3's way to move steps between two of its buffers."""
    old = s.plain
    arrays = old.observations, old.next_observations, old.actions, old.rewards, old.dones
    s.spare.reset()
    s.spare.extend(*arrays, [[{}] * old.n_envs] * old.buffer_size)


class Sb3(Steps):
    of = "sb3.ReplayBuffer"
    rows: ClassVar[Rows] = {
        "add": both(lambda s, x: x.add(*s.step())),
        "sample": both(lambda s, x: x.sample(s.batch)),
        "sample_weighted": (
            lambda s: s.ours.sample_weighted(s.batch),
            lambda s: s.plain.sample(s.batch),
        ),
        **SAVING,
        "__deepcopy__": both(lambda s, x: copy.deepcopy(x)),
        **RESEEDING,
        "update_priorities": (
            lambda s: s.weighted.update_priorities(s.handles, s.numbers),
            lambda s: s.ring.update_priorities(s.places, s.numbers),
        ),
        "reset extend_from": (
            lambda s: (s.ours.reset(), s.ours.extend_from(s.plain)),
            extend_plainly,
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        envs, self.ring = min(size.envs, 64), self.plain
        steps = [(x[0], x[3], x[1], x[2], x[4], [{}] * envs) for x in self.vector_steps(envs)]
        self.step, options = itertools.cycle(steps).__next__, {"n_envs": envs, "device": "cpu"}
        self.plain, self.spare = (ReplayBuffer(size.stored, **SPACES, **options) for _ in range(2))
        self.ours = sb3.ReplayBuffer(size.stored, **SPACES, **options)
        self.weighted = sb3.ReplayBuffer(
            size.stored, **SPACES, **options, sampler=ecore.Prioritized()
        )
        for _ in range(4 * (size.stored // envs // 4 + 1)):
            step = self.step()
            for buffer in self.plain, self.ours, self.weighted:
                buffer.add(*step)
        self.handles = self.weighted.sample_weighted(self.batch).handles


class Her(Scene):
    of = "sb3.HerReplayBuffer"
    rows: ClassVar[Rows] = {
        "add": both(lambda s, x: x.add(*s.step())),
        "sample": both(lambda s, x: x.sample(s.size.batch)),
        "add truncate_last_trajectory": both(
            lambda s, x: (x.add(*s.step()), x.truncate_last_trajectory())
        ),
        "__deepcopy__": both(lambda s, x: copy.deepcopy(x)),
        "set_env": both(lambda s, x: (setattr(x, "env", None), x.set_env(s.env))),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.env, steps = DummyVecEnv([lambda: BitFlippingEnv(8)]), []
        obs = self.env.reset()
        for _ in range(8):
            next_obs, reward, _, _ = self.env.step(action := np.zeros(1, int))
            steps.append((obs, next_obs, action, reward, np.array([len(steps) == 7]), [{}]))
            obs = next_obs
        spaces = self.env.observation_space, self.env.action_space
        self.ours, self.plain = (
            kind(size.batch, *spaces, self.env, device="cpu")
            for kind in (sb3.HerReplayBuffer, HerReplayBuffer)
        )
        for buffer, step in itertools.product((self.ours, self.plain), steps * (size.batch // 8)):
            buffer.add(*step)
        self.step = itertools.cycle(steps).__next__


def write_dataset(s: Any, name: str = "calls/plain-v0") -> Any:
    episodes = [
        EpisodeBuffer(
            observations=np.concatenate([obs, next_obs[-1:]]),
            actions=actions,
            rewards=rewards,
            terminations=ended,
            truncations=np.zeros_like(ended),
        )
        for obs, actions, rewards, next_obs, ended in s.plain.runs()
    ]
    return minari.create_dataset_from_buffers(name, episodes, **SPACES)


def written_and_deleted(s: Any, write: Any) -> None:
    shutil.rmtree(write().storage.data_path.parent)


class Minari(Steps):
    of = "minari"
    rows: ClassVar[Rows] = {
        "from_minari": (lambda s: from_minari(s.dataset), lambda s: list(s.dataset)),
        "to_minari": (
            lambda s: written_and_deleted(s, lambda: to_minari(s.ours, "calls/ours-v0", **SPACES)),
            lambda s: written_and_deleted(s, lambda: write_dataset(s)),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size._replace(stored=EPISODE * (1 + size.batch // 256)))
        os.environ["MINARI_DATASETS_PATH"] = str(self.folder)
        self.fill(ecore.ReplayBuffer(self.size.stored, **FIELDS))
        self.dataset = write_dataset(self, "calls/kept-v0")
