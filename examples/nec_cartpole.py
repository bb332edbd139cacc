"""Neural episodic control (Pritzel et al. 2017) on CartPole.

A small network turns observations into keys, and a differentiable dictionary per action turns keys
into values. New returns are written straight into the dictionary, which makes learning fast.
Gradients then tune the network, the keys and the values together.

    python examples/nec_cartpole.py

Each seed stops at a mean return of 195 over 20 episodes, where 200 is the most. The curves go to
results/nec_cartpole.png.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure

import ecore
from ecore.integrations.torch import DictionaryModule

CAPACITY = 50_000
KEY_WIDTH = 8
NEIGHBORS = 30
GAMMA = 0.98
N_STEP = 100
LEARNING_RATE = 1e-4
BATCH = 32
STEPS_PER_UPDATE = 16
EXPLORING_EPISODES = 40
GOAL, WINDOW = 195, 20
# Roughly how far each number strays while the pole is up.
OBSERVATION_SCALE = np.array([2.4, 2.0, 0.2, 1.5], np.float32)
# Spreads the first keys out, so that their squared distances are well above the kernel's delta.
KEY_SCALE = 4.0


class Agent:
    def __init__(self, num_actions, seed, backend):
        torch.manual_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.encoder = torch.nn.Sequential(
            torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, KEY_WIDTH)
        )
        self.dictionary = ecore.DifferentiableDictionary(
            CAPACITY, KEY_WIDTH, num_actions, k=NEIGHBORS, backend=backend
        )
        self.head = DictionaryModule(self.dictionary, learning_rate=LEARNING_RATE)
        parameters = [*self.encoder.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE)
        self.replay = ecore.ReplayBuffer(
            CAPACITY,
            obs=ecore.Field((4,), "float32"),
            action=ecore.Field((), "int64"),
            extras={"target": ecore.Field((), "float32")},
            seed=seed,
        )

    def embed(self, observations):
        return KEY_SCALE * self.encoder(torch.from_numpy(observations / OBSERVATION_SCALE))

    @torch.no_grad()
    def act(self, observation, epsilon):
        if self.rng.random() < epsilon:
            return int(self.rng.integers(self.dictionary.num_actions))
        return int(self.dictionary.estimate(self.embed(observation)).argmax())

    @torch.no_grad()
    def remember(self, observations, actions, rewards, terminated):
        """Writes an episode's n-step returns. `observations` includes the last one."""
        keys, steps = self.embed(observations), np.arange(len(rewards))
        values = self.dictionary.estimate(keys, touch=False).max(axis=1)
        if terminated:  # The time limit is no failure, so there the estimate stays.
            values[-1] = 0
        ends = np.minimum(steps + N_STEP, len(rewards))
        sums = np.convolve(rewards[::-1], GAMMA ** np.arange(N_STEP))[steps][::-1]
        targets = sums + GAMMA ** (ends - steps) * values[ends]
        self.dictionary.write(keys[:-1], targets, actions)

        last = steps == steps[-1]
        transitions = observations[:-1], actions, rewards, observations[1:]
        self.replay.extend(
            *transitions, last & terminated, last & (not terminated), extras={"target": targets}
        )

    def train(self):
        batch = self.replay.sample(BATCH)
        values = self.head(self.embed(batch["obs"]), batch["action"])
        targets = torch.from_numpy(batch["extras"]["target"])
        self.optimizer.zero_grad()
        torch.nn.functional.smooth_l1_loss(values, targets).backward()
        self.optimizer.step()
        self.head.step()  # This moves the stored keys and values.


def learn(seed, max_episodes, backend):
    """Returns each episode's score."""
    env = gym.make("CartPole-v1", max_episode_steps=200)
    env.reset(seed=seed)
    agent = Agent(int(env.action_space.n), seed, backend)
    scores = []
    while len(scores) < max_episodes and sum(scores[-WINDOW:]) < GOAL * WINDOW:
        epsilon = max(0.01, 1 - len(scores) / EXPLORING_EPISODES)
        observations, actions, rewards = [env.reset()[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(agent.act(observations[-1], epsilon))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        agent.remember(np.array(observations), actions, np.array(rewards), terminated)
        for _ in range(len(actions) // STEPS_PER_UPDATE):
            agent.train()
        scores.append(sum(rewards))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--episodes", type=int, default=500, help="the most per seed")
    parser.add_argument("--backend", default="auto", help="`python -m ecore` lists them")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    args = parser.parse_args()
    if min(args.seeds, args.episodes) < 1:
        parser.error("--seeds and --episodes must be at least 1")
    torch.set_num_threads(1)  # The network is too small to gain from more.

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for seed in range(args.seeds):
        scores = learn(seed, args.episodes, args.backend)
        means = [np.mean(scores[: i + 1][-WINDOW:]) for i in range(len(scores))]
        steps = np.cumsum(scores, dtype=int)  # Each step pays 1.
        print(f"seed {seed}: mean {means[-1]:.1f} after {len(scores)} episodes, {steps[-1]} steps")
        axes.plot(steps, means, label=f"seed {seed}")
    axes.axhline(GOAL, color="grey", linestyle="--")
    axes.set(title="NEC on CartPole", xlabel="steps", ylabel=f"mean of the last {WINDOW} returns")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "nec_cartpole.png", dpi=100)


if __name__ == "__main__":
    main()
