"""One small object of every kind, with a way to exercise it. Together they use every array."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ecore
from ecore import compat
from ecore.compat._replay_adapter import ReplayAdapter


class Specimen(NamedTuple):
    build: Callable
    #: Makes a few random calls, and returns all that they gave.
    step: Callable
    callbacks: dict = {}  # noqa: RUF012

    def used(self, steps=40):
        thing, rng = self.build(), np.random.default_rng(0)
        for _ in range(steps):
            self.step(thing, rng)
        return thing


def flattened(value, name="x"):
    """Nested results as a flat dict of arrays."""
    if isinstance(value, dict | tuple | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flattened(item, f"{name}.{key}").items()}
    if isinstance(value, np.ndarray) and value.dtype == object:  # Payloads of any length.
        value = np.frombuffer(ascii(value.tolist()).encode(), np.uint8)
    return {} if value is None else {name: np.asarray(value)}


def assert_identical(ours, theirs):
    ours, theirs = flattened(ours), flattened(theirs)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        other = theirs[name]
        assert (name, array.dtype, array.shape) == (name, other.dtype, other.shape)
        assert array.tobytes() == other.tobytes(), f"{name}: {array} != {other}"


def contents(thing):
    """What a user can read back, without changing anything."""
    if isinstance(thing, ecore.RandomProjection):
        return thing(np.eye(12).reshape(12, 3, 4))
    if isinstance(thing, ReplayAdapter):
        return None if thing._buffer is None else contents(thing._buffer)
    if not hasattr(thing, "handles"):
        return thing[np.arange(len(thing))]
    handles = thing.handles()
    found = {"handles": handles, "entries": thing.get(handles)}
    if isinstance(thing, ecore.GraphMemory):
        found["edges"] = thing.edges()
    if isinstance(thing, ecore.ReplayBuffer):
        channels = thing.sampler if isinstance(thing.sampler, dict) else [None]
        found["priorities"] = [thing.get_priorities(handles, channel=name) for name in channels]
        found["episodes"] = thing.episodes()
        if thing.index is not None:
            found["nearest"] = thing.nearest(np.ones(thing._layout.key_dim), 30)
    return found


def step_tree(tree, rng):
    tree[rng.integers(len(tree), size=3)] = rng.random(3)
    return tree.reduce(1, -1)


def some_keys(rng, count=3):
    """Keys on a small grid, so that they often repeat."""
    return rng.integers(4, size=(count, 3))


def step_episodic(memory, rng):
    written = memory.write(some_keys(rng), rng.random(3), rng.integers(2, size=3))
    return written, memory.read(some_keys(rng)), memory.query(some_keys(rng))


def step_counts(memory, rng):
    written = memory.write(some_keys(rng), rng.random(3), rng.random(3), rng.integers(2, size=3))
    return written, memory.estimate(some_keys(rng))


def step_dictionary(memory, rng):
    actions, ids = rng.integers(2, size=3), rng.integers(30, size=3)
    written = memory.write(rng.random((3, 3)), rng.random(3), actions, ids, payloads=some_keys(rng))
    forward = memory.forward(rng.random((3, 3)), actions)
    gradients = memory.backward(forward, rng.random(3))
    memory.apply_gradients(gradients.handles, gradients.keys, gradients.values, learning_rate=0.01)
    return written, forward.values, memory.sample_keys(2)


def step_graph(memory, rng):
    keys = some_keys(rng, 4)
    actions, ends = rng.integers(2, size=3), rng.random(3) < 0.2
    added = memory.add(keys[:-1], actions, rng.random(3), keys[1:], ends)
    return added, memory.sweep(1), memory.pending, memory.read(some_keys(rng))


def step_archive(memory, rng):
    """It ends with a removal, so that what is saved has holes."""
    keys, actions = some_keys(rng, 4) + 1, rng.integers(2, size=4)
    texts = ["é" * length for length in rng.integers(5, size=4)]
    written = memory.write(keys, rng.random(4), actions, payloads=texts)
    found = memory.query(keys, actions, radius=0.3, among=memory.handles()[::2])
    return (
        written,
        found,
        memory.find(keys, 0),
        memory.remove([*written[:1], *found.handles[:2, 1]]),
    )


def build_annotated():
    seen = ecore.Field((2,), "bool"), ecore.Ragged((3,), "int16")
    extras = {"user": ecore.Field((), "int64"), "note": ecore.Text(), "seen": seen}
    return ecore.EpisodicMemory(12, 3, 2, k=3, extras=extras, **KDTREE)


def step_annotated(memory, rng):
    users = rng.integers(5, size=3)
    seen = rng.random((3, 2)) < 0.5, [rng.integers(99, size=(user, 3)) for user in users]
    extras = {"user": users, "note": ["é" * user for user in users], "seen": seen}
    written = memory.write(some_keys(rng), rng.random(3), rng.integers(2, size=3), extras=extras)
    return written, memory.set_extras(written[1], {"note": "edited"}), memory.remove(written[0])


def step_pruned_graph(memory, rng):
    return step_graph(memory, rng), memory.remove(memory.find(some_keys(rng, 5)))


def step_novelty(memory, rng):
    return memory.observe(some_keys(rng, 2), rng.random(2) < 0.1)


def walk(buffer, rng, observe, ends=0.2):
    """Two steps of each environment. There are so few states that calls often join up."""
    shape = (2, buffer.num_envs)
    states = rng.integers(2, size=(3, buffer.num_envs))
    terminated, truncated = rng.random((2, *shape)) < ends / 2
    if buffer.autoreset == "next_step":
        # A reset row starts where its episode ended, which may have been in the call before.
        states[0] = states[1:][terminated | truncated] = 1
    actions, rewards = rng.integers(3, size=shape), rng.random(shape)
    return [
        (
            observe(states[t]),
            actions[t],
            rewards[t],
            observe(states[t + 1]),
            terminated[t],
            truncated[t],
        )
        for t in range(2)
    ]


def learn(buffer, rng, channel=None):
    if not len(buffer):
        return None
    batch = buffer.sample(4, channel=channel)
    return batch, buffer.update_priorities(batch["handle"], rng.random(4), channel=channel)


def pictures(states):
    stacks = np.tile(np.arange(2 * 16 * 16).reshape(2, 16, 16) % 7, (len(states), 1, 1, 1))
    stacks[:, 1, 3, 3] = states
    return stacks


def build_atari_like():
    return ecore.ReplayBuffer(
        20,
        obs=ecore.Frames((2, 16, 16), stack=2, compress=True),
        action=ecore.Field((), "int64"),
        extras={"state": ecore.Field((2,), "float16")},
        sampler={"actor": ecore.Prioritized(), "critic": ecore.Prioritized(alpha=1)},
        n_step=3,
        gamma=0.9,
        num_envs=2,
        autoreset="next_step",
        durations=True,
        seed=1,
    )


def step_atari_like(buffer, rng):
    added = [
        buffer.add(*row, extras={"state": rng.random((2, 2))}, duration=rng.integers(1, 4, size=2))
        for row in walk(buffer, rng, pictures)
    ]
    sequences = buffer.sample_sequences(2, 3, burn_in=1, cross_episodes=True, channel="critic")
    return added, sequences, learn(buffer, rng, "actor")


#: A frame of each kind of pixel, and the axis along which its camera pans.
CAMERAS = {
    "grey": (ecore.Frames((12, 16), compress=True), 1),
    "depth": (ecore.Frames((9, 12), "uint16", compress=True), 1),
    "last": (ecore.Frames((8, 9, 3), compress=True), 1),
    "first": (ecore.Frames((3, 8, 9), compress=True), 2),
}


def camera_views(states):
    """Ramps with a little texture. Every pixel changes with the state, so they need residuals."""
    views = {}
    for name, (spec, axis) in CAMERAS.items():
        place = np.indices(spec.shape)
        moved = [place[axis] + state for state in states]
        ramps = [3 * place[axis - 1] + 2 * x + (x * place[axis - 1]) % 3 for x in moved]
        views[name] = np.array(ramps, spec.dtype) * spec.dtype.itemsize**4
    return views


def build_cameras():
    obs = {name: spec for name, (spec, _) in CAMERAS.items()}
    return ecore.ReplayBuffer(12, obs=obs, action=ecore.Field((), "int64"), num_envs=2, seed=3)


def step_cameras(buffer, rng):
    added = [buffer.add(*row) for row in walk(buffer, rng, camera_views)]
    return added, buffer.sample(3), buffer.sample_sequences(2, 3)


def build_recycling():
    return ecore.ReplayBuffer(
        20,
        obs=ecore.Frames((2, 16, 16), stack=2),
        action=ecore.Field((), "uint8"),
        sampler=ecore.Prioritized(),
        n_step=2,
        gamma=0.9,
        num_envs=1,
        snapshots=True,
        demonstrations=ecore.Demonstrations(bonus=0.1),
        eviction=ecore.PrioritizedEviction(candidates=4),
        seed=2,
    )


def step_recycling(buffer, rng):
    pinned = bool(rng.random() < 0.2) and buffer.num_pinned < 6
    added = [
        buffer.add(*row, pinned=pinned, snapshot=[rng.bytes(rng.integers(9))])
        for row in walk(buffer, rng, pictures)
    ]
    return added, buffer.get_snapshots(buffer.handles()[-1:]), learn(buffer, rng)


WORDS_AND_POINTS = {"words": ecore.Text(), "points": ecore.Ragged((2,), "int16")}


def words_and_points(states):
    return {
        "words": ["é\0\ud800" * state for state in states],
        "points": [np.full((3 * state, 2), state) for state in states],
    }


def build_any_length():
    fields = {"obs": WORDS_AND_POINTS, "action": ecore.Field(), "extras": ecore.Text()}
    return ecore.ReplayBuffer(20, **fields, admission=ecore.WholeEpisodes(), num_envs=2, seed=0)


def step_any_length(buffer, rng):
    notes = ["note" * length for length in rng.integers(4, size=2)]
    added = [buffer.add(*row, extras=notes) for row in walk(buffer, rng, words_and_points)]
    return added, buffer.sample(4) if len(buffer) else None


def build_indexed():
    return ecore.ReplayBuffer(
        20,
        obs=ecore.Field(),
        action=ecore.Field((), "int64"),
        extras={"z": ecore.Field((2, 2), "float16")},
        num_envs=2,
        demonstrations=ecore.Demonstrations(),
        index=ecore.KnnIndex("extras.z", metric="cosine", backend="kdtree"),
        seed=4,
    )


def step_indexed(buffer, rng):
    pinned = bool(rng.random() < 0.2) and buffer.num_pinned < 2
    added = [
        buffer.add(*row, extras={"z": 0.1 + rng.random((2, 2, 2))}, pinned=pinned)
        for row in walk(buffer, rng, np.asarray)
    ]
    moved = buffer.set_extras(added[0], {"z": 0.1 + rng.random((2, 2, 2))})
    found = [buffer.nearest(rng.random((2, 4)), 3, pinned_only=only) for only in (False, True)]
    return added, moved, found, buffer.sample(2)


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1) - 1.0


def goals(states):
    goal = np.outer(states, [1, 2, 3])
    return {"achieved_goal": goal, "desired_goal": np.ones_like(goal)}


def build_goals(**options):
    obs = {"achieved_goal": ecore.Field((3,)), "desired_goal": ecore.Field((3,))}
    return ecore.ReplayBuffer(20, obs=obs, action=ecore.Field(), num_envs=2, seed=3, **options)


def step_goals(buffer, rng):
    added = [buffer.add(*row) for row in walk(buffer, rng, goals)]
    return added, learn(buffer, rng), buffer.num_waiting


def step_baselines(buffer, rng):
    buffer.add(rng.random(3), rng.integers(4), rng.random(), rng.random(3), rng.integers(2) * 1.0)
    batch = buffer.sample(3)
    if isinstance(buffer, compat.PrioritizedReplayBuffer):
        buffer.update_priorities(batch[-1], 1 + rng.random(3))
    return batch


def step_frame_history(buffer, rng):
    with buffer._lock:  # It is one stream, so another thread's frame must not come between.
        index = buffer.store_frame(rng.integers(256, size=(2, 2, 1)))
        buffer.store_effect(index, rng.integers(4), rng.random(), rng.random() < 0.2)
    return buffer.encode_recent_observation(), buffer.sample(2) if buffer.can_sample(2) else None


def step_fast(buffer, rng):
    step = {key: rng.random(2) for key in ("obs", "nobs", "act")}
    step.update(rew=rng.random(), don=0, first=rng.random() < 0.2, reps=rng.integers(1, 5))
    buffer.add_frame({**step, "ims": rng.integers(256, size=(2, 2, 3))})
    return buffer.index, buffer.get_n_steps_random_batch(2, 3)


KDTREE = {"backend": "kdtree"}

SPECIMENS = {
    "sum_tree": Specimen(lambda: ecore.SumSegmentTree(20), step_tree),
    "min_tree": Specimen(lambda: ecore.MinSegmentTree(20), step_tree),
    "max_tree": Specimen(lambda: ecore.MaxSegmentTree(20), step_tree),
    "projection": Specimen(
        lambda: ecore.RandomProjection((3, 4), 5, seed=0),
        lambda project, rng: project(rng.integers(256, size=(3, 4), dtype=np.uint8)),
    ),
    "episodic": Specimen(
        lambda: ecore.EpisodicMemory(24, 3, k=3, update="mean", best_actions=2, **KDTREE),
        step_episodic,
    ),
    "counts": Specimen(lambda: ecore.CountBasedMemory(12, 3, 2, k=3, **KDTREE), step_counts),
    "dictionary": Specimen(
        lambda: ecore.DifferentiableDictionary(
            12, 3, 2, k=3, payload_shape=(3,), payload_dtype="int16", seed=0, **KDTREE
        ),
        step_dictionary,
    ),
    "graph_max": Specimen(lambda: ecore.GraphMemory(24, 3, 2, budget=1, **KDTREE), step_graph),
    "graph_expected": Specimen(
        lambda: ecore.GraphMemory(24, 3, 2, backup="expected", budget=1, **KDTREE), step_graph
    ),
    "archive": Specimen(
        lambda: ecore.EpisodicMemory(12, 3, 2, k=3, payload_dtype=str, metric="cosine", **KDTREE),
        step_archive,
    ),
    "annotated": Specimen(build_annotated, step_annotated),
    "graph_pruned": Specimen(
        lambda: ecore.GraphMemory(24, 3, 2, budget=1, **KDTREE), step_pruned_graph
    ),
    "novelty": Specimen(lambda: ecore.EpisodicNovelty(8, 3, 2, k=3, **KDTREE), step_novelty),
    "replay_frames": Specimen(build_atari_like, step_atari_like),
    "replay_cameras": Specimen(build_cameras, step_cameras),
    "replay_recycling": Specimen(build_recycling, step_recycling),
    "replay_any_length": Specimen(build_any_length, step_any_length),
    "replay_indexed": Specimen(build_indexed, step_indexed),
    "replay_hindsight": Specimen(
        lambda: build_goals(
            hindsight=ecore.Hindsight(reached),
            sampler=ecore.EpisodePrioritized(ecore.TrajectoryEnergy()),
        ),
        step_goals,
        {"compute_reward": reached},
    ),
    "replay_episodes": Specimen(
        lambda: build_goals(admission=ecore.WholeEpisodes(), sampler=ecore.Prioritized()),
        step_goals,
    ),
    "compat_uniform": Specimen(lambda: compat.ReplayBuffer(9, seed=0), step_baselines),
    "compat_prioritized": Specimen(
        lambda: compat.PrioritizedReplayBuffer(9, 0.6, seed=0), step_baselines
    ),
    "compat_frame_history": Specimen(
        lambda: compat.FrameHistoryBuffer(9, 3, seed=0), step_frame_history
    ),
    "compat_fast": Specimen(
        lambda: compat.FastReplayBuffer(9, None, True, 2, 1, seed=0), step_fast
    ),
    "compat_figar": Specimen(lambda: compat.FiGARReplayBuffer(9, seed=0), step_fast),
}
#: Those that `ecore.load` can give another capacity.
RESIZABLE = [name for name in SPECIMENS if not re.search("_tree|projection|compat_", name)]
