"""Two learners share one storage, each with its own priorities (Pardo et al. 2020).

The buffer holds every step of a binary tree of choices. The two learners are rewarded at different
leaves, so a step that surprises one bores the other. With a single set of priorities they erase
each other's; with a channel each they do not.

    python examples/two_learners.py
"""

import argparse
import itertools

import numpy as np

import ecore

LEARNERS = ("left", "right")
PRIORITIZED = ecore.Prioritized(alpha=1.0, epsilon=1e-5)
SAMPLERS = {
    "uniform": ecore.Uniform(),
    "shared priorities": PRIORITIZED,
    "a channel each": dict.fromkeys(LEARNERS, PRIORITIZED),
}


def updates_to_learn(depth, sampler, seed):
    """Counts each learner's updates until both value the root at 0.9 or more, out of 1."""
    # Node 1 is the root, and node i's children are 2i and 2i + 1.
    nodes = np.arange(2, 2 ** (depth + 1))
    goals = dict(zip(LEARNERS, (2**depth, nodes[-1]), strict=True))
    index = ecore.Field((), "int64")
    buffer = ecore.ReplayBuffer(
        len(nodes),
        obs=index,
        action=index,
        extras={name: ecore.Field() for name in LEARNERS},  # each learner's own reward
        sampler=sampler,
        gamma=1.0,
        seed=seed,
    )
    rewards = {name: nodes == goal for name, goal in goals.items()}
    buffer.extend(nodes // 2, nodes % 2, 0 * nodes, nodes, nodes >= 2**depth, extras=rewards)

    tables = {name: np.zeros((nodes[-1] + 1, 2)) for name in LEARNERS}
    for updates in itertools.count(1):
        for name, q in tables.items():
            channel = name if isinstance(sampler, dict) else None
            batch = buffer.sample(8, channel=channel)
            taken, best = (batch["obs"], batch["action"]), q[batch["next_obs"]].max(axis=1)
            error = batch["extras"][name] + batch["discount"] * best - q[taken]
            q[taken] += error / 4
            buffer.update_priorities(batch["handle"], abs(error), channel=channel)
        if all(q[1].max() >= 0.9 for q in tables.values()):
            return updates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=9)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for name, sampler in SAMPLERS.items():
        updates = [updates_to_learn(args.depth, sampler, seed) for seed in range(args.seeds)]
        print(f"{name}: median {np.median(updates):,.0f} updates")


if __name__ == "__main__":
    main()
