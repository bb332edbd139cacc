"""Hindsight replay solves bit-flipping where plain replay fails (Andrychowicz et al. 2017).

The agent flips one bit a step, and is rewarded only for matching a random goal. With many bits it
almost never does so by chance, so a plain buffer holds nothing to learn from.

    python examples/hindsight_bit_flipping.py --plot docs/img/bit-flipping.png
"""

import argparse

import numpy as np
import torch

import ecore

ENVS, GAMMA, UPDATES_PER_ROUND = 16, 0.9, 40


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=1)


def reward(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


def inputs(obs):
    return torch.from_numpy(np.hstack([obs["achieved_goal"], obs["desired_goal"]])) * 2.0 - 1.0


def play(network, bits, rng, count, epsilon, buffer=None):
    """Plays `count` episodes side by side, and returns the share that reach their goal."""
    state, goal = rng.integers(2, size=(2, count, bits), dtype=np.int8)
    playing = np.arange(count)
    for t in range(bits):
        obs = {"achieved_goal": state[playing], "desired_goal": goal[playing]}
        action = network(inputs(obs)).argmax(dim=1).numpy()
        explore = rng.random(len(playing)) < epsilon
        action[explore] = rng.integers(bits, size=explore.sum())
        state[playing, action] ^= 1
        next_obs = {"achieved_goal": state[playing], "desired_goal": goal[playing]}
        done = reached(state[playing], goal[playing], None)
        if buffer is not None:
            buffer.add(obs, action, done - 1.0, next_obs, done, t == bits - 1, env_ids=playing)
        playing = playing[~done]
    return 1 - len(playing) / count


def train(bits, rounds, hindsight, seed):
    """Returns the greedy policy's success rate after every tenth round."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    network, target = (
        torch.nn.Sequential(
            torch.nn.Linear(2 * bits, 256), torch.nn.ReLU(), torch.nn.Linear(256, bits)
        )
        for _ in range(2)
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    goal = ecore.Field((bits,), "int8")
    buffer = ecore.ReplayBuffer(
        100_000,
        obs={"achieved_goal": goal, "desired_goal": goal},
        action=ecore.Field((), "int64"),
        # A relabelled goal changes when the episode would have ended, as well as the reward.
        hindsight=ecore.Hindsight(reward, compute_terminated=reached) if hindsight else None,
        gamma=GAMMA,
        num_envs=ENVS,
        seed=seed,
    )

    successes = []
    for round_number in range(1, rounds + 1):
        play(network, bits, rng, ENVS, 0.2, buffer)
        target.load_state_dict(network.state_dict())
        for _ in range(UPDATES_PER_ROUND):
            batch = buffer.sample(128)
            with torch.no_grad():
                best = target(inputs(batch["next_obs"])).amax(dim=1).clamp(-1 / (1 - GAMMA), 0)
            wanted = torch.from_numpy(batch["reward"] + batch["discount"] * best.numpy())
            values = network(inputs(batch["obs"])).gather(1, torch.tensor(batch["action"])[:, None])
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(values[:, 0], wanted).backward()
            optimizer.step()
        if round_number % 10 == 0:
            successes.append(play(network, bits, rng, 200, 0.0))
    return successes


def plot(curves, bits, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    for name, runs in curves.items():
        episodes = 10 * ENVS * np.arange(1, runs.shape[1] + 1)
        axes.plot(episodes, np.median(runs, axis=0), label=name)
        axes.fill_between(episodes, runs.min(axis=0), runs.max(axis=0), alpha=0.2)
    axes.set(xlabel="episodes", ylabel="success rate", title=f"Flipping {bits} bits")
    axes.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=150, help=f"each plays {ENVS} episodes")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    torch.set_num_threads(1)
    curves = {}
    for name, hindsight in (("plain", False), ("hindsight", True)):
        runs = [train(args.bits, args.rounds, hindsight, seed) for seed in range(args.seeds)]
        curves[name] = np.array(runs)
        print(f"{name}: final success by seed", *(f"{run[-1]:.1%}" for run in runs))
    if args.plot:
        plot(curves, args.bits, args.plot)


if __name__ == "__main__":
    main()
