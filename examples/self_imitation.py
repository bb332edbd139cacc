"""Self-imitation turns one lucky episode into a policy (Oh et al. 2018).

A lock opens after eight right choices out of two, so a random policy opens it once in 256 episodes.
A tabular actor-critic learns a little from each such episode and forgets it. With self-imitation it
also replays the steps whose return beat its own estimate, until they no longer do.

    python examples/self_imitation.py
"""

import argparse
import itertools

import numpy as np

import ecore

GAMMA, LEARNING_RATE = 0.95, 0.1


def policy(logits):
    """The chance of action 1."""
    return 1 / (1 + np.exp(-logits))


def episodes_to_learn(length, imitate, seed):
    """Counts episodes until the policy opens the lock at least half of the time."""
    rng = np.random.default_rng(seed)
    code, logits, values = rng.integers(2, size=length), np.zeros(length), np.zeros(length)
    index = ecore.Field((), "int64")
    buffer = ecore.ReplayBuffer(
        1000,
        obs=index,
        action=index,
        sampler=ecore.Prioritized(),
        admission=ecore.WholeEpisodes(admit="positive_reward"),
        gamma=GAMMA,
        seed=seed,
    )

    def improve(states, actions, advantages):
        logits[states] += LEARNING_RATE * advantages * (actions - policy(logits[states]))
        values[states] += LEARNING_RATE * advantages / 10

    for episode in itertools.count(1):
        actions = (rng.random(length) < policy(logits)).astype(int)
        wrong = np.flatnonzero(actions != code)
        states = np.arange(wrong[0] + 1 if len(wrong) else length)
        actions, last, opened = actions[states], states == states[-1], len(wrong) == 0
        improve(states, actions, opened * GAMMA ** states[::-1] - values[states])

        if imitate:
            buffer.extend(states, actions, last * opened, states + 1, last)
        if len(buffer):
            batch = buffer.sample(8)
            advantages = np.maximum(batch["return"] - values[batch["obs"]], 0)
            improve(batch["obs"], batch["action"], batch["weight"] * advantages)
            buffer.update_priorities(batch["handle"], advantages)
        if policy(np.where(code, logits, -logits)).prod() >= 0.5:
            return episode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for name, imitate in (("actor-critic", False), ("with self-imitation", True)):
        episodes = [episodes_to_learn(args.length, imitate, seed) for seed in range(args.seeds)]
        print(f"{name}: median {np.median(episodes):,.0f} episodes")


if __name__ == "__main__":
    main()
