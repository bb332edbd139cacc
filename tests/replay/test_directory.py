"""A buffer with a directory keeps its steps in scratch files, and otherwise acts as any other.

The slow model checks it with every other option, in test_against_model.py.
"""

import copy
import gc
import json
import os
import pickle
import shutil
import sys
import zipfile

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from ecore._core.machine import memory_bytes
from tests.support.allocations import traced_memory
from tests.support.scratch_files import cached_bytes, descriptors, disk_bytes, evict, mappings
from tests.support.specimens import assert_identical

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SHAPE = (64, 64)
DECLARATIONS = {"field": Field(SHAPE, "uint8"), "frames": Frames(SHAPE)}


def filled(directory, steps=50, obs=DECLARATIONS["frames"], kind=ReplayBuffer, **options):
    buffer = kind(steps, obs=obs, action=Field(), directory=directory, seed=0, **options)
    images = np.random.default_rng(0).integers(256, size=(steps + 1, *SHAPE), dtype=np.uint8)
    buffer.extend(images[:-1], np.arange(steps), np.ones(steps), images[1:], False)
    return buffer


def everything(buffer):
    return buffer.get(buffer.handles()), buffer.sample(8)


class Named(ReplayBuffer):
    name = None


@needs_proc
@pytest.mark.parametrize("obs", DECLARATIONS)
def test_the_steps_are_in_unnamed_files_that_grow_with_it_and_go_with_it(obs, tmp_path):
    buffer = filled(tmp_path, 500, DECLARATIONS[obs])
    assert os.listdir(tmp_path) == []
    assert buffer.nbytes > 500 * 64 * 64
    assert 0.95 * buffer.nbytes < disk_bytes(tmp_path) < 2.1 * buffer.nbytes
    assert_identical(everything(buffer), everything(filled(None, 500, DECLARATIONS[obs])))
    buffer.clear()
    assert disk_bytes(tmp_path) == 0
    del buffer
    assert descriptors(tmp_path) == mappings(tmp_path) == []


@needs_proc
def test_snapshots_are_in_the_files_and_their_room_is_reused(tmp_path):
    buffer = ReplayBuffer(20, obs=Field(), action=Field(), snapshots=True, directory=tmp_path)
    rng, given = np.random.default_rng(0), {}
    for _ in range(400):
        snapshot = rng.bytes(rng.choice([0, 1, 511, 512, 513, 50_000]))
        given[buffer.add(0, 0, 0, 0, False, snapshot=snapshot)] = snapshot
    handles = buffer.handles()
    assert buffer.get_snapshots(handles) == [given[handle] for handle in handles]
    assert sum(len(given[handle]) for handle in handles) < disk_bytes(tmp_path) < 21 * 50_000


@needs_proc
def test_a_long_episode_waits_in_a_file(tmp_path):
    options = {"obs": DECLARATIONS["field"], "admission": ecore.WholeEpisodes(), "gamma": 0.5}
    on_disk, in_memory = filled(tmp_path, 700, **options), filled(None, 700, **options)
    before = mappings(tmp_path)
    assert (len(on_disk), on_disk.num_waiting) == (0, 700)
    twin = copy.deepcopy(on_disk)
    for buffer in on_disk, in_memory, twin:
        buffer.end_episodes()
    assert_identical([everything(on_disk), everything(twin)], [everything(in_memory)] * 2)
    del twin, buffer
    assert max(size for _, size in set(before) - set(mappings(tmp_path))) >= 700 * 2 * 64 * 64


def wandering(directory, obs, **options):
    """Three streams of short episodes, which have gone round the buffer. A few pixels change."""
    buffer = ReplayBuffer(
        900, obs=obs, action=Field(), num_envs=3, directory=directory, seed=0, **options
    )
    rng = np.random.default_rng(0)
    images = np.repeat(rng.integers(256, size=(1, 3, *SHAPE), dtype=np.uint8), 401, axis=0)
    images[:, :, :8] = rng.integers(256, size=(401, 3, 8, SHAPE[1]))
    buffer.extend(images[:-1], 0, np.ones((400, 3)), images[1:], rng.random((400, 3)) < 0.05)
    return buffer


@needs_proc
@pytest.mark.parametrize("obs", [*DECLARATIONS.values(), Frames(SHAPE, compress=True)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction()}]
)
def test_a_cold_batch_is_right_and_is_not_a_chain_of_page_faults(obs, options, tmp_path):
    resource = pytest.importorskip("resource")
    on_disk, in_memory = wandering(tmp_path, obs, **options), wandering(None, obs, **options)
    handles = in_memory.handles()[::29]
    for read in (
        lambda buffer: buffer.sample(32),
        lambda buffer: buffer.sample(32, n_step=9, gamma=0.5),
        lambda buffer: buffer.sample_sequences(8, 6, burn_in=3),
        lambda buffer: buffer.sample_sequences(8, 6, fields=["all_obs"]),
        lambda buffer: buffer.get(handles, length=5, burn_in=2, cross_episodes=True),
    ):
        counts = []
        for _ in range(2):  # The first time, pages of the program itself may fault too.
            expected = read(in_memory)
            evict(tmp_path)
            if cached_bytes(tmp_path) > 0:
                pytest.skip("the temporary folder is in memory")
            faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
            found = read(on_disk)
            counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - faults)
            assert_identical(found, expected)
        assert min(counts) <= 2


def test_the_folder_is_made_and_a_relative_path_is_fixed_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = filled("runs/é")
    monkeypatch.chdir("/")
    assert copy.copy(buffer).directory == buffer.directory == str(tmp_path / "runs" / "é")
    assert f"directory={buffer.directory!r}" in repr(buffer)
    assert filled(None).directory is None


def test_a_buffer_outlives_its_folder(tmp_path):
    buffer = filled(tmp_path / "gone", obs=Frames(SHAPE, compress=True))
    (tmp_path / "gone").rmdir()
    buffer.clear()
    image = np.ones(SHAPE, np.uint8)
    assert np.array_equal(buffer.get(buffer.add(image, 0, 0, image, False))["obs"], image)


@pytest.mark.parametrize(
    ("directory", "error"),
    [(3, TypeError), (True, TypeError), ("", ValueError), ("\0", ValueError)],
)
def test_what_is_no_path_is_refused(directory, error):
    with pytest.raises(error, match="directory must be the path of a folder"):
        filled(directory)


@pytest.mark.parametrize("inside", ["", "folder"])
def test_a_file_in_the_folders_place_is_named_and_left_alone(inside, tmp_path):
    filled(None).save(path := tmp_path / "file")
    before = path.read_bytes()
    for call in filled, lambda directory: ecore.load(path, directory=directory):
        with pytest.raises(NotADirectoryError, match="directory must be a folder") as caught:
            call(path / inside)
        assert caught.value.filename == str(path / inside)
    assert path.read_bytes() == before


def test_only_a_buffer_in_memory_must_fit_in_memory(tmp_path, monkeypatch):
    options = {"obs": Frames((1000, 1000)), "action": Field()}
    capacity = 2 * memory_bytes() // 10**6
    with pytest.raises(ValueError, match="keep the steps on disk with directory="):
        ReplayBuffer(capacity, **options)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=3 * memory_bytes()))
    ReplayBuffer(capacity, **options, directory=tmp_path).save(tmp_path / "large")
    with pytest.raises(ecore.CheckpointError, match=r"too large to open here.*directory="):
        ecore.load(tmp_path / "large")
    assert ecore.load(tmp_path / "large", directory=tmp_path).capacity == capacity
    with pytest.warns(RuntimeWarning, match=f"GB when full, but the disk of {tmp_path} has room"):
        ReplayBuffer(2 * capacity, **options, directory=tmp_path)


def test_indexes_must_still_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("ecore._core.checks.memory_bytes", lambda: 10**6)
    with pytest.raises(ValueError, match="the indexes of a buffer of 100,000"):
        filled(tmp_path, 100_000, sampler=ecore.Prioritized())


def test_a_file_does_not_say_where_its_steps_were(tmp_path, capsys):
    on_disk = filled(tmp_path / "first")
    on_disk.save(tmp_path / "a", progress=True)
    filled(None).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    in_memory = ecore.load(tmp_path / "a")
    moved = ecore.load(tmp_path / "a", directory=tmp_path / "second", progress=True)
    assert (in_memory.directory, moved.directory) == (None, str(tmp_path / "second"))
    expected = everything(on_disk)
    assert_identical([everything(in_memory), everything(moved)], [expected, expected])
    shown = capsys.readouterr().err
    assert "saving ReplayBuffer: 100%" in shown
    assert "loading ReplayBuffer: 100%" in shown


def test_a_file_cannot_choose_a_folder_to_write_in(tmp_path):
    filled(None).save(tmp_path / "plain")
    with zipfile.ZipFile(tmp_path / "plain") as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
        header = json.loads(old.read("header.json"))
        header["config"]["directory"] = str(tmp_path / "chosen")
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    assert ecore.load(tmp_path / "new").directory is None
    assert not (tmp_path / "chosen").exists()


def test_only_buffers_are_loaded_into_a_directory(tmp_path):
    ecore.SumSegmentTree(4).save(tmp_path / "tree")
    with pytest.raises(TypeError, match="directory"):
        ecore.load(tmp_path / "tree", directory=tmp_path)


@pytest.mark.parametrize("protocol", [None, *range(pickle.HIGHEST_PROTOCOL + 1)])
def test_a_copy_has_files_of_its_own_in_the_same_folder(protocol, tmp_path):
    buffer = filled(tmp_path, kind=Named)
    buffer.name = ["mine"]
    twin = (
        copy.deepcopy(buffer) if protocol is None else pickle.loads(pickle.dumps(buffer, protocol))
    )
    assert (type(twin), twin.name, twin.directory) == (Named, ["mine"], str(tmp_path))
    expected = everything(buffer)
    buffer.clear()
    assert_identical(everything(twin), expected)


@needs_proc
def test_a_pickle_outlives_the_files_and_opens_where_its_folder_cannot_be(tmp_path):
    pickled = pickle.dumps(filled(tmp_path / "scratch"))
    gc.collect()
    assert descriptors(tmp_path) == []
    (tmp_path / "scratch").rmdir()
    (tmp_path / "scratch").touch()
    with pytest.warns(RuntimeWarning, match="goes into memory, as its directory is unusable"):
        loaded = pickle.loads(pickled)
    assert loaded.directory is None
    assert_identical(everything(loaded), everything(filled(None)))


@pytest.mark.parametrize("obs", DECLARATIONS)
def test_files_pickles_and_copies_stream(obs, tmp_path, monkeypatch):
    monkeypatch.setattr("ecore._persistent.spool._PIECE_BYTES", 4096)
    buffer, path = filled(tmp_path, 6000, DECLARATIONS[obs]), tmp_path / "file"
    with traced_memory() as traced:
        buffer.save(path)
        copies = [ecore.load(path, directory=tmp_path), copy.deepcopy(buffer)]
        with open(path, "w+b") as file:
            pickle.dump(buffer, file)
            file.seek(0)
            copies.append(pickle.load(file))
    path.unlink()
    assert traced.peak < 10**7 < buffer.nbytes / 2
    assert_identical([one.sample(64) for one in copies], [buffer.sample(64)] * 3)


@pytest.mark.parametrize("directory", [5, ""])
def test_a_bad_directory_is_not_blamed_on_the_file(directory, tmp_path):
    ecore.ReplayBuffer(5, obs=ecore.Field(), action=ecore.Field()).save(tmp_path / "file")
    with pytest.raises(ValueError, match=r"^directory must be the path of a folder"):
        ecore.load(tmp_path / "file", directory=directory)
