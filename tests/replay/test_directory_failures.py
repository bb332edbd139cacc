"""A buffer on disk meets a full disk, a forked child and a kill, each in a process of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.subprocesses import output_of

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

COMMON = f"""
    import copy, errno, pickle, signal, warnings
    sys.path.append({str(Path(__file__).parents[1] / "support")!r})
    from scratch_files import descriptors, mappings

    def raised(kind, call, *arguments, **options):
        try:
            call(*arguments, **options)
        except kind as error:
            return error
        raise AssertionError(f"{{call}} did not raise")

    def same(first, second):
        a, b = (one.get(one.handles()) for one in (first, second))
        return first.num_waiting == second.num_waiting and all(
            np.array_equal(a[key], b[key]) for key in a
        )
    """

# Each case runs out of room in another file. Its twin in memory gets only the steps that it took.
FILL_THE_DISK = """
    warnings.filterwarnings("ignore", ".*but the disk of")
    rng = np.random.default_rng(0)
    noise = lambda old: rng.integers(256, size=(64, 64), dtype=np.uint8)

    def drift(old):
        new = old.copy()
        new[rng.integers(64, size=8)] = noise(old)[:8]
        return new

    plain = Field((64, 64), "uint8")
    cases = {
        "rows": (noise, {"obs": plain}),
        "frames": (noise, {"obs": Frames((64, 64))}),
        "patches": (drift, {"obs": Frames((64, 64), compress=True)}),
        "snapshots": (lambda old: old, {"obs": Frames((64, 64)), "snapshots": True}),
        "episodes": (noise, {"obs": plain, "admission": ecore.WholeEpisodes()}),
        "priorities": (noise, {"obs": plain, "sampler": ecore.Prioritized(), "n_step": 3}),
    }
    for name, (change, options) in cases.items():
        options |= {"action": Field(), "gamma": 0.9, "seed": 0}
        buffer = ecore.ReplayBuffer(10**5, **options, directory=folder)
        twin, obs = ecore.ReplayBuffer(10**5, **options), noise(None)
        extra = {"snapshot": rng.bytes(3000)} if name == "snapshots" else {}
        crowd()
        for count in range(10**5):
            # Every episode's last observation is one that no other step starts from.
            step = (obs, count, 1, change(obs), count % 7 == 6)
            try:
                buffer.add(*step, **extra)
            except OSError as error:
                assert (error.errno, error.filename) == (expected, folder), error
                assert "What was stored is safe" in str(error)
                break
            twin.add(*step, **extra)
            obs = change(obs) if step[4] else step[3]
        assert 100 < len(buffer) < 10**5 and same(buffer, twin), name
        raised(OSError, buffer.add, *step, **extra)
        raised(OSError, copy.deepcopy, buffer)
        make_room()
        assert buffer.add(*step, **extra) == twin.add(*step, **extra)
        assert same(buffer, twin), name
        assert np.array_equal(buffer.sample(32)["next_obs"], twin.sample(32)["next_obs"])

        for count in range(100):
            twin.add(noise(None), 0, 1, noise(None), True, **extra)
        twin.save("file")
        del buffer
        crowd()
        raised(OSError, ecore.load, "file", directory=folder)
        make_room()
        assert descriptors(folder) == [], name
        assert same(ecore.load("file", directory=folder), twin), name
    """

SMALL_DISK = """
    import ctypes
    libc = ctypes.CDLL(None)
    folder = os.path.abspath("disk")
    os.mkdir(folder)
    assert libc.mount(b"none", os.fsencode(folder), b"tmpfs", 0, b"size=16m") == 0
    expected = errno.ENOSPC

    def crowd():
        with open(f"{folder}/other", "wb") as file:
            file.write(bytes(14 << 20))

    def make_room():
        os.remove(f"{folder}/other")
    """


def test_a_limit_on_file_sizes_raises_from_the_write_and_loses_nothing(tmp_path):
    limit = """
        folder, expected = os.path.abspath("disk"), errno.EFBIG
        crowd = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
        make_room = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        """
    output_of(COMMON, limit, FILL_THE_DISK, cwd=tmp_path)


def test_a_full_disk_raises_from_the_write_and_loses_nothing(tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    trial = [*own_mounts, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("a process cannot mount a small disk of its own here")
    output_of(COMMON, SMALL_DISK, FILL_THE_DISK, cwd=tmp_path, under=own_mounts)


def test_an_unwritable_folder_is_named(tmp_path):
    tmp_path.chmod(0o555)
    code = """
        make = lambda folder: ecore.ReplayBuffer(9, obs=Field(), action=Field(), directory=folder)
        make(None)
        if os.getuid() == 0:  # Permissions do not bind the superuser.
            os.setuid(65534)
        for folder in os.getcwd(), os.path.abspath("inside"):
            error = raised(PermissionError, make, folder)
            assert error.filename == folder and "directory" in str(error), error
        """
    output_of(COMMON, code, cwd=tmp_path)


FILLED = """
    folder = os.getcwd()
    images = np.random.default_rng(0).integers(256, size=(101, 32, 32), dtype=np.uint8)
    steps = images[:-1], 0, np.ones(100), images[1:], False

    def filled(directory):
        buffer = ecore.ReplayBuffer(
            100, obs=Frames((32, 32)), action=Field(), sampler=ecore.Prioritized(),
            snapshots=True, directory=directory,
        )
        buffer.extend(*steps)
        return buffer

    buffer = filled(folder)
    """


def test_a_forked_child_is_refused_and_cannot_harm_its_parent(tmp_path):
    code = """
        handles = buffer.handles()
        buffer.save("file")

        def child():
            global buffer
            assert descriptors(folder) == mappings(folder) == []
            for call, *arguments in [
                (buffer.extend, *steps), (buffer.sample, 4), (buffer.sample_sequences, 4, 2),
                (buffer.get, handles), (buffer.get_snapshots, handles), (buffer.episodes,),
                (buffer.update_priorities, handles, np.ones(100)), (buffer.handles,),
                (buffer.end_episodes,), (buffer.clear,), (len, buffer), (buffer.save, "other"),
                (pickle.dumps, buffer), (copy.deepcopy, buffer), (buffer.writer,),
            ]:
                error = raised(RuntimeError, call, *arguments)
                assert "belong to the parent process" in str(error), error
            in_child(lambda: raised(RuntimeError, buffer.clear))
            del buffer, call, arguments, error
            assert same(ecore.load("file", directory=folder), filled(None))

        in_child(child)
        assert same(buffer, filled(None))
        buffer.extend(*steps)
        assert os.listdir() == ["file"]
        """
    output_of(COMMON, FILLED, code, cwd=tmp_path)


def test_a_spawned_child_gets_a_copy(tmp_path):
    code = """
        import multiprocessing
        child = multiprocessing.get_context("spawn").Process(
            target=ecore.ReplayBuffer.save, args=(buffer, "file")
        )
        child.start()
        child.join()
        assert same(ecore.load("file"), buffer)
        """
    output_of(COMMON, FILLED, code, cwd=tmp_path)


def test_a_kill_leaves_no_file_even_while_a_child_lives_on(tmp_path):
    code = """
        reading, writing = os.pipe()
        finished, alive = os.pipe()
        if not (owner := os.fork()):
            os.close(alive)
            buffer = filled(f"{folder}/owners")
            if not os.fork():
                os.write(writing, str(os.getpid()).encode())
            os.read(finished, 1)  # Both wait until the test's process ends.
            os._exit(0)
        orphan = int(os.read(reading, 100))
        assert descriptors(f"{folder}/owners", owner)
        os.kill(owner, signal.SIGKILL)
        os.waitpid(owner, 0)
        assert os.listdir("owners") == descriptors(f"{folder}/owners", orphan) == []
        with open(f"/proc/{orphan}/maps") as maps:
            assert f"{folder}/owners" not in maps.read()
        """
    output_of(COMMON, FILLED, code, cwd=tmp_path)


def test_running_out_of_descriptors_is_an_error_that_names_the_folder(tmp_path):
    code = """
        build = lambda: ecore.ReplayBuffer(1, obs=Field(), action=Field(), directory="d", seed=0)
        build()  # This imports all that a buffer needs.
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        error = raised(OSError, build)
        print(error.errno == errno.EMFILE, error.filename, error.strerror)
    """
    printed = output_of(COMMON, code, cwd=tmp_path)
    assert printed.startswith(f"True {tmp_path / 'd'} ")
    assert "cannot keep its scratch files in directory" in printed
