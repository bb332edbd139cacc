"""Whatever goes wrong, a folder holds the earlier state or the new one, or says what is damaged."""

import concurrent.futures
import contextlib
import copy
import errno
import fcntl
import itertools
import json
import os
import signal
import sys
import threading
import time
import zlib

import numpy as np
import pytest

import ecore
from ecore._persistent import checkpoints
from ecore._persistent.checkpoints import manifest, segments, update
from ecore._persistent.opening import open_saved
from tests.persistence.test_bad_files import mutate_config
from tests.persistence.test_saving import in_child
from tests.support.allocations import traced_memory
from tests.support.checkpoints import assert_holds, files_of, ring, state_of, walk
from tests.support.specimens import SPECIMENS, assert_identical, contents
from tests.support.subprocesses import output_of


def advance(buffer):
    """One round of a seeded run, whose number the buffer keeps."""
    walk(buffer, np.random.default_rng(buffer.round), 30)
    buffer.round += 1


def test_after_each_of_100_kills_the_run_goes_on_bit_for_bit(tmp_path):
    steady, rng = (
        ring(300, width=20, eviction=ecore.PrioritizedEviction()),
        np.random.default_rng(0),
    )
    steady.round = 0
    copy.deepcopy(steady).checkpoint(tmp_path)
    listen, announce = os.pipe()

    def run_for_ever():
        buffer = ecore.load(tmp_path)
        for done in itertools.count():
            advance(buffer)
            if done == kills % 2:  # The first checkpoint after a load has more to do.
                os.write(announce, b"!")
            buffer.checkpoint(tmp_path, wait=buffer.round % 2 == 0)

    interrupted = 0
    for kills in itertools.count():
        if kills >= 100 and interrupted >= 10:
            break
        child = in_child(run_for_ever)
        os.read(listen, 1)
        time.sleep(rng.uniform(0, 0.02 + kills / 10_000))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        resumed = ecore.load(tmp_path)
        assert resumed.round >= steady.round
        while steady.round < resumed.round:
            advance(steady)
        assert_identical(state_of(resumed), state_of(steady))
        text = (tmp_path / "manifest.json").read_text()
        interrupted += any(name not in text for name in files_of(tmp_path) - {"manifest.json"})
    os.close(listen)
    os.close(announce)
    resumed.checkpoint(tmp_path)
    text = (tmp_path / "manifest.json").read_text()
    assert [name for name in files_of(tmp_path) if name not in text] == ["manifest.json"]


@contextlib.contextmanager
def failing_at(call, error):
    """Raises from the n-th Python function that the checkpoint's code enters."""
    calls, folder = itertools.count(), os.path.dirname(checkpoints.__file__)
    fired = []

    def trace(frame, event, _):
        code = frame.f_code
        # Generators are also entered as they are closed, where an error cannot be raised.
        if code.co_filename.startswith(folder) and not code.co_flags & 0x20:
            is_spared = code.co_name in ("run", "settle", "result", "exception", "_close_all")
            if not is_spared and next(calls) == call:
                fired.append(code.co_name)
                raise error

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("error", [MemoryError, OSError, KeyboardInterrupt])
def test_a_failure_at_any_point_loses_nothing(error, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    buffer = ring(600, width=10, eviction=ecore.PrioritizedEviction(), snapshots=True)
    buffer.round, buffer.history = 0, np.zeros(2000)
    buffer.checkpoint(tmp_path)
    for call in itertools.count(
        len(error.__name__), 1 if os.environ.get("ECORE_LONG_TESTS") else 17
    ):
        earlier = copy.deepcopy(buffer)
        advance(buffer)
        buffer.history[call % 2000] = 1
        with failing_at(call, error) as fired, contextlib.suppress(error):
            buffer.checkpoint(tmp_path)
        assert_holds(tmp_path, buffer if ecore.load(tmp_path).round == buffer.round else earlier)
        advance(buffer)
        buffer.checkpoint(tmp_path)
        assert_holds(tmp_path, buffer)
        if not fired:
            break
    assert call > 100


def fill_the_disk(patch):
    write = segments.write_segment

    def write_then_fail(*arguments):
        write(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(segments, "write_segment", write_then_fail)


def test_a_failure_is_raised_once_and_the_next_checkpoint_is_still_small(tmp_path, monkeypatch):
    buffer, rng = ring(2000), np.random.default_rng(0)
    buffer.checkpoint(tmp_path)
    before = files_of(tmp_path)
    walk(buffer, rng, 10)
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        assert buffer.checkpoint(tmp_path, wait=False).exception().errno == errno.ENOSPC
        concurrent.futures.wait([buffer.checkpoint(tmp_path, wait=False)])
    assert files_of(tmp_path) == before
    with pytest.raises(OSError, match="No space"):
        buffer.checkpoint(tmp_path)
    buffer.checkpoint(tmp_path)
    assert_holds(tmp_path, buffer)
    assert len(files_of(tmp_path) - before) <= 3 < len(before) / 4


def test_exit_waits_for_a_checkpoint_and_raises_a_failure_that_nobody_read(tmp_path):
    code = """
    import atexit
    tree, late = ecore.SumSegmentTree(10**6), ecore.SumSegmentTree(4)
    tree[np.arange(10**6)] = late[0] = 1
    atexit.register(late.checkpoint, "late", wait=False)
    """
    output_of(code, "tree.checkpoint('tree', wait=False)", cwd=tmp_path)
    assert [ecore.load(tmp_path / name).sum() for name in ("tree", "late")] == [10**6, 1]
    too_little_room = "resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    with pytest.raises(AssertionError, match=r"OSError: .* too large"):
        output_of(code, too_little_room, "tree.checkpoint('tree', wait=False)", cwd=tmp_path)
    assert ecore.load(tmp_path / "tree").sum() == 10**6


def test_a_forked_child_that_has_yet_to_run_does_not_keep_the_folder_locked(tmp_path):
    code = f"""
    import subprocess
    subprocess.run([sys.executable, "-Wignore::DeprecationWarning", "-c", '''if True:
        import os
        wait, go = os.pipe()
        os.register_at_fork(after_in_child=lambda: (os.close(go), os.read(wait, 1)))
        import ecore
        tree = ecore.SumSegmentTree(3)
        tree.checkpoint({str(tmp_path)!r})
        if not os.fork():
            os._exit(0)
        tree = ecore.SumSegmentTree(4)
        tree.checkpoint({str(tmp_path)!r})
    '''], timeout=60, check=True)
    """
    output_of(code)
    assert len(ecore.load(tmp_path)) == 4


def test_a_forked_child_neither_shares_the_folder_nor_keeps_it_locked(tmp_path):
    buffer = ring(100)
    buffer.checkpoint(tmp_path / "parent")
    (listen, announce), (wait, go) = os.pipe(), os.pipe()

    def as_child():
        try:
            with pytest.raises(ValueError, match="another live object"):
                buffer.checkpoint(tmp_path / "parent")
            buffer.checkpoint(tmp_path / "child")
        finally:
            os.write(announce, b"!")
            os.read(wait, 1)
        return 0

    child = in_child(as_child)
    try:
        os.read(listen, 1)
        buffer = None
        ring(10).checkpoint(tmp_path / "parent")
    finally:
        os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert [len(ecore.load(tmp_path / name)) for name in ("parent", "child")] == [10, 100]
    for descriptor in (listen, announce, wait, go):
        os.close(descriptor)


@pytest.mark.parametrize("during", ["write", "read"])
def test_a_copy_of_the_manifests_descriptor_keeps_no_lock(during, tmp_path, monkeypatch):
    """A child that is forked meanwhile has such a copy, and may outlive the job."""
    buffer, copies, flock = ring(10), [], fcntl.flock

    def lock_and_copy(file, kind):
        flock(file, kind)
        if kind == {"write": fcntl.LOCK_EX, "read": fcntl.LOCK_SH}[during]:
            copies.append(os.dup(file if isinstance(file, int) else file.fileno()))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", lock_and_copy)
        buffer.checkpoint(tmp_path)
        ecore.load(tmp_path)
    with open(tmp_path / "manifest.json", "rb") as file:
        flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    (descriptor,) = copies
    os.close(descriptor)


def test_a_reader_keeps_its_segments_while_the_writer_goes_on(tmp_path):
    buffer = ring(100)
    buffer.checkpoint(tmp_path)
    old, expected = files_of(tmp_path), state_of(buffer)[1]["steps.obs.0"]
    with open_saved(tmp_path) as saved:
        for seed in range(2):
            walk(buffer, np.random.default_rng(seed), 100)
            buffer.checkpoint(tmp_path)
        assert np.array_equal(saved.read("steps.obs.0", np.float32, (100, 400)), expected)
    buffer.checkpoint(tmp_path)
    assert files_of(tmp_path) & old == {"manifest.json"}


def test_threads_may_checkpoint_and_add_at_once(tmp_path):
    buffer = ring(500, width=10)

    def work(seed):
        rng, waits = np.random.default_rng(seed), seed % 2 == 0
        for turn in range(10):
            with buffer._lock:  # The steps share a stream.
                walk(buffer, rng, 20)
            buffer.checkpoint(tmp_path, wait=waits)
            if waits or turn > 0:  # Or else the very first checkpoint may be unfinished.
                assert len(ecore.load(tmp_path)) == 500

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    buffer.checkpoint(tmp_path)
    assert_holds(tmp_path, buffer)


def test_other_calls_do_not_wait_for_the_disk(tmp_path, monkeypatch):
    buffer, may_write, write = ring(100), threading.Event(), segments.write_segment
    monkeypatch.setattr(segments, "write_segment", lambda *a: may_write.wait(60) and write(*a))
    done = buffer.checkpoint(tmp_path, wait=False)
    walk(buffer, np.random.default_rng(0), 10)
    assert (done.done(), done.cancel()) == (False, False)
    may_write.set()
    done.result()


@pytest.fixture
def used(tmp_path, monkeypatch):
    """A folder whose tables have several segments, and its object."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(update, "segments_to_clean", lambda *_, **__: [])
    specimen, rng = SPECIMENS["replay_recycling"], np.random.default_rng(0)
    buffer = specimen.used()
    buffer.history = np.arange(1000)
    for _ in range(3):
        specimen.step(buffer, rng)
        buffer.checkpoint(tmp_path)
    return tmp_path, buffer


def test_a_damaged_or_missing_file_is_named(used):
    folder, rng = used[0], np.random.default_rng(0)
    for path in list(folder.iterdir()):
        data = path.read_bytes()
        flips = [bytearray(data) for _ in range(6)]
        for flipped, position in zip(flips, [0, -1, *rng.integers(len(data), size=4)], strict=True):
            flipped[position] ^= 1 << rng.integers(8)
        for damaged in (*flips, data[:-1], data + b"\0", b"", None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(ecore.CheckpointError, match=f"{path.name} is (damaged|missing)"):
                ecore.load(folder)
        path.write_bytes(data)


def test_damage_that_a_writer_meets_is_named_and_then_repaired(tmp_path):
    ring(100).checkpoint(tmp_path)
    buffer, largest = ecore.load(tmp_path), max(tmp_path.iterdir(), key=os.path.getsize)
    largest.write_bytes(b"\xff" * largest.stat().st_size)
    with pytest.raises(ecore.CheckpointError, match=f"{largest.name} is damaged.*again"):
        buffer.checkpoint(tmp_path)
    buffer.checkpoint(tmp_path)
    assert_holds(tmp_path, buffer)


def mutate_segment(folder, tables, rng):
    """Changes a byte among a segment's numbers, and puts its checksums right."""
    listed = [segment for table in tables for segment in table["segments"]]
    segment = listed[rng.integers(len(listed))]
    data = bytearray((folder / segment["file"]).read_bytes())
    data[rng.integers(min(len(data), sum(segment["sizes"][:2])))] = rng.choice([0, 1, 2, 9, 255])
    (folder / segment["file"]).write_bytes(data)
    ends = np.cumsum([0, *segment["sizes"]])
    segment["checksums"] = [zlib.crc32(data[a:b]) for a, b in itertools.pairwise(ends)]


def test_a_mutated_manifest_is_refused_or_safe_to_use(used):
    """The checksums are right, so only the reader's own checks stand in the way."""
    folder, outcomes = used[0], set()
    originals = {path: path.read_bytes() for path in folder.iterdir()}
    for seed in range(20_000 if os.environ.get("ECORE_LONG_TESTS") else 300):
        rng, fields = np.random.default_rng(seed), json.loads(originals[folder / "manifest.json"])
        del fields["checksum"]
        tables, how = fields["tables"], rng.integers(8)
        filled = [table["segments"] for table in tables if table["segments"]]
        listed = filled[rng.integers(len(filled))]
        if how < 2:
            mutate_segment(folder, tables, rng)
        elif how == 2:
            listed[:] = [listed[i] for i in rng.integers(len(listed), size=rng.integers(4))]
        else:
            key = "arrays" if how == 3 else "tables"
            fields[key] = mutate_config(fields[key], rng)
        rest = b'",' + json.dumps(fields).encode()[1:]
        (folder / "manifest.json").write_bytes(manifest.START + b"%08x" % zlib.crc32(rest) + rest)
        try:
            with traced_memory() as traced:
                contents(ecore.load(folder))
            outcomes.add("loaded")
        except ecore.CheckpointError:
            outcomes.add("refused")
        assert traced.peak < 20e6, seed
        for path, data in originals.items() if how < 2 else ():
            path.write_bytes(data)
    assert outcomes == {"loaded", "refused"}
