"""Ape-X (Horgan et al. 2018) on CartPole: Ray collectors feed one learner through a sharded buffer.

    scripts/loopback-only python examples/apex_ray.py    # on this machine, with no network
    RAY_ADDRESS=auto python examples/apex_ray.py         # on your cluster

Each collector explores at its own rate and gives its steps their first priorities. The learner
runs double Q-learning on prioritized 3-step windows.
"""

import argparse
import collections
import copy
import time

import gymnasium as gym
import numpy as np
import ray
import torch

import ecore
from ecore.integrations.ray import ShardedReplayBuffer

GAMMA = 0.99
ENVS_PER_COLLECTOR = 4
STEPS_PER_ROUND = 64  # Of each environment, between two refreshes of a collector's weights.
UPDATES_PER_ROUND = 32
SOLVED = 195


def make_envs(count):
    # With same-step autoreset every row is a real transition, and `info` has the final observation.
    return gym.make_vec("CartPole-v1", count, "sync", vector_kwargs={"autoreset_mode": "SameStep"})


def q_values(layers, obs):
    """The network in NumPy, so that collectors need no torch."""
    for weight, bias in layers[:-1]:
        obs = np.maximum(obs @ weight.T + bias, 0)
    return obs @ layers[-1][0].T + layers[-1][1]


@ray.remote
class Collector:
    def __init__(self, buffer, number, epsilon, seed):
        self.writer = buffer.writer(batch_size=STEPS_PER_ROUND * ENVS_PER_COLLECTOR)
        # No two collectors may write to one stream.
        self.env_ids = number * ENVS_PER_COLLECTOR + np.arange(ENVS_PER_COLLECTOR)
        self.epsilon = epsilon
        self.random = np.random.default_rng([seed, number])
        self.envs = make_envs(ENVS_PER_COLLECTOR)
        self.obs, _ = self.envs.reset(seed=int(self.random.integers(2**31)))
        self.returns = np.zeros(ENVS_PER_COLLECTOR)

    def collect(self, layers):
        """Plays one round, and returns the scores of the episodes that ended."""
        scores = []
        q = q_values(layers, self.obs)
        for _ in range(STEPS_PER_ROUND):
            explore = self.random.random(len(q)) < self.epsilon
            action = np.where(explore, self.random.integers(2, size=len(q)), q.argmax(axis=1))
            next_obs, reward, terminated, truncated, info = self.envs.step(action)
            next_q = q_values(layers, next_obs)
            target = reward + GAMMA * ~terminated * next_q.max(axis=1)
            # Only a first guess: at a time limit, next_obs is already the next episode's.
            error = np.abs(target - q[np.arange(len(q)), action])
            step = self.obs, action, reward, next_obs, terminated, truncated
            self.writer.add(*step, info=info, env_ids=self.env_ids, priority=error)

            self.returns += reward
            ended = terminated | truncated
            scores += self.returns[ended].tolist()
            self.returns[ended] = 0
            self.obs, q = next_obs, next_q
        self.writer.flush()
        return scores


class Learner:
    def __init__(self, buffer):
        nn = torch.nn
        self.buffer = buffer
        self.online = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), 1e-3)

    def layers(self):
        linear = self.online[::2]
        return [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in linear]

    def update(self):
        sampled = self.buffer.sample(256)
        batch = {key: torch.from_numpy(array) for key, array in sampled.items()}
        with torch.no_grad():
            best = self.online(batch["next_obs"]).argmax(dim=1, keepdim=True)
            later = self.target(batch["next_obs"]).gather(1, best)[:, 0]
            target = batch["reward"] + batch["discount"] * later
        q = self.online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        loss = torch.nn.functional.huber_loss(q, target, reduction="none")
        self.optimizer.zero_grad()
        (batch["weight"] * loss).mean().backward()
        self.optimizer.step()
        # Collectors have written since the draw. Handles of steps that they evicted are skipped.
        self.buffer.update_priorities(sampled["handle"], (target - q).abs())

    def train(self):
        for _ in range(UPDATES_PER_ROUND):
            self.update()
        self.target.load_state_dict(self.online.state_dict())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=200, help="it stops sooner once solved")
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    ray.init(include_dashboard=False)  # It joins the cluster at RAY_ADDRESS, if that is set.

    buffer = ShardedReplayBuffer.for_env(
        make_envs(args.collectors * ENVS_PER_COLLECTOR),
        100_000,
        shards=args.shards,
        sampler=ecore.Prioritized(alpha=0.6),
        n_step=3,
        gamma=GAMMA,
        seed=args.seed,
    )
    learner = Learner(buffer)
    # A collector that cannot be scheduled would never answer, so they share the CPUs there are.
    share = min(1, ray.cluster_resources()["CPU"] / args.collectors) * 0.99
    collectors = [
        Collector.options(num_cpus=share).remote(buffer, number, epsilon, args.seed)
        for number, epsilon in enumerate(np.geomspace(0.02, 0.4, args.collectors))
    ]

    start = time.perf_counter()
    recent = collections.deque(maxlen=20)  # The scores of the collector that explores least.
    score = 0.0
    for done in range(1, args.rounds + 1):
        playing = [collector.collect.remote(learner.layers()) for collector in collectors]
        if done > 1:
            learner.train()  # While they play.
        recent += ray.get(playing)[0]
        score = np.mean(recent) if recent else 0.0
        steps = done * STEPS_PER_ROUND * ENVS_PER_COLLECTOR * args.collectors
        if done % 10 == 0:
            print(f"{steps:>8,} steps  mean of the last {len(recent)} episodes: {score:.0f}")
        if score >= SOLVED:
            break
    outcome = "solved" if score >= SOLVED else "not solved"
    print(
        f"{outcome}: score {score:.0f} after {steps:,} steps, {time.perf_counter() - start:.0f} s"
    )
    print(f"The buffer ends with {len(buffer):,} steps on {buffer.shards} shards.")


if __name__ == "__main__":
    main()
