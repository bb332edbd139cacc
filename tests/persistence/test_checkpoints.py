"""A checkpoint always equals a save, writes only what changed, and leaves a small folder."""

import copy
import gc
import io
import os
import pickle
import shutil

import numpy as np
import pytest

import ecore
from ecore._info import describe
from ecore._persistent.checkpoints import changes, update
from tests.support.allocations import traced_memory
from tests.support.checkpoints import assert_holds, files_of, ring, size_of, state_of, walk
from tests.support.replay_driver import Player
from tests.support.replay_options import CALLBACKS, FEATURES, options_for, random_features
from tests.support.specimens import RESIZABLE, SPECIMENS, assert_identical, contents


@pytest.fixture
def tiny_items(monkeypatch):
    """Makes small objects use all that large ones do: hashes, many segments, and cleaning."""
    monkeypatch.setattr(changes, "_SMALL_BYTES", 16)
    monkeypatch.setattr(changes, "_LEAST_HASHED_BYTES", 8)
    monkeypatch.setattr(update, "_LEAST_SEGMENT_BYTES", 512)


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.usefixtures("tiny_items")
@pytest.mark.parametrize("name", SPECIMENS)
def test_a_run_that_resumes_from_checkpoints_is_bit_identical(name, tmp_path):
    specimen = SPECIMENS[name]
    steady, stopping = specimen.build(), specimen.build()
    ours, theirs, chance = (np.random.default_rng(seed) for seed in (0, 0, 1))
    for step in range(60):
        if step == 40 and hasattr(steady, "clear"):
            steady.clear()
            stopping.clear()
        if chance.random() < 0.3 or step in (0, 40):
            stopping.checkpoint(tmp_path, wait=chance.random() < 0.5).result()
            assert_holds(tmp_path, stopping)
            if chance.random() < 0.5:
                stopping = ecore.load(tmp_path, **specimen.callbacks)
        assert_identical(specimen.step(stopping, ours), specimen.step(steady, theirs))
    assert_identical(contents(stopping), contents(steady))


@pytest.mark.usefixtures("tiny_items")
@pytest.mark.parametrize("seed", range(1000 if os.environ.get("ECORE_LONG_TESTS") else 36))
def test_no_change_to_a_buffer_is_missed(seed, tmp_path):
    """Whatever changes a stored row, a priority or a frame without marking it fails here."""
    rng = np.random.default_rng(seed)
    features = {list(FEATURES)[seed]} if seed < len(FEATURES) else random_features(rng)
    player = Player(options_for(features, rng) | {"capacity": int(rng.choice([5, 20, 70]))}, seed)
    for _ in range(60):
        player.play()
        if rng.random() < 0.4:
            folder = tmp_path / rng.choice(["usual", "other"], p=[0.8, 0.2])
            player.buffer.checkpoint(folder)
            assert_holds(folder, player.buffer)
            if rng.random() < 0.2:
                needed = player.buffer._state().unsaved.keys() & CALLBACKS.keys()
                player.buffer = ecore.load(folder, **{name: CALLBACKS[name] for name in needed})


@pytest.mark.parametrize("envs", [1, 3])
def test_no_change_to_a_plain_ring_is_missed(envs, tmp_path):
    """Steps that only go on with their episodes take the shortest way into a buffer."""
    fields = {"obs": ecore.Field((2,)), "action": ecore.Field(), "autoreset": "disabled"}
    buffer = ecore.ReplayBuffer(20, **fields, num_envs=envs, sampler=ecore.Prioritized())
    rng, now = np.random.default_rng(0), 0
    obs, zeros = rng.random((100, envs, 2)), np.zeros((100, envs))
    for count in rng.integers(1, 4, size=25):
        times = slice(now, now := now + count)
        priority = 0.5 + rng.random((count, envs))
        buffer.extend(obs[times], zeros[times], priority, obs[1:][times], False, priority=priority)
        buffer.checkpoint(tmp_path)
        assert_holds(tmp_path, buffer)


@pytest.mark.parametrize("options", [{}, {"admission": ecore.WholeEpisodes()}], ids=str)
def test_no_step_that_a_writer_stores_during_a_checkpoint_is_missed(options, tmp_path):
    fields = {"obs": ecore.Field(), "action": ecore.Field(), "sampler": ecore.Prioritized()}
    buffer = ecore.ReplayBuffer(50, **fields, gamma=0.5, **options)
    with buffer.writer() as writer:
        for step in range(400):
            writer.add(step, 0, 1.0, step + 1, step % 7 == 6)
            if step % 9 == 0:
                buffer.checkpoint(tmp_path, wait=False)
            if step % 40 == 39:
                writer.flush()
                buffer.checkpoint(tmp_path)
                assert_holds(tmp_path, buffer)
    assert len(buffer) == 50


def written_by_checkpoint(thing, folder):
    before = files_of(folder)
    thing.checkpoint(folder)
    return size_of(folder, but=before - {"manifest.json"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eviction": ecore.PrioritizedEviction()},
        {"snapshots": True},
        {"obs": ecore.Frames((1600,), compress=True)},
        {"directory": "."},
    ],
    ids=str,
)
def test_only_what_changed_is_written_also_after_a_load(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer, folder, rng = ring(5000, **options), tmp_path / "folder", np.random.default_rng(0)
    buffer.checkpoint(folder)
    for _ in range(2):
        walk(buffer, rng, 50)
        assert written_by_checkpoint(buffer, folder) < 0.06 * size_of(folder)
        buffer = ecore.load(folder, directory=buffer.directory)
    assert_holds(folder, buffer)


def test_a_memory_writes_only_what_changed(tmp_path):
    rng = np.random.default_rng(0)
    memory = ecore.EpisodicMemory(5000, 64, payload_dtype=str, backend="numpy")

    def write(count):
        texts = ["x" * length for length in rng.integers(400, size=count)]
        memory.write(rng.random((count, 64)), rng.random(count), payloads=texts)

    write(5000)
    memory.lookup(memory.get(rng.permutation(memory.handles())[:1000])["key"])
    memory.checkpoint(tmp_path)
    for _ in range(2):
        write(50)
        assert written_by_checkpoint(memory, tmp_path) < 0.06 * size_of(tmp_path)
        memory = ecore.load(tmp_path)
    assert_holds(tmp_path, memory)


@pytest.mark.parametrize("steps", [1, 20, 700])
@pytest.mark.parametrize("options", [{}, {"eviction": ecore.PrioritizedEviction()}], ids=str)
def test_the_folder_stays_near_the_size_of_a_file(steps, options, tmp_path):
    buffer, rng = ring(1000, width=100, **options), np.random.default_rng(0)
    for _ in range(12 if steps > 100 else 70):
        walk(buffer, rng, steps)
        buffer.checkpoint(tmp_path)
        buffer.save(file := io.BytesIO())
        assert size_of(tmp_path) < 1.5 * file.tell()
    assert_holds(tmp_path, buffer)
    buffer.clear()
    buffer.checkpoint(tmp_path)
    assert size_of(tmp_path) < 5000


def test_the_state_is_that_of_the_call_however_late_it_is_written(tmp_path):
    buffer, rng = ring(3000), np.random.default_rng(0)
    for _ in range(3):
        walk(buffer, rng, 500)
        twin, done = copy.deepcopy(buffer), buffer.checkpoint(tmp_path, wait=False)
        walk(buffer, rng, 500)
        assert done.result() is None
        assert_holds(tmp_path, twin)


def test_the_copies_that_wait_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(update, "MAX_WAITING_BYTES", 1 << 20)
    buffer = ring(12_000, directory=tmp_path)
    with traced_memory() as traced:
        buffer.checkpoint(tmp_path / "folder", wait=False).result()
    assert traced.peak < 4e6 < size_of(tmp_path / "folder") / 4


@pytest.mark.parametrize("name", RESIZABLE)
def test_a_folder_loads_with_the_options_of_a_file(name, tmp_path):
    specimen, folder = SPECIMENS[name], tmp_path / "folder"
    thing = specimen.used()
    thing.save(tmp_path / "file")
    thing.checkpoint(folder)
    options = {"capacity": 7, **specimen.callbacks}
    if isinstance(thing, ecore.ReplayBuffer):
        options |= {"directory": tmp_path, "seed": 5}
    del thing
    small = ecore.load(folder, **options)
    assert_identical(state_of(small), state_of(ecore.load(tmp_path / "file", **options)))
    small.checkpoint(folder)
    assert_holds(folder, small)


def test_info_and_progress_read_a_folder(tmp_path, capsys):
    buffer = SPECIMENS["replay_frames"].used()
    buffer.note = "mine"
    buffer.checkpoint(tmp_path / "folder")
    buffer.save(tmp_path / "file")
    lines = [describe(tmp_path / name).splitlines() for name in ("folder", "file")]
    assert lines[0][1:] == lines[1][1:]
    assert ecore.load(tmp_path / "folder", progress=True).note == "mine"
    assert "loading ReplayBuffer: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.pt", "manifest.json", "logs/"])
def test_a_folder_that_holds_other_things_is_refused(name, tmp_path):
    (tmp_path / name).mkdir() if name.endswith("/") else (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"holds '{name.rstrip('/')}'"):
        ring(10).checkpoint(tmp_path)
    assert len(os.listdir(tmp_path)) == 1


def test_a_folder_belongs_to_its_writer_while_that_lives(tmp_path):
    first, second = ring(10), SPECIMENS["episodic"].used()
    first.checkpoint(tmp_path, wait=False).result()
    for other in (second, ecore.load(tmp_path), pickle.loads(pickle.dumps(first))):
        with pytest.raises(ValueError, match="another live object"):
            other.checkpoint(tmp_path)
    assert_holds(tmp_path, first)
    old = files_of(tmp_path)
    first.itself = first
    gc.disable()
    try:
        del first
        second.checkpoint(tmp_path)
    finally:
        gc.enable()
    assert_holds(tmp_path, second)
    assert files_of(tmp_path) & old == {"manifest.json"}


def test_a_loaded_object_does_not_build_on_a_checkpoint_that_was_replaced(tmp_path):
    first = ring(100)
    first.checkpoint(tmp_path)
    loaded = ecore.load(tmp_path)
    walk(first, np.random.default_rng(1), 10)
    first.checkpoint(tmp_path)
    del first
    loaded.checkpoint(tmp_path)
    assert_holds(tmp_path, loaded)


@pytest.mark.parametrize("harm", ["folder", "segment", "truncation"])
def test_what_was_deleted_is_written_again(harm, tmp_path):
    buffer, folder = ring(100), tmp_path / "new" / "folder"
    buffer.checkpoint(folder)
    largest = max(folder.iterdir(), key=os.path.getsize)
    {
        "folder": lambda: shutil.rmtree(folder),
        "segment": largest.unlink,
        "truncation": lambda: os.truncate(largest, 10),
    }[harm]()
    buffer.checkpoint(folder)
    assert_holds(folder, buffer)


def test_a_new_folder_each_time_keeps_few_files_open(tmp_path):
    buffer, before = ring(10), len(os.listdir("/dev/fd"))
    for number in range(20):
        buffer.checkpoint(tmp_path / str(number))
    assert len(os.listdir("/dev/fd")) <= before + 3


def test_permissions_are_kept_and_obeyed(tmp_path):
    buffer = ring(10)
    buffer.checkpoint(tmp_path)
    (tmp_path / "manifest.json").chmod(0o600)
    before = files_of(tmp_path) - {"manifest.json"}
    buffer.checkpoint(tmp_path)
    assert {(tmp_path / n).stat().st_mode & 0o777 for n in files_of(tmp_path) - before} == {0o600}
    (tmp_path / "manifest.json").chmod(0o400)
    with pytest.raises(PermissionError):
        buffer.checkpoint(tmp_path)
