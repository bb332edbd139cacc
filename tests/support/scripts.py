"""For every kind of memory, a script that makes each of its mutating calls.

A script starts from an empty object, which then grows, fills and evicts. Each call can be cut short
to its first rows, which is what a call that fails must amount to.
"""

import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ecore
from ecore import Field, Frames, compat
from tests.support.specimens import (
    WORDS_AND_POINTS,
    contents,
    goals,
    pictures,
    reached,
    words_and_points,
)


class Call(NamedTuple):
    rows: int
    #: Takes the object and a number of rows, and makes the call for only that many.
    make: Callable


class Script(NamedTuple):
    build: Callable
    calls: list
    read: Callable = contents
    callbacks: dict = {}  # noqa: RUF012


def first(value, rows):
    if isinstance(value, dict):
        return {key: first(part, rows) for key, part in value.items()}
    return value[:rows] if isinstance(value, np.ndarray | list) else value


def batch(method, rows, *arguments, **options):
    """A call whose arrays and lists have one entry a row. A function stands for its result."""

    def make(thing, count):
        given = [one(thing) if callable(one) else one for one in arguments]
        return getattr(thing, method)(*(first(a, count) for a in given), **first(options, count))

    return Call(rows, make)


def whole(method, *arguments, **options):
    """A call that takes effect entirely or not at all."""

    def make(thing, _):
        given = [one(thing) if callable(one) else one for one in arguments]
        return getattr(thing, method)(*given, **options)

    return Call(1, make)


def newest(count):
    """That many handles, with -1 where a failure has left too few."""
    return lambda thing: np.concatenate([np.full(count, -1), thing.handles()])[-count:]


def tree(kind):
    leaves, values = np.array([0, 9, 70, 600, 4999]), np.arange(1.0, 6)
    return Script(
        lambda: kind(5000),
        [whole("__setitem__", 9, 2.0), whole("__setitem__", leaves, values), whole("clear")] * 2,
        lambda tree: (tree[leaves], tree.reduce()),
    )


def backend(name, size, dim):
    rng = np.random.default_rng(0)
    keys, queries = rng.random((2, size, dim)), rng.random((20, dim))
    calls = [
        batch("set", 2, np.array([5, 0]), keys[0, :2]),
        whole("search", queries[:1], 1),
        *(batch("set", 3, np.arange(start, start + 3), keys[0, :3]) for start in (1, 300)),
        batch("remove", 2, np.array([5, 1])),
        whole("search", queries, 3),
        whole("clear"),
        batch("set", 2, np.array([7, 3]), keys[1, :2]),
    ]

    def build():
        index = ecore.backends.create(name, size + 400, dim)
        index.set(np.arange(400, size + 400), keys[1])
        return index

    return Script(build, calls, lambda index: (index.slots(), index.search(queries, 3)))


def grid_keys(rng, count):
    return rng.integers(3, size=(count, 2)).astype(float)


def values(build, ids=False, **write_options):
    rng, calls = np.random.default_rng(0), []
    for count, merge in (2, True), (5, False), (6, True):
        options = {"ids": rng.integers(9, size=count)} if ids else {}
        actions = rng.integers(2, size=count)
        rows = grid_keys(rng, count), rng.random(count), actions
        calls.append(batch("write", count, *rows, merge=merge, **options, **write_options))
        calls.append(whole("estimate", grid_keys(rng, 2) + 0.3))
        calls.append(whole("query", grid_keys(rng, 2), 1))
    calls += [
        whole("query", grid_keys(rng, 2), 1, radius=2, among=np.arange(20)),
        batch("remove", 3, newest(3)),
        whole("find", grid_keys(rng, 2), 1),
        calls[3],
        batch("remove", 2, newest(2)),
        whole("set_values", newest(2), [1, 2]),
        whole("clear"),
        calls[0],
    ]
    return Script(build, calls)


def with_extras():
    declared = {"user": Field((), "int8"), "note": ecore.Text(), "points": ecore.Ragged((2,))}
    lengths = 40, 0, 3, 100, 1, 7

    def kept(scale):
        notes, points = ["é" * n * scale for n in lengths], [np.ones((n, 2)) for n in lengths]
        return ["x" * scale] * 6, {"user": list(lengths), "note": notes, "points": points[::-1]}

    def build():
        return ecore.EpisodicMemory(
            3, 2, 2, k=2, payload_dtype=str, extras=declared, backend="kdtree"
        )

    script = values(build, payloads=kept(1)[0], extras=kept(1)[1])
    script.calls[6:6] = [
        batch("set_extras", 3, newest(3), kept(20)[1]),
        batch("set_payloads", 3, newest(3), kept(5000)[0]),
    ]
    return script


def counts():
    rng, calls = np.random.default_rng(0), []
    for count in 3, 8:
        rows = grid_keys(rng, count), *rng.random((2, count)), rng.integers(2, size=count)
        calls += [batch("write", count, *rows), whole("estimate", grid_keys(rng, 2) + 0.3)]
    return Script(lambda: ecore.CountBasedMemory(3, 2, 2, k=2, backend="kdtree"), calls)


def dictionary():
    options = {"payload_shape": (2,), "seed": 0, "backend": "kdtree"}
    script = values(
        lambda: ecore.DifferentiableDictionary(3, 2, 2, k=2, **options), payloads=np.ones((6, 2))
    )

    def to_zero(memory):
        """Gradients that move every key to the same place, so that the hash holds duplicates."""
        return memory.get(memory.handles())["key"]

    handles = lambda memory: memory.handles()  # noqa: E731
    script.calls[6:6] = [
        whole("apply_gradients", handles, to_zero, None, learning_rate=1),
        whole("sample_keys", 3),
    ]
    return script


def recalled():
    """A table large enough that its searches are remembered."""
    rng = np.random.default_rng(0)
    keys, queries = rng.random((520, 16)), rng.random((2, 16))

    def build():
        memory = ecore.EpisodicMemory(600, 16, k=2, backend="kdtree")
        memory.write(keys, np.arange(520))
        return memory

    estimate = whole("estimate", queries)
    return Script(build, [estimate, batch("write", 2, queries + 0.01, np.ones(2)), estimate])


def graph(capacity, **options):
    rng, calls = np.random.default_rng(1), []
    for count in 3, 12, 12:
        keys = grid_keys(rng, count + 1)
        steps = keys[:-1], rng.integers(2, size=count), rng.random(count), keys[1:]
        calls.append(batch("add", count, *steps, rng.random(count) < 0.2))
        calls += [whole("sweep", 2), whole("read", grid_keys(rng, 2) + 0.3)]
        calls.append(batch("remove", 2, newest(2)))
    return Script(
        lambda: ecore.GraphMemory(capacity, 2, 2, budget=2, k=2, backend="kdtree", **options),
        [*calls, whole("clear"), calls[0]],
    )


def hub(remove=False):
    """The oldest state has so many predecessors that evicting it takes a new slab of endings."""
    spokes = np.arange(1.0, 400)[:, None]

    def build():
        memory = ecore.GraphMemory(400, 1, 2, backend="kdtree")
        memory.add(spokes, 0, np.ones(399), 0 * spokes)
        memory.read(spokes)
        return memory

    if remove:
        return Script(build, [batch("remove", 2, lambda memory: memory.find([[0], [1]]))])
    keys = np.array([[-1.0], [-2], [-3]])
    return Script(build, [batch("add", 2, keys[:-1], 1, np.ones(2), keys[1:])])


def novelty():
    rng, calls = np.random.default_rng(0), []
    for count in 3, 9:
        rows = grid_keys(rng, count), rng.random(count) < 0.2
        calls.append(batch("observe", count, *rows, env_ids=rng.integers(2, size=count)))
    return Script(
        lambda: ecore.EpisodicNovelty(3, 2, 2, k=2, backend="kdtree"),
        calls,
        lambda memory: (contents(memory), memory.mean_squared_distance),
    )


def replay(obs=None, capacity=10, more_calls=(), **options):
    """Two environments. `obs` is a declaration, and a function from states to observations."""
    spec, observe = obs or (Field(), np.asarray)
    rng, calls = np.random.default_rng(0), []
    channel = {"channel": "a"} if isinstance(options.get("sampler"), dict) else {}

    def rewards(count):
        return rng.random((count, *options.get("reward", Field()).shape))

    for count in 3, 11:
        states = np.arange(count + 1) % 5
        ends = np.arange(count) % 4 == 2
        steps = observe(states[:-1]), 0, rewards(count), observe(states[1:]), ends
        extra = {"extras": {"z": rng.random(count)}, "env_ids": 0}
        if options.get("snapshots"):
            extra["snapshot"] = [rng.bytes(40) for _ in range(count)]
        if "demonstrations" in options and count == 3:
            calls.append(batch("extend", count, *steps, **extra, pinned=True))
        calls.append(batch("extend", count, *steps, **extra))
        both = observe(states[:2]), 0, rewards(2), observe(states[1:3]), np.array([False, True])
        both = *both, np.zeros(2, bool)
        calls.append(batch("add", 2, *both, extras={"z": np.ones(2)}, env_ids=np.array([0, 1])))
        calls.append(whole("end_episodes"))
        calls.append(whole("update_priorities", newest(3), [0, 0.5, 2], **channel))
    calls += [
        whole("sample", 2, **channel),
        batch("set_extras", 2, newest(2), {"z": np.zeros(2)}),
        *more_calls,
        whole("clear"),
        calls[0],
    ]

    def build():
        fields = {"obs": spec, "action": Field(), "extras": {"z": Field()}}
        return ecore.ReplayBuffer(capacity, **fields, num_envs=2, seed=0, **options)

    def read(buffer):
        handles = buffer.handles()
        sequences = buffer.get(handles, length=3, burn_in=1, cross_episodes=True)
        snapshots = buffer.snapshots and [list(one) for one in buffer.get_snapshots(handles)]
        counts = buffer.num_pinned, buffer.num_waiting, buffer.num_cuts
        return contents(buffer), sequences, snapshots, counts

    return Script(build, calls, read, {"compute_reward": reached} if "hindsight" in options else {})


def recycling(**options):
    images = pictures(np.array([7, 8]))
    return replay(
        (Frames((2, 16, 16), stack=2, compress=True), pictures),
        more_calls=[
            whole("eviction_candidates"),
            batch("replace", 2, newest(2), 0, np.ones(2), images, False),
        ],
        sampler=ecore.Prioritized(epsilon=0),
        eviction=ecore.PrioritizedEviction(candidates=3),
        demonstrations=ecore.Demonstrations(bonus=0.1),
        snapshots=True,
        **options,
    )


def any_length(**options):
    longer = words_and_points([70, 9000])
    return replay(
        (WORDS_AND_POINTS, words_and_points),
        more_calls=[batch("replace", 2, newest(2), 0, np.ones(2), longer, False)],
        sampler=ecore.Prioritized(),
        eviction=ecore.PrioritizedEviction(candidates=3),
        **options,
    )


def after_full_draws(**options):
    """Draws build indexes of full starts, which the writes after them must keep current."""
    draws = [
        whole("sample_sequences", 3, 2, full=True),
        whole("sample_sequences", 3, 1, burn_in=1, cross_episodes=True, full=True, newest=6),
    ]
    rewards = np.full((2, *options.get("reward", Field()).shape), 7.0)
    script = replay(more_calls=[batch("set_rewards", 2, newest(2), rewards)], **options)
    first_write, *later = script.calls
    return script._replace(calls=[first_write, *draws, *later[:-2], *draws, *later[-2:], *draws])


def indexed(backend, **options):
    """Each write must reach the index too, and `contents` searches it."""
    more = [whole("nearest", [0.2, 0.9], 2), whole("nearest", [0.5], 2, pinned_only=True)]
    if "eviction" in options:
        moved = {"extras": {"z": np.array([3.0, 4.0])}}
        more.append(batch("replace", 2, newest(2), 0, np.ones(2), np.ones(2), False, **moved))
    index = ecore.KnnIndex("extras.z", backend=backend)
    return replay(more_calls=more, index=index, demonstrations=ecore.Demonstrations(), **options)


def index_growing():
    """The keys outgrow their pages, and the tree catches up in the middle of a write."""
    keys = np.random.default_rng(0).random((260, 40))

    def build():
        index = ecore.KnnIndex("obs", backend="kdtree")
        buffer = ecore.ReplayBuffer(300, obs=Field((40,)), action=Field(), index=index)
        buffer.extend(keys[:254], 0, np.zeros(254), keys[1:255], False)
        return buffer

    steps = keys[254:258], 0, np.zeros(4), keys[255:259], False
    return Script(build, [batch("extend", 4, *steps), whole("nearest", keys[:2], 3)])


def adapter(build, method, make_arguments):
    rng = np.random.default_rng(0)
    return Script(build, [whole(method, *make_arguments(rng)) for _ in range(4)])


def transition(rng):
    return rng.random(2), 1, rng.random(), rng.random(2), False


def fast_step(rng):
    step = {key: rng.random(2) for key in ("obs", "nobs", "act")}
    return [step | {"rew": 1, "don": 0, "first": False, "reps": 1, "ims": np.ones((2, 2, 3))}]


def frame_history():
    calls = []
    for t in range(4):
        calls.append(whole("store_frame", np.full((2, 2, 1), t + 1)))
        calls.append(whole("store_effect", t % 3, 1, 0.5, t == 1))
    return Script(lambda: compat.FrameHistoryBuffer(3, 2, seed=0), calls)


def lru_knn():
    calls = [whole("add", [t, 0], t) for t in range(4)] + [whole("peek", [3, 0], 9, True)]
    return Script(
        lambda: compat.LRU_KNN(3, 2, "maze", backend="kdtree"),
        calls,
        lambda table: (table.states, table.q_values_decay),
    )


def qdnd():
    keys, actions = np.arange(10.0).reshape(5, 2), np.arange(5) % 2
    add = batch("add", 5, keys, actions, np.arange(5.0), list(range(5)))

    def read(dictionary):
        found = [dictionary.query(keys, action, 2) for action in range(2)]
        return contents(dictionary._memory), found

    def build():
        return compat.QDND(2, 2, 2, return_additional_data=True, backend="kdtree")

    return Script(build, [add, add], read)


GOALS = {"achieved_goal": Field((3,)), "desired_goal": Field((3,))}, goals
ENERGY = ecore.EpisodePrioritized(ecore.TrajectoryEnergy(), floor=0.1)
CHANNELS = {
    "a": ecore.Prioritized(draw="distinct", initial="max_stored"),
    "b": ecore.Uniform(draw="distinct"),
}

SCRIPTS = {
    "sum_tree": tree(ecore.SumSegmentTree),
    "min_tree": tree(ecore.MinSegmentTree),
    "max_tree": tree(ecore.MaxSegmentTree),
    "kdtree_splitting": backend("kdtree", 254, 3),
    "kdtree_rebuilding": backend("kdtree", 2045, 20),
    "numpy_backend": backend("numpy", 10, 3),
    "episodic": values(lambda: ecore.EpisodicMemory(3, 2, 2, k=2, backend="kdtree")),
    "episodic_ids": values(lambda: ecore.EpisodicMemory(3, 2, 2, k=2, backend="numpy"), ids=True),
    "episodic_threshold": values(
        lambda: ecore.EpisodicMemory(2, 2, 2, k=2, threshold=1, backend="kdtree")
    ),
    "episodic_bytes": values(
        lambda: ecore.EpisodicMemory(3, 2, 2, k=2, payload_dtype=bytes, backend="kdtree"),
        payloads=[b"x" * length for length in (40, 0, 3, 100, 1, 7)],
    ),
    "episodic_extras": with_extras(),
    "episodic_recalled": recalled(),
    "counts": counts(),
    "dictionary": dictionary(),
    "graph_max": graph(5),
    "graph_expected": graph(7, backup="expected"),
    "graph_threshold": graph(2, threshold=1),
    "graph_hub": hub(),
    "graph_hub_removed": hub(remove=True),
    "novelty": novelty(),
    "uniform": replay(more_calls=[whole("sample_sequences", 2, 3)], n_step=2, gamma=0.5),
    "channels": replay(sampler=CHANNELS, demonstrations=ecore.Demonstrations()),
    "autoreset": replay((Frames((2, 16, 16), stack=2), pictures), autoreset="next_step"),
    "recycling": recycling(),
    "on_disk": recycling(directory=tempfile.gettempdir()),
    "full_starts": after_full_draws(
        sampler=ecore.Prioritized(), eviction=ecore.PrioritizedEviction(candidates=3)
    ),
    "vector_rewards": after_full_draws(reward=Field((2,))),
    "hindsight": replay(GOALS, hindsight=ecore.Hindsight(reached), n_step=2, gamma=0.5),
    "episode_priorities": replay(GOALS, sampler=ENERGY, demonstrations=ecore.Demonstrations()),
    "episodes_evicted_by_priority": replay(
        GOALS,
        capacity=3,
        sampler={"a": ecore.Prioritized(), "b": ENERGY},
        eviction=ecore.PrioritizedEviction(candidates=2),
    ),
    "any_length": any_length(),
    "any_length_on_disk": any_length(directory=tempfile.gettempdir()),
    "any_length_waiting": replay(
        (WORDS_AND_POINTS, words_and_points), admission=ecore.WholeEpisodes()
    ),
    "whole_episodes": replay(
        (Frames((2, 16, 16), stack=2, compress=True), pictures),
        admission=ecore.WholeEpisodes(),
        insert_limit=ecore.InsertLimit(1),
    ),
    "index_recycling": indexed(
        "kdtree", sampler=ecore.Prioritized(), eviction=ecore.PrioritizedEviction(candidates=3)
    ),
    "index_of_episodes": indexed("numpy", admission=ecore.WholeEpisodes()),
    "index_growing": index_growing(),
    "compat_uniform": adapter(lambda: compat.ReplayBuffer(3, seed=0), "add", transition),
    "compat_prioritized": adapter(
        lambda: compat.PrioritizedReplayBuffer(3, 0.6, seed=0), "add", transition
    ),
    "compat_fast": adapter(
        lambda: compat.FastReplayBuffer(3, None, True, 2, 1, seed=0), "add_frame", fast_step
    ),
    "compat_figar": adapter(lambda: compat.FiGARReplayBuffer(3, seed=0), "add_frame", fast_step),
    "compat_frame_history": frame_history(),
    "compat_lru_knn": lru_knn(),
    "compat_qdnd": qdnd(),
}
