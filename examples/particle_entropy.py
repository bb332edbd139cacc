"""A particle-entropy bonus from `buffer.nearest` explores a maze that random actions do not.

A point moves through a winding corridor, and is rewarded only at its far end. Q-learning replays
its buffer. With the bonus, a step also earns the distance from where it led to the k-th nearest
stored state, which is large where states are sparse. The bonus is computed as each batch is drawn,
so it fades as a place fills up, and follows the buffer as old steps are evicted.

    python examples/particle_entropy.py
"""

import argparse

import numpy as np

import ecore

SIZE, CORRIDOR = 12, 4  # The side of the square, and the distance between its walls.
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
ENVS, HORIZON = 8, 100
GAMMA, EPSILON, LEARNING_RATE = 0.95, 0.2, 0.5
NEIGHBORS, BONUS_SCALE = 5, 0.01


def move(points, actions, rng):
    """The next points, and whether each is at the goal. The walls' gaps are at alternate ends."""
    moved = np.clip(points + MOVES[actions] + rng.normal(0, 0.1, points.shape), 0, SIZE - 1e-3)
    before, after = points[:, 1] // CORRIDOR, moved[:, 1] // CORRIDOR
    at_gap = np.where(np.minimum(before, after) % 2, moved[:, 0] < 2, moved[:, 0] > SIZE - 2)
    moved = np.where(((before == after) | at_gap)[:, None], moved, points)
    return moved, (moved > SIZE - 2).all(axis=1)


def cells(points):
    return tuple(points.astype(int).T)


def learn(buffer, q, explore):
    batch = buffer.sample(256)
    reward = batch["reward"]
    if explore:
        # A stored state is its own nearest neighbour, so ask for one more. Distances are squared.
        distances, _ = buffer.nearest(batch["next_obs"], NEIGHBORS + 1)
        bonus = np.log1p(np.sqrt(distances[:, -1]))
        # Centring makes crowded places cost something, so that an untried action looks better.
        reward = reward + BONUS_SCALE * (bonus - bonus.mean()) / bonus.std()
    target = reward + batch["discount"] * q[cells(batch["next_obs"])].max(axis=1)
    taken = (*cells(batch["obs"]), batch["action"])
    q[taken] += LEARNING_RATE * (target - q[taken])


def run(explore, rounds, seed):
    """The share of the maze's cells that were visited, and of the last episodes that succeeded."""
    rng = np.random.default_rng(seed)
    buffer = ecore.ReplayBuffer(
        20_000,
        obs=ecore.Field((2,)),
        action=ecore.Field((), "int64"),
        num_envs=ENVS,
        gamma=GAMMA,
        index=ecore.KnnIndex("obs") if explore else None,
        seed=seed,
    )
    q, visited, successes = np.zeros((SIZE, SIZE, len(MOVES))), np.zeros((SIZE, SIZE), bool), []
    for _ in range(rounds):
        points, playing = rng.random((ENVS, 2)), np.arange(ENVS)
        for t in range(HORIZON):
            ties = 1e-9 * rng.random((len(points), len(MOVES)))
            actions = (q[cells(points)] + ties).argmax(axis=1)
            is_random = rng.random(len(points)) < EPSILON
            actions[is_random] = rng.integers(len(MOVES), size=is_random.sum())
            moved, won = move(points, actions, rng)
            buffer.add(points, actions, 1.0 * won, moved, won, t == HORIZON - 1, env_ids=playing)
            visited[cells(moved)] = True
            points, playing = moved[~won], playing[~won]
            if not len(playing):
                break
            if t % 2:
                learn(buffer, q, explore)
        successes.append(1 - len(playing) / ENVS)
    return visited.mean(), np.mean(successes[-5:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40, help=f"each is {ENVS} episodes")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    if min(args.rounds, args.seeds) < 1:
        parser.error("the rounds and the seeds must be at least 1")
    for name, explore in (("ε-greedy", False), ("with the bonus", True)):
        visited, success = np.transpose([run(explore, args.rounds, s) for s in range(args.seeds)])
        print(f"{name}, cells visited: {', '.join(f'{share:.0%}' for share in visited)}")
        print(f"{name}, final success: {', '.join(f'{share:.0%}' for share in success)}")


if __name__ == "__main__":
    main()
