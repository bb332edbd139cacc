"""Model-free episodic control (Blundell et al. 2016) on Atari.

The agent has no network. It projects each frame to 64 numbers, remembers the best return that each
action has earned there, and in a new state averages its 11 nearest memories.

    python examples/mfec_atari.py --game ms_pacman --steps 250000

It writes the learning curve to results/mfec_<game>.png, and its data to results/mfec_<game>.json.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
from ale_py.roms import get_all_rom_ids
from ale_py.vector_env import AtariVectorEnv
from matplotlib.figure import Figure
from tqdm import tqdm

import ecore

KEY_WIDTH = 64
EPSILON = 0.005
ACTION_REPEAT = 4
WINDOW = 20  # scores are means over this many episodes


class Stopwatch:
    """Charges the time since the last lap to the named part of the program."""

    def __init__(self):
        self.seconds = Counter()
        self.last = time.perf_counter()

    def lap(self, part):
        now = time.perf_counter()
        self.seconds[part] += now - self.last
        self.last = now


def make_env(game):
    # The paper's protocol: one grey frame, raw scores, up to 30 no-ops, no sticky actions.
    return AtariVectorEnv(
        game,
        num_envs=1,
        num_threads=1,
        stack_num=1,
        frameskip=ACTION_REPEAT,
        noop_max=30,
        reward_clipping=False,
        repeat_action_probability=0.0,
    )


def random_score(env, rng, episodes):
    total = 0.0
    for _ in tqdm(range(episodes), desc="random play", unit="episode", leave=False):
        env.reset(seed=int(rng.integers(2**31)))
        ended = False
        while not ended:
            action = rng.integers(env.single_action_space.n, size=1)
            _, reward, terminated, truncated, _ = env.step(action)
            total += float(reward[0])
            ended = terminated[0] or truncated[0]
    return total / episodes


def choose(values, rng):
    if rng.random() < EPSILON:
        return rng.integers(len(values))
    # Ties are common, and argmax alone would always break them towards the no-op.
    best = np.flatnonzero(values == values.max())
    return best[rng.integers(len(best))]


def train(env, memory, steps, rng):
    """Returns the step and score at each episode's end, and the seconds spent in each part."""
    project = ecore.RandomProjection((84, 84), KEY_WIDTH, seed=int(rng.integers(2**31)))
    ends, scores = [], []
    keys, actions, rewards = [], [], []
    frames, _ = env.reset(seed=int(rng.integers(2**31)))
    watch = Stopwatch()
    progress = tqdm(range(1, steps + 1), desc="episodic control", unit="step", mininterval=0.5)
    for step in progress:
        key = project(frames[0, 0])
        watch.lap("projection")
        values = memory.estimate(key)
        watch.lap("memory")
        action = choose(values, rng)
        watch.lap("other")
        frames, reward, terminated, truncated, _ = env.step(np.array([action]))
        watch.lap("emulator")
        keys.append(key)
        actions.append(action)
        rewards.append(float(reward[0]))
        if terminated[0] or truncated[0]:
            returns = np.cumsum(rewards[::-1])[::-1]  # undiscounted, from each step to the end
            memory.write(keys, returns, actions)
            watch.lap("memory")
            ends.append(step)
            scores.append(sum(rewards))
            progress.set_postfix(score=f"{np.mean(scores[-WINDOW:]):.0f}", refresh=False)
            keys, actions, rewards = [], [], []
            frames, _ = env.reset()
            watch.lap("emulator")
    return ends, scores, dict(watch.seconds)


def running_mean(scores):
    return [np.mean(scores[max(0, i + 1 - WINDOW) : i + 1]) for i in range(len(scores))]


def plot(run, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(run["ends"], run["scores"], ".", alpha=0.3, label="episode")
    axes.plot(run["ends"], run["running_mean"], "C0", label=f"mean of the last {WINDOW}")
    axes.axhline(run["random_score"], color="grey", linestyle="--", label="random play")
    axes.set(title=f"Episodic control on {run['game']}", xlabel="agent steps", ylabel="score")
    axes.legend()
    figure.savefig(path, dpi=110)


def summarize(run):
    if run["scores"]:
        score, random = run["running_mean"][-1], run["random_score"]
        ratio = f" ({score / random:.1f}x)" if score > 0 and random > 0 else ""
        episodes = min(WINDOW, len(run["scores"]))
        print(f"score       {score:.0f} over the last {episodes} episodes")
        print(f"random play {random:.0f}{ratio}")
    else:
        print("No episode finished: raise --steps.")
    print(f"backend     {run['backend']}, holding {run['entries']:,} entries")
    total = sum(run["seconds"].values())
    for part, seconds in Counter(run["seconds"]).most_common():
        print(f"{part:<11} {seconds:.1f} s ({seconds / total:.0%})")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="qbert", help="an ale-py name, such as ms_pacman")
    parser.add_argument("--steps", type=positive, default=40_000, help="of four frames each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto", help="`python -m ecore` lists them")
    parser.add_argument("--capacity", type=positive, default=1_000_000, help="entries per action")
    parser.add_argument("--random-episodes", type=positive, default=WINDOW, help="for the baseline")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    args = parser.parse_args()
    if args.game not in (games := get_all_rom_ids()):
        parser.error(f"unknown game {args.game!r}; choose from {', '.join(games)}")
    args.out.mkdir(parents=True, exist_ok=True)

    env = make_env(args.game)
    memory = ecore.EpisodicMemory(
        args.capacity, KEY_WIDTH, env.single_action_space.n, k=11, backend=args.backend
    )
    baseline_rng, agent_rng = np.random.default_rng(args.seed).spawn(2)
    baseline = random_score(env, baseline_rng, args.random_episodes)
    ends, scores, seconds = train(env, memory, args.steps, agent_rng)

    run = {
        "game": args.game,
        "seed": args.seed,
        "frames": args.steps * ACTION_REPEAT,
        "backend": memory.backend_name,
        "entries": len(memory),
        "seconds": seconds,
        "random_score": baseline,
        "ends": ends,
        "scores": scores,
        "running_mean": running_mean(scores),
    }
    path = args.out / f"mfec_{args.game}.png"
    path.with_suffix(".json").write_text(json.dumps(run))
    plot(run, path)
    summarize(run)
    print(f"curve       {path}")


if __name__ == "__main__":
    main()
