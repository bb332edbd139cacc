"""Times this checkout against another build of ecore: python -m bench.against_build FOLDER.

FOLDER is a checkout built with `python setup.py build_ext --inplace egg_info`. Each build runs in a
process of its own, and the two take turns in every round. No figure should fall by over a tenth.
The targets of the small tables and of the camera are for 0.1.0 as the other build.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from bench.harness import Report, timings
from bench.report.results import Amount

Calls = dict[str, Callable[[], object]]
Builds = list[ProcessPoolExecutor]  # This checkout, then the other.

OTHER = "the other build"
ROUNDS = 41
_calls: Calls = {}


def small_steps() -> Calls:
    import numpy as np

    import ecore
    from bench.replay import small_steps as replay

    steps = replay.random_steps(1_000_000)
    calls, plain = replay.our_calls(steps), replay.filled(steps, 1)
    wide = ecore.ReplayBuffer(
        400_000, obs=ecore.Field((48,)), action=ecore.Field((12,)), num_envs=4096
    )
    obs, action = np.ones((4096, 48), np.float32), np.ones((4096, 12), np.float32)
    reward = np.ones(4096, np.float32)
    goals = {"achieved_goal": steps.obs[:100_000, :3], "desired_goal": steps.obs[:100_000, 3:6]}
    hindsight = ecore.ReplayBuffer(
        100_000,
        obs=dict.fromkeys(goals, ecore.Field((3,))),
        action=ecore.Field(),
        hindsight=ecore.Hindsight(replay.goal_reward),
    )
    zeros = np.zeros(100_000)
    obs_goals = {key: np.roll(array, 1, axis=0) for key, array in goals.items()}
    hindsight.extend(obs_goals, zeros, zeros, goals, np.arange(100_000) % 50 == 49)
    return calls | {
        "Sequences: sample 256×4": lambda: plain.sample_sequences(256, 4),
        "Hindsight: sample 256": lambda: hindsight.sample(256),
        "Add a step of 4,096 environments": lambda: wide.add(obs, action, reward, obs, False),
    }


def atari() -> Calls:
    import numpy as np

    import ecore
    from bench.data.atari import FRAME_SHAPE, recording

    frames = np.array(recording("ms_pacman", 40_000).frames)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0).transpose(0, 3, 1, 2)
    calls: Calls = {}
    for name, compress in ("plain", False), ("compressed", True):
        obs = ecore.Frames((4, *FRAME_SHAPE), stack=4, compress=compress)
        buffer = ecore.ReplayBuffer(20_000, obs=obs, action=ecore.Field())
        times = itertools.cycle(range(len(stacks) - 1))

        def add(buffer: ecore.ReplayBuffer = buffer, times: itertools.cycle[int] = times) -> None:
            t = next(times)
            buffer.add(stacks[t], 0, 0.0, stacks[t + 1], False)

        for _ in range(20_000):
            add()
        calls[f"Frames, {name}: add"] = add
        calls[f"Frames, {name}: sample 32"] = lambda buffer=buffer: buffer.sample(32)

    keys = ecore.RandomProjection(FRAME_SHAPE, 64, seed=0)(frames)
    stored, queries = np.unique(keys[:36_000], axis=0), keys[36_000:]
    index = ecore.backends.create("kdtree", len(stored), 64)
    index.set(np.arange(len(stored)), stored)
    memory = ecore.EpisodicMemory(4000, 64, 9, backend="kdtree")
    memory.write(keys[:36_000], np.ones(36_000), np.arange(36_000) % 9)
    query, key = itertools.cycle(list(queries)).__next__, itertools.cycle(list(stored)).__next__
    return calls | {
        "Atari keys: one query": lambda: index.search(query(), 11),
        "Atari keys: 256 queries": lambda: index.search(queries[:256], 11),
        "Atari keys: estimate, 9 tables": lambda: memory.estimate(query()),
        "Atari keys: write": lambda: memory.write(key(), 1.0, 0),
    }


def camera() -> Calls:
    from bench.data.cameras import footage
    from bench.replay.images import SCENES, filled, steps_of

    clip = footage("walker", SCENES["walker"][1])
    count = 10 * int((~clip.first).sum())  # Whole plays, so that the next step starts the clip.
    buffer, steps = filled(clip, count), steps_of(clip)
    return {"Walker frames, compressed: add": lambda: buffer.add(*next(steps))}


def small_tables() -> Calls:
    import numpy as np

    import ecore
    from bench.data.keys import LONG_PLAY, atari_keys
    from bench.data.learned import conv_keys, text_keys

    rng, calls = np.random.default_rng(0), Calls()
    real = {
        "Atari": atari_keys("ms_pacman", LONG_PLAY)[0],
        "conv": conv_keys(),
        "text": text_keys(),
    }
    for kind, keys in real.items():
        stored, queries = np.split(rng.choice(keys, 1256, replace=False), [1000])
        index = ecore.backends.create("kdtree", *stored.shape)
        index.set(np.arange(len(stored)), stored)
        query = itertools.cycle(list(queries)).__next__
        calls[f"1,000 {kind} keys: one query"] = lambda x=index, query=query: x.search(query(), 11)
    return calls


def gaussian_keys() -> Calls:
    import numpy as np

    import ecore

    rng, calls = np.random.default_rng(0), Calls()
    for size, dim in (1000, 8), (200_000, 4), (10_000, 32), (200_000, 64), (10_000, 512):
        index = ecore.backends.create("kdtree", size, dim)
        index.set(np.arange(size), rng.standard_normal((size, dim), np.float32))
        queries = rng.standard_normal((256, dim), np.float32)
        for batch in (1, 256):
            rows = itertools.cycle(np.split(queries, 256 // batch)).__next__
            name = f"{size:,}×{dim}: batch {batch}"
            calls[name] = lambda index=index, rows=rows: index.search(rows(), 11)
    graph = ecore.GraphMemory(10_000, 2, 4, backup="expected", backend="kdtree")
    states = rng.integers(100, size=(64, 101, 2))
    path = itertools.cycle(list(states)).__next__

    def walk() -> None:
        keys = path()
        graph.add(keys[:-1], keys[1:, 0] % 4, keys[1:, 1] / 100, keys[1:], False)

    return calls | {"Graph: add 100 steps, and sweep": walk}


def stored_sizes() -> dict[str, float]:
    """Bytes for each compressed step."""
    from bench.data.cameras import footage
    from bench.replay.images import GAMES, SCENES, atari_gigabytes, filled

    sizes = {}
    for scene in "walker", "crafter":
        buffer = filled(footage(scene, SCENES[scene][1]), 20_000)
        sizes[scene] = buffer.nbytes / len(buffer)
    return sizes | {game: 1000 * atari_gigabytes(game, 5000) for game in [*GAMES, "krull"]}


def start(folder: str) -> None:
    os.environ["ECORE_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Both builds get the same core.
    sys.path.insert(0, folder)
    import ecore

    assert Path(ecore.__file__).is_relative_to(folder), f"{folder} holds no build of ecore"
    sys.path.append(sys.path.pop(0))  # The benchmarks themselves come from this checkout.


def prepare(group: Callable[[], Calls]) -> list[str]:
    _calls.clear()
    _calls.update(group())
    return list(_calls)


def time_one_round(name: str) -> float:
    return timings({name: _calls[name]}, seconds=0.02, rounds=1)[name]


def compare_times(
    report: Report, builds: Builds, *, group: Callable[[], Calls], target: float
) -> None:
    names, _ = (build.submit(prepare, group).result() for build in builds)
    for name in names:
        rounds = [
            [build.submit(time_one_round, name).result() for build in builds] for _ in range(ROUNDS)
        ]
        ours = statistics.median(one for one, _ in rounds)
        # Noise comes in spells, so each round is compared with its own twin.
        theirs = ours * statistics.median(other / one for one, other in rounds)
        report.speedup(name, ours, {OTHER: theirs}, target=target)


def compare_sizes(report: Report, builds: Builds) -> None:
    ours, theirs = (build.submit(stored_sizes).result() for build in builds)
    # Walker's frames may grow by more than the others, since they are added so much faster.
    report.figure(
        "Walker frames: raw size over stored size",
        64 * 64 * 3 / ours.pop("walker"),
        "×",
        at_least=2.9,
        peers={OTHER: Amount(64 * 64 * 3 / theirs["walker"], "×")},
    )
    for name, size in ours.items():
        report.figure(
            f"A compressed step of `{name}`: size over the other's",
            size / theirs[name],
            "×",
            at_most=1.1,
            ours=Amount(size, "B"),
            peers={OTHER: Amount(theirs[name], "B")},
        )


def main() -> None:
    targets = {small_steps: 0.9, atari: 0.9, camera: 2.8, small_tables: 1.5, gaussian_keys: 0.9}
    groups: dict[str, Callable[[Report, Builds], None]] = {
        group.__name__: partial(compare_times, group=group, target=target)
        for group, target in targets.items()
    }
    groups["sizes"] = compare_sizes
    parser = argparse.ArgumentParser(prog="python -m bench.against_build", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    arguments = parser.parse_args()
    folders = Path(__file__).parents[1], arguments.folder
    spawn = multiprocessing.get_context("spawn")
    builds = [ProcessPoolExecutor(1, spawn, start, (str(path.resolve()),)) for path in folders]
    with Report("against_build") as report:
        for name in arguments.only:
            groups[name](report, builds)


if __name__ == "__main__":
    main()
