"""Prioritized replay needs fewer updates than uniform on the blind cliff walk (Schaul et al. 2016).

In each of n states one action moves on and the other ends the episode. Only the last move is
rewarded. The buffer holds one episode for each of the 2^n action sequences, so one step in about
2^(n+1) has a reward.

    python examples/prioritized_cliff_walk.py
"""

import argparse
import itertools

import numpy as np

import ecore

SAMPLERS = {"uniform": ecore.Uniform(), "prioritized": ecore.Prioritized(alpha=1.0, epsilon=1e-4)}


def every_episode(n, sampler, seed):
    index = ecore.Field((), "int64")
    buffer = ecore.ReplayBuffer(
        2 ** (n + 1), obs=index, action=index, sampler=sampler, gamma=1 - 1 / n, seed=seed
    )
    for actions in itertools.product((0, 1), repeat=n):
        for state, action in enumerate(actions):
            fell = action != state % 2
            won = not fell and state == n - 1
            buffer.add(state, action, float(won), (state + 1) % n, fell or won)
            if fell:
                break
    return buffer


def updates_to_learn(n, sampler, seed):
    """Counts one-step Q-learning updates until the mean squared error is under 0.001."""
    buffer, states = every_episode(n, sampler, seed), np.arange(n)
    truth = np.zeros((n, 2))
    truth[states, states % 2] = buffer.gamma ** (n - 1 - states)
    q = np.random.default_rng(seed).normal(0, 0.1, (n, 2))
    for updates in itertools.count(1):
        step = buffer.sample(1)
        taken = step["obs"][0], step["action"][0]
        error = step["reward"][0] + step["discount"][0] * q[step["next_obs"][0]].max() - q[taken]
        q[taken] += error / 4
        buffer.update_priorities(step["handle"], [abs(error)])  # uniform replay ignores them
        if updates % 10 == 0 and np.mean((q - truth) ** 2) < 1e-3:
            return updates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", type=int, nargs="+", default=[4, 6, 8, 10, 12])
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for n, (name, sampler) in itertools.product(args.states, SAMPLERS.items()):
        updates = [updates_to_learn(n, sampler, seed) for seed in range(args.seeds)]
        print(f"{n} states, {name}: median {np.median(updates):,.0f} updates")


if __name__ == "__main__":
    main()
