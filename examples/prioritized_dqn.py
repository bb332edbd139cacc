"""Double DQN with prioritized 3-step replay, on Gymnasium vector environments.

    python examples/prioritized_dqn.py                  # CartPole, until it averages 195
    python examples/prioritized_dqn.py --atari qbert    # any ale-py game

Scores are means over the last 100 training episodes, exploration included.
"""

import argparse
import copy
import math
from collections import deque
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import ecore
from ecore.integrations.torch import to_tensors

NUM_ENVS = 8
WINDOW = 100
GAMMA = 0.99


class Settings(NamedTuple):
    """Steps are counted over all environments together."""

    steps: int
    capacity: int
    warm_up: int  # steps before the first update
    explore: ecore.LinearSchedule  # the chance of a random action
    updates: int  # for each step of the vector environment
    batch_size: int
    learning_rate: float
    target_period: int  # updates between copies to the target network
    goal: float


CARTPOLE = Settings(
    steps=200_000,
    capacity=100_000,
    warm_up=1_000,
    explore=ecore.LinearSchedule(1.0, 0.02, 10_000),
    updates=1,
    batch_size=64,
    learning_rate=1e-3,
    target_period=50,
    goal=195,
)
ATARI = Settings(
    steps=10_000_000,
    capacity=1_000_000,
    warm_up=20_000,
    explore=ecore.LinearSchedule(1.0, 0.01, 250_000),
    updates=2,
    batch_size=32,
    learning_rate=6.25e-5,
    target_period=2_000,
    goal=math.inf,
)


class Pixels(nn.Module):
    def forward(self, frames):
        return frames / 255  # Frames stay uint8 in the buffer and on their way to the device.


def cartpole():
    envs = gym.make_vec("CartPole-v1", NUM_ENVS)
    layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)]
    return envs, nn.Sequential(*layers)


def atari(game):
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv(game, NUM_ENVS, reward_clipping=False)
    network = nn.Sequential(Pixels())
    for sizes in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        network.extend([nn.Conv2d(*sizes), nn.ReLU()])
    actions = envs.single_action_space.n
    network.extend([nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, actions)])
    return envs, network


class Agent:
    def __init__(self, network, settings, device):
        self.online = network.to(device)
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate, eps=1.5e-4)
        self.target_period = settings.target_period
        self.device = device
        self.updates = 0

    @torch.no_grad()
    def act(self, obs):
        return self.online(to_tensors(obs, self.device)).argmax(1).cpu().numpy()

    def learn(self, batch):
        """Takes one gradient step, and returns each row's absolute TD error."""
        batch = to_tensors(batch, self.device)
        with torch.no_grad():
            best = self.online(batch["next_obs"]).argmax(1, keepdim=True)
            next_value = self.target(batch["next_obs"]).gather(1, best)[:, 0]
            # The discount already allows for short windows and for termination.
            target = batch["reward"] + batch["discount"] * next_value
        value = self.online(batch["obs"]).gather(1, batch["action"][:, None].long())[:, 0]
        losses = nn.functional.huber_loss(value, target, reduction="none")
        self.optimizer.zero_grad()
        (batch["weight"] * losses).mean().backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % self.target_period == 0:
            self.target.load_state_dict(self.online.state_dict())
        return (value.detach() - target).abs()


def train(envs, agent, settings, seed):
    # for_env reads the spaces and the autoreset mode, and compresses images.
    buffer = ecore.ReplayBuffer.for_env(
        envs,
        settings.capacity,
        sampler=ecore.Prioritized(alpha=0.6, normalize="batch"),
        n_step=3,
        gamma=GAMMA,
        seed=seed,
    )
    beta = ecore.LinearSchedule(0.4, 1.0, settings.steps)
    rng = np.random.default_rng(seed)
    running, scores = np.zeros(NUM_ENVS), deque(maxlen=WINDOW)
    obs, _ = envs.reset(seed=seed)
    progress = tqdm(total=settings.steps, unit="step", disable=None)
    for step in range(NUM_ENVS, settings.steps + NUM_ENVS, NUM_ENVS):
        random_action = rng.integers(envs.single_action_space.n, size=NUM_ENVS)
        explores = rng.random(NUM_ENVS) < settings.explore(step)
        action = np.where(explores, random_action, agent.act(obs))
        next_obs, reward, terminated, truncated, info = envs.step(action)
        # The row after an episode's end only resets its environment, and the buffer drops it.
        buffer.add(obs, action, np.sign(reward), next_obs, terminated, truncated, info=info)
        obs = next_obs

        if step > settings.warm_up:
            for _ in range(settings.updates):
                batch = buffer.sample(settings.batch_size, beta=beta(step))
                buffer.update_priorities(batch["handle"], agent.learn(batch))

        progress.update(NUM_ENVS)
        running += reward
        if (ended := terminated | truncated).any():
            scores.extend(running[ended])
            running[ended] = 0
            progress.set_postfix(score=f"{np.mean(scores):.0f}", refresh=False)
            if len(scores) == WINDOW and np.mean(scores) >= settings.goal:
                break
    progress.close()
    print(f"steps   {step:,}, with {agent.updates:,} updates")
    print(f"buffer  {len(buffer):,} steps in {buffer.nbytes / 1e6:.1f} MB")
    if scores:
        print(f"score   {np.mean(scores):.1f} over the last {len(scores)} episodes")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--atari", metavar="GAME", help="an ale-py name, such as ms_pacman")
    parser.add_argument("--steps", type=int, help="the most to take, over all environments")
    parser.add_argument("--warm-up", type=int, help="steps before the first update")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if args.atari:
        from ale_py.roms import get_all_rom_ids

        if args.atari not in (games := get_all_rom_ids()):
            parser.error(f"unknown game {args.atari!r}; choose from {', '.join(games)}")

    given = {"steps": args.steps, "warm_up": args.warm_up}
    settings = (ATARI if args.atari else CARTPOLE)._replace(
        **{name: value for name, value in given.items() if value is not None}
    )
    torch.manual_seed(args.seed)
    envs, network = atari(args.atari) if args.atari else cartpole()
    train(envs, Agent(network, settings, args.device), settings, args.seed)
    envs.close()


if __name__ == "__main__":
    main()
