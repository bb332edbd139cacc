"""Model-free episodic control (Blundell et al. 2016) on Atari.

The agent has no network. It projects each frame to 64 numbers, remembers the best return that each
action has earned there, and in a new state averages its 11 nearest memories.

    python examples/mfec_atari.py --game ms_pacman --steps 250000

It writes the learning curve to results/mfec_<game>.png, and its data to results/mfec_<game>.json.

Implementations differ in their protocol, and `--help` lists a flag for each difference. These flags
replay the Q*bert run that is logged in github.com/astier/model-free-episodic-control:

    --noops 0 --screen plain --optimistic --legacy-random --seed 42 --steps 250000
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.roms import get_all_rom_ids, get_rom_path
from ale_py.vector_env import AtariVectorEnv
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

import ecore

KEY_WIDTH = 64
FRAME_SHAPE = (84, 84)
ACTION_REPEAT = 4
WINDOW = 20  # scores are means over this many episodes


class Stopwatch:
    """Charges the time since the last lap to the named part of the program."""

    def __init__(self, clock):
        self.seconds, self.clock = Counter(), clock
        self.last = clock()

    def lap(self, part):
        now = self.clock()
        self.seconds[part] += now - self.last
        self.last = now


def other_threads_time():
    return time.process_time() - time.thread_time()


class PooledGame:
    """DQN's screen: the brighter of a step's last two frames, in grey."""

    def __init__(self, name, noops):
        # As in the paper: one frame, raw scores and no sticky actions.
        self.env = AtariVectorEnv(
            name,
            num_envs=1,
            num_threads=1,
            stack_num=1,
            frameskip=ACTION_REPEAT,
            noop_max=noops,
            reward_clipping=False,
            repeat_action_probability=0.0,
        )
        self.num_actions = self.env.single_action_space.n

    def reset(self, seed=None):
        frames, info = self.env.reset(seed=seed)
        self.lives = info["lives"][0]
        return frames[0, 0]

    def step(self, action):
        frames, reward, terminated, truncated, info = self.env.step(np.array([action]))
        self.lives = info["lives"][0]
        return frames[0, 0], float(reward[0]), terminated[0] or truncated[0]


class PlainGame:
    """Gym's screen: a step's last frame, with its colours averaged and stretched to 0..255."""

    def __init__(self, name, noops):
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale, self.noops = ALEInterface(), noops
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.setInt("max_num_frames_per_episode", 108_000)
        self.ale.loadROM(str(get_rom_path(name)))
        self.actions = self.ale.getMinimalActionSet()
        self.num_actions = len(self.actions)

    @property
    def lives(self):
        return self.ale.lives()

    def reset(self, seed=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.ale.reset_game()
        for _ in range(self.rng.integers(self.noops + 1)):
            self.ale.act(Action.NOOP)
        return self.screen()

    def step(self, action):
        reward = sum(self.ale.act(self.actions[action]) for _ in range(ACTION_REPEAT))
        return self.screen(), float(reward), self.ale.game_over()

    def screen(self):
        red, green, blue = self.ale.getScreenRGB().transpose(2, 0, 1)
        sums = red.astype(np.uint16) + green + blue
        # Stretching each of the 766 possible means is faster than stretching every pixel.
        means, low, high = np.arange(766) / 3, sums.min() / 3, sums.max() / 3
        greys = (((means - low) * (255 / (high - low or 1))).clip(0, 255) + 0.5).astype(np.uint8)
        image = Image.fromarray(greys.take(sums))
        return np.asarray(image.resize(FRAME_SHAPE, Image.Resampling.BILINEAR))


SCREENS = {"pooled": PooledGame, "plain": PlainGame}


def random_score(game, rng, episodes):
    total = 0.0
    for _ in tqdm(range(episodes), desc="random play", unit="episode", leave=False):
        game.reset(seed=int(rng.integers(2**31)))
        ended = False
        while not ended:
            _, reward, ended = game.step(rng.integers(game.num_actions))
            total += reward
    return total / episodes


def action_values(memory, key, optimistic):
    if optimistic and memory.sizes.min() <= memory.k:
        reading = memory.read(key)
        return np.where(reading.matched | (memory.sizes > memory.k), reading.values, np.inf)
    return memory.estimate(key)


def choose(values, epsilon, rng):
    if rng.random() < epsilon:
        return rng.choice(len(values))
    # Ties are common, and argmax alone would always break them towards the no-op.
    best = np.flatnonzero(values == values.max())
    return best[rng.choice(len(best))]


def random_parts(args, rng):
    """The projection, the game's seed, and the stream that actions are drawn from."""
    if args.legacy_random:
        rng = np.random.RandomState(args.seed)
        matrix = rng.randn(KEY_WIDTH, np.prod(FRAME_SHAPE)).astype(np.float32)
        return lambda frame: matrix @ frame.ravel().astype(np.float32), args.seed, rng
    project = ecore.RandomProjection(FRAME_SHAPE, KEY_WIDTH, seed=int(rng.integers(2**31)))
    return project, int(rng.integers(2**31)), rng


def train(game, memory, args, rng):
    """Returns the step and score at each episode's end, and the seconds spent in each part."""
    project, game_seed, rng = random_parts(args, rng)
    ends, scores, score = [], [], 0.0
    keys, actions, rewards = [], [], []
    frame = game.reset(seed=game_seed)
    watch = Stopwatch(time.thread_time if args.cpu_time else time.perf_counter)
    elsewhere = other_threads_time()
    progress = tqdm(range(1, args.steps + 1), desc="episodic control", unit="step", mininterval=0.5)
    for step in progress:
        key = project(frame)
        watch.lap("projection")
        values = action_values(memory, key, args.optimistic)
        watch.lap("memory")
        action, lives = choose(values, args.epsilon, rng), game.lives
        watch.lap("other")
        frame, reward, ended = game.step(action)
        watch.lap("emulator")
        keys.append(key)
        actions.append(action)
        rewards.append(reward)
        score += reward
        if ended or (args.cut_at_lives and game.lives < lives):
            returns = np.cumsum(rewards[::-1])[::-1]  # undiscounted, from each step to the end
            memory.write(keys, returns, actions)
            keys, actions, rewards = [], [], []
            watch.lap("memory")
        if ended:
            ends.append(step)
            scores.append(score)
            progress.set_postfix(score=f"{np.mean(scores[-WINDOW:]):.0f}", refresh=False)
            frame, score = game.reset(), 0.0
            watch.lap("emulator")
    if args.cpu_time:  # The emulator has a thread of its own.
        watch.seconds["emulator"] += other_threads_time() - elsewhere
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


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="qbert", help="an ale-py name, such as ms_pacman")
    parser.add_argument("--steps", type=positive, default=40_000, help="of four frames each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto", help="`python -m ecore` lists them")
    parser.add_argument("--recall", type=float, help="of the searches; by default they are exact")
    parser.add_argument("--capacity", type=positive, default=1_000_000, help="entries per action")
    parser.add_argument("--random-episodes", type=positive, default=WINDOW, help="for the baseline")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    parser.add_argument("--cpu-time", action="store_true", help="count it, and not wall time")
    flag = parser.add_argument_group("the protocol").add_argument
    flag("--noops", type=int, default=30, help="the most idle frames that open an episode")
    flag("--screen", choices=SCREENS, default="pooled", help="DQN's preprocessing, or Gym's frame")
    flag("--epsilon", type=float, default=0.005, help="the chance of a random action")
    flag("--optimistic", action="store_true", help="prefer an action until it has over k entries")
    flag("--cut-at-lives", action="store_true", help="end returns at each lost life")
    flag("--legacy-random", action="store_true", help="draw from numpy.random.RandomState(seed)")
    args = parser.parse_args()
    if args.game not in (games := get_all_rom_ids()):
        parser.error(f"unknown game {args.game!r}; choose from {', '.join(games)}")
    if args.noops < 0:
        parser.error(f"--noops must be at least 0, got {args.noops}")
    if not 0 <= args.epsilon <= 1:
        parser.error(f"--epsilon must be from 0 to 1, got {args.epsilon}")
    return args


def main():
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)

    game = SCREENS[args.screen](args.game, args.noops)
    options = {} if args.recall is None else {"recall": args.recall}
    memory = ecore.EpisodicMemory(
        args.capacity,
        KEY_WIDTH,
        game.num_actions,
        k=11,
        backend=args.backend,
        backend_options=options,
    )
    baseline_rng, agent_rng = np.random.default_rng(args.seed).spawn(2)
    baseline = random_score(game, baseline_rng, args.random_episodes)
    ends, scores, seconds = train(game, memory, args, agent_rng)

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
