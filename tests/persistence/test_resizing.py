"""`load(capacity=)` gives what the slow models hold after evicting down to that capacity."""

import pickle

import numpy as np
import pytest

import ecore
from ecore._core import checks
from ecore._persistent import state
from ecore._persistent.archive import write_archive
from tests.support.allocations import traced_memory
from tests.support.graph_model import END, GraphModel, assert_agrees
from tests.support.replay_driver import Player
from tests.support.replay_options import CALLBACKS, options_for, pick, random_features
from tests.support.specimens import RESIZABLE, SPECIMENS, assert_identical, contents

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*did not follow the step before", "ignore:.*looks like a real step"
)


@pytest.fixture
def reloaded(tmp_path):
    def reload(thing, capacity, **options):
        thing.save(tmp_path / "file")
        callbacks = {name: CALLBACKS[name] for name in thing._state().unsaved}
        return ecore.load(tmp_path / "file", capacity=capacity, **callbacks, **options)

    return reload


@pytest.fixture(params=[48, state.CHUNK_BYTES], ids=["small chunks", "one chunk"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_BYTES", request.param)


def plain(capacity, **options):
    return ecore.ReplayBuffer(capacity, obs=ecore.Field(), action=ecore.Field(), **options)


def without_handles(batch):
    return {key: rows for key, rows in batch.items() if key != "handle"}


def test_a_larger_buffer_has_the_same_windows_and_room_for_more(reloaded):
    buffer = plain(20, num_envs=2, n_step=3, gamma=0.5)
    obs = np.arange(46).reshape(23, 2)
    buffer.extend(obs[:13], 0, obs[:13], obs[1:14], False)
    larger = reloaded(buffer, 40)
    windows = [without_handles(one.get(one.handles())) for one in (buffer, larger)]
    assert_identical(*windows)
    larger.extend(obs[13:], 0, obs[13:], obs[13:] + 2, False)
    assert larger.get(larger.handles())["obs"].tolist() == list(range(6, 46))
    assert larger.episodes()["length"].tolist() == [20, 20]


@pytest.mark.parametrize("seed", range(14))
def test_a_buffer_that_keeps_being_resized_agrees_with_the_model(seed, reloaded, chunks, tmp_path):
    rng = np.random.default_rng(seed)
    player = Player(options_for(random_features(rng), rng), seed)
    model, stale = player.model, []
    for _ in range(4):
        for _ in range(15):
            player.play()
        waiting = sum(len(stream.waiting) for key, stream in model.streams.items() if key[1])
        capacity = model.num_pinned + waiting + pick(rng, 1, 2, 3, 6, 9, 17, 30)
        if capacity == model.capacity:
            continue
        directory = pick(rng, None, tmp_path)
        player.buffer = reloaded(player.buffer, capacity, directory=directory)
        assert (player.buffer.directory is None) == (directory is None)
        model.capacity = player.options["capacity"] = capacity
        while len(model.steps) > capacity:
            model._remove(next(step for step in model.steps if not step.pinned))
        stale += [step.handle for step in player.seen]
        assert not player.buffer.is_live(stale).any()
        for step, handle in zip(model.steps, player.buffer.handles().tolist(), strict=True):
            step.handle = handle
        player.check_contents()
        assert {step.handle for step in model.steps}.isdisjoint(stale)
    for _ in range(15):
        player.play()
        assert not player.buffer.is_live(stale).any()
    player.check_contents()


def film(rng, count):
    """Stacks of two frames. A frame changes a few pixels, or all a little, or is a new scene."""
    frames = [rng.integers(200, size=(32, 32), dtype=np.uint8)]
    for kind in rng.choice(["few", "all", "scene"], count, p=[0.6, 0.35, 0.05]):
        frame = frames[-1] + rng.integers(2, size=(32, 32), dtype=np.uint8) * (kind == "all")
        frame[tuple(rng.integers(32, size=2))] += 1
        frames.append(rng.permutation(frame) if kind == "scene" else frame)
    return np.stack([frames[:-1], frames[1:]], axis=1)


@pytest.mark.parametrize("admission", [None, ecore.WholeEpisodes()], ids=["stored", "waiting"])
def test_compressed_frames_keep_the_chains_that_they_rest_on(admission, reloaded, chunks):
    rng, spec = np.random.default_rng(0), ecore.Frames((2, 32, 32), stack=2, compress=True)
    obs = np.stack([film(rng, 201), film(rng, 201)], axis=1)
    options = {"obs": spec, "action": ecore.Field(), "num_envs": 2, "admission": admission}
    options["autoreset"] = "disabled"
    buffer, whole = ecore.ReplayBuffer(70, **options), ecore.ReplayBuffer(400, **options)
    codecs = set()
    for start, capacity in zip(range(0, 200, 40), (31, 90, 60, 1, 9), strict=True):
        now, ends = np.arange(start, start + 40), rng.random((40, 2)) < 0.1
        for one in (buffer, whole):
            one.extend(obs[now], 0, np.zeros((40, 2)), obs[now + 1], ends)
        count = min(len(buffer), capacity)
        buffer = reloaded(buffer, capacity)
        assert (len(buffer), buffer.num_waiting) == (count, whole.num_waiting)
        kept = [without_handles(one.get(one.handles()[-count:])) for one in (buffer, whole)]
        assert_identical(*kept)
        codecs.update(state.whole_copy(buffer._state().arrays["frames.obs.0.patches"])[:, 2])
    assert codecs == {0, 1}
    assert buffer.num_cuts == 0


def test_pinned_steps_must_fit(reloaded):
    buffer = plain(9, demonstrations=ecore.Demonstrations())
    buffer.extend([0, 1, 2], 0, [0, 0, 0], [1, 2, 3], False, pinned=True)
    buffer.add(7, 0, 0, 8, False)
    full = reloaded(buffer, 3)
    assert (len(full), full.num_pinned) == (3, 3)
    with pytest.raises(ValueError, match=r"^capacity must be at least 3, to hold the pinned"):
        reloaded(buffer, 2)


def test_a_capacity_whose_handles_would_repeat_old_ones_is_refused(tmp_path):
    buffer = plain(1024)
    buffer.add(0, 0, 0, 1, False)
    saved = buffer._state()
    saved.arrays["steps.generation"] = np.uint32([2**24])
    with open(tmp_path / "file", "wb") as file:
        write_archive(file, "ReplayBuffer", saved)
    with pytest.raises(ValueError, match="capacity must be at least 9, for new handles"):
        ecore.load(tmp_path / "file", capacity=8)
    assert ecore.load(tmp_path / "file", capacity=9).handles()[0] > 2**34


def entries(memory, table, count):
    """A table's most recently used entries, oldest first."""
    handles = memory.handles(table)[-count:]
    return memory.get(handles)


@pytest.mark.parametrize("capacity", [1, 5, 13, 100])
@pytest.mark.parametrize("name", ["episodic", "counts", "dictionary"])
def test_a_memory_keeps_each_tables_most_recently_used(name, capacity, reloaded, chunks):
    memory = SPECIMENS[name].used()
    resized = reloaded(memory, capacity)
    assert resized.capacity == capacity
    for table in range(memory.num_actions):
        assert_identical(entries(resized, table, 1000), entries(memory, table, capacity))


@pytest.mark.parametrize("name", ["episodic", "counts", "dictionary", "novelty"])
def test_a_larger_memory_goes_on_as_one_that_always_had_the_room(name, reloaded):
    specimen = SPECIMENS[name]
    steady, grown = reloaded(specimen.build(), 200), reloaded(specimen.used(2), 200)
    rng = np.random.default_rng(0)
    for _ in range(2):
        specimen.step(steady, rng)
    for memory in (steady, grown):
        rng = np.random.default_rng(1)
        for _ in range(20):
            specimen.step(memory, rng)
    saved = [
        {k: state.whole_copy(v) for k, v in one._state().arrays.items() if "generations" not in k}
        for one in (steady, grown)
    ]
    assert_identical(*saved)


def test_a_smaller_novelty_memory_remembers_the_latest_keys(reloaded):
    memory = ecore.EpisodicNovelty(8, 1, 2, k=1, backend="kdtree")
    for key in range(6):
        memory.observe([[10 * key], [-10 * key]])
    smaller = reloaded(memory, 1)
    assert len(smaller) == 2
    assert_identical(smaller.peek([[50], [-50]]), memory.peek([[50], [-50]]))
    assert (smaller.peek([[0], [0]]) > memory.peek([[0], [0]])).all()


def shrink(model, capacity):
    for slot in model.order[:-capacity]:
        model.evict(slot)
    new = {slot: rank for rank, slot in enumerate(sorted(model.order[-capacity:]))}
    model.states = [model.states[slot] for slot in new]
    model.order = [new[slot] for slot in model.order[-capacity:]]
    model.edges = {(new[s], a, new.get(t, END)): paid for (s, a, t), paid in model.edges.items()}
    for one in model.states:
        one.finder = one.finder and (new[one.finder[0]], one.finder[1])
    model.capacity = capacity


@pytest.mark.parametrize("backup", ["max", "expected"])
@pytest.mark.parametrize("seed", range(3))
def test_a_graph_unlinks_as_eviction_does(backup, seed, reloaded, chunks):
    rng, options = np.random.default_rng(seed), {"backup": backup, "gamma": 0.9, "budget": 3}
    memory = ecore.GraphMemory(12, 2, 2, backend="kdtree", **options)
    model = GraphModel(12, 2, **options)
    for capacity in (7, 20, 9, 2, 5):
        keys = rng.integers(4, size=(41, 2)).astype(float)
        steps = keys[:-1], rng.integers(2, size=40), rng.normal(size=40), keys[1:]
        ends = rng.random(40) < 0.2
        memory.add(*steps, ends)
        model.add(*steps, ends)
        assert_agrees(memory, model)
        memory = reloaded(memory, capacity)
        shrink(model, capacity)
        assert_agrees(memory, model)


@pytest.mark.parametrize("name", RESIZABLE)
def test_no_handle_is_ever_given_out_twice(name, tmp_path):
    specimen, rng = SPECIMENS[name], np.random.default_rng(0)
    thing, old = specimen.build(), set()
    for capacity in (9, 64, 10, 11, 8, 33):
        given = set()
        for _ in range(12):
            specimen.step(thing, rng)
            given.update(thing.handles().tolist())
        assert given
        assert given.isdisjoint(old)
        old |= given
        if capacity in (10, 33) and hasattr(thing, "clear"):
            thing.clear()
        thing.save(tmp_path / "file")
        thing = ecore.load(tmp_path / "file", capacity=capacity, **specimen.callbacks)


@pytest.mark.parametrize("name", RESIZABLE)
def test_the_saved_capacity_changes_nothing(name, tmp_path):
    thing = SPECIMENS[name].used(15)
    thing.save(tmp_path / "file")
    twin = ecore.load(tmp_path / "file", capacity=thing.capacity, **SPECIMENS[name].callbacks)
    assert pickle.dumps(twin) == pickle.dumps(thing)


@pytest.mark.parametrize("name", sorted(SPECIMENS.keys() - RESIZABLE))
def test_other_kinds_refuse_it_by_name(name, reloaded):
    thing = SPECIMENS[name].used(3)
    with pytest.raises(TypeError, match=f"{thing._kind}.*'capacity'"):
        reloaded(thing, 5)
    assert_identical(contents(reloaded(thing, None)), contents(thing))


@pytest.mark.parametrize("capacity", [0, -1, 2**31, 2.5, "9", True])
def test_a_bad_capacity_is_not_blamed_on_the_file(capacity, reloaded):
    with pytest.raises((TypeError, ValueError), match=r"^capacity must be"):
        reloaded(plain(9), capacity)


def large_buffer(obs):
    buffer = ecore.ReplayBuffer(600, obs=obs, action=ecore.Field())
    rng = np.random.default_rng(0)
    for _ in range(7):
        pictures = rng.integers(256, size=(101, 200, 200), dtype=np.uint8)
        buffer.extend(pictures[:-1], 0, np.zeros(100), pictures[1:], False)
    return buffer


def large_memory():
    memory = ecore.EpisodicMemory(6000, 1000, backend="numpy")
    keys = np.random.default_rng(0).random((6000, 1000), np.float32)
    memory.write(keys, np.arange(6000), merge=False)
    return memory


@pytest.mark.parametrize(
    "build",
    [
        lambda: large_buffer(ecore.Field((200, 200), "uint8")),
        lambda: large_buffer(ecore.Frames((200, 200))),
        large_memory,
    ],
    ids=["rows", "frames", "keys"],
)
def test_a_file_opens_on_a_machine_that_could_not_hold_it(build, tmp_path, monkeypatch):
    thing = build()
    thing.save(tmp_path / "file")
    monkeypatch.setattr(checks, "memory_bytes", lambda: 12_000_000)
    with pytest.raises(ecore.CheckpointError, match=r"too large .* ecore.load\(path, capacity="):
        ecore.load(tmp_path / "file")
    with traced_memory() as traced:
        small = ecore.load(tmp_path / "file", capacity=20)
    assert traced.peak + small.nbytes < 12e6
    kept = [without_handles(one.get(one.handles()[-20:])) for one in (small, thing)]
    assert_identical(*kept)
