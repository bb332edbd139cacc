"""Energy priorities replay the episodes in which the object moved (Zhao and Tresp 2018).

A hand wanders at random on a grid, and now and then pushes a block. Hindsight learns nothing from
an episode in which the block lay still, and most are like that. Drawing episodes by the energy
given to the block spends the updates on the others.

    python examples/energy_priorities.py
"""

import argparse
import itertools

import numpy as np

import ecore

SIDE, LENGTH = 6, 10
MOVES = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
SAMPLERS = {
    "uniform": ecore.Uniform(),
    "energy": ecore.EpisodePrioritized(ecore.TrajectoryEnergy(dt=1.0)),
    # Without a floor, what only the still episodes show is never learnt.
    "energy with a floor": ecore.EpisodePrioritized(ecore.TrajectoryEnergy(dt=1.0), floor=0.1),
}


def step(hand, block, action):
    """Moves each hand one cell, pushing the block if it is in the way and has room."""
    move = MOVES[action]
    pushes = (hand + move == block).all(axis=1, keepdims=True)
    new_hand, new_block = hand + move, block + pushes * move
    ends = np.hstack([new_hand, new_block])
    allowed = ((ends >= 0) & (ends < SIDE)).all(axis=1, keepdims=True)
    return np.where(allowed, new_hand, hand), np.where(allowed, new_block, block)


def observe(hand, block, goal):
    flat = [(0, 0), (0, 1)]  # goals are positions in space, and here the height is 0
    return {"hand": hand, "achieved_goal": np.pad(block, flat), "desired_goal": np.pad(goal, flat)}


def starts(rng, count):
    """A hand, a block away from the walls, and a goal next to the block."""
    hand, block = rng.integers(SIDE, size=(count, 2)), rng.integers(1, SIDE - 1, size=(count, 2))
    hand[(hand == block).all(axis=1)] = 0
    return hand, block, block + MOVES[rng.integers(4, size=count)]


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=1)


def cell(obs):
    """An index into the table of values. Goals are counted from the block."""
    block = obs["achieved_goal"][:, :2]
    return *(obs["hand"] - block).T, *(obs["desired_goal"][:, :2] - block).T


def random_play(rng, episodes, sampler, seed):
    position = ecore.Field((3,), "int64")
    buffer = ecore.ReplayBuffer(
        episodes * LENGTH,
        obs={"hand": ecore.Field(2, "int64"), "achieved_goal": position, "desired_goal": position},
        action=ecore.Field((), "int64"),
        sampler=sampler,
        hindsight=ecore.Hindsight(reached, compute_terminated=reached),
        gamma=0.9,
        num_envs=episodes,
        seed=seed,
    )
    hand, block, goal = starts(rng, episodes)
    for t in range(LENGTH):
        obs, action = observe(hand, block, goal), rng.integers(4, size=episodes)
        hand, block = step(hand, block, action)
        won = reached(block, goal, None)
        buffer.add(obs, action, won, observe(hand, block, goal), False, t == LENGTH - 1)
    return buffer


def success_rate(q, rng, count=500):
    hand, block, goal = starts(rng, count)
    won = np.zeros(count, bool)
    for _ in range(2 * LENGTH):
        hand, block = step(hand, block, q[cell(observe(hand, block, goal))].argmax(axis=1))
        won |= reached(block, goal, None)
    return won.mean()


def run(sampler, episodes, updates, seed):
    """Returns the share of relabelled goals that need a push, and the policy's success rate."""
    rng = np.random.default_rng(seed)
    buffer = random_play(rng, episodes, sampler, seed)
    q, useful = np.zeros((2 * SIDE,) * 4 + (4,)), []
    for _ in range(updates):
        batch = buffer.sample(64)
        obs, best = batch["obs"], q[cell(batch["next_obs"])].max(axis=1)
        won = reached(batch["next_obs"]["achieved_goal"], obs["desired_goal"], None)
        taken = (*cell(obs), batch["action"])
        q[taken] = np.maximum(q[taken], np.where(won, 1.0, batch["discount"] * best))
        needs_push = ~reached(obs["achieved_goal"], obs["desired_goal"], None)
        useful.append(needs_push[batch["relabeled"]].mean())
    return np.mean(useful), success_rate(q, rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=4000)
    parser.add_argument("--updates", type=int, nargs="+", default=[25, 50, 100, 200, 400])
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for updates, (name, sampler) in itertools.product(args.updates, SAMPLERS.items()):
        runs = [run(sampler, args.episodes, updates, seed) for seed in range(args.seeds)]
        useful, success = np.median(runs, axis=0)
        print(f"{updates} updates, {name}: success {success:.0%}, useful goals {useful:.0%}")


if __name__ == "__main__":
    main()
