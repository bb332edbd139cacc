"""Writers in real child processes, which start in every way and end in every way."""

import multiprocessing
import sys
from pathlib import Path

import pytest

from tests.support.subprocesses import output_of

pytestmark = pytest.mark.heavy

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
every_method = pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
SETUP = """
import multiprocessing, signal
from tests.support.collectors import *

context = multiprocessing.get_context({method!r})
context.set_forkserver_preload(["ecore"])
buffer = ecore.ReplayBuffer(10_000, **SCALARS, num_envs=3)

def start(target, *arguments, **options):
    process = context.Process(target=target, args=arguments, **options)
    process.start()
    return process

def run_lengths():
    return sorted(buffer.episodes()["length"].tolist())
"""


def lines_of(code, method="fork"):
    return output_of(SETUP.format(method=method), code, cwd=Path(__file__).parents[2]).splitlines()


@every_method
def test_collectors_feed_a_buffer_whose_callbacks_cannot_be_pickled(method):
    code = """
    buffer = ecore.ReplayBuffer(
        10_000, **SCALARS, num_envs=3, admission=ecore.WholeEpisodes(admit=lambda episode: True)
    )
    processes = [start(collect, buffer.writer(batch_size=64), e, 1000 + e) for e in range(2)]
    for process in processes:
        process.join()
    print(run_lengths(), buffer.num_cuts)
    """
    assert lines_of(code, method) == ["[1000, 1001] 0"]


@every_method
def test_a_child_need_not_flush_and_is_told_of_adding_to_a_copy(method):
    code = """
    start(count, buffer.writer(), 0, 300, 0).join()
    eventually(lambda: len(buffer) == 300)
    start(add_to_a_copy, buffer).join()
    count(buffer, 0, 1, 0)
    """
    (copied,) = lines_of(code, method)
    assert "only a copy" in copied
    assert "writer()" in copied


@every_method
def test_collectors_get_an_error_when_their_owner_dies(method):
    """Under fork, the second collector inherits all that the owner held for the first."""
    code = """
    for env_id in range(2):
        ours, theirs = context.Pipe()
        start(collect_until_the_owner_goes, buffer.writer(), env_id, theirs)
        ours.recv()
    os._exit(0)
    """
    assert ["buffer is gone" in line for line in lines_of(code, method)] == [True, True]


def test_a_forked_collector_feeds_a_buffer_on_disk(tmp_path):
    code = f"""
    buffer = ecore.ReplayBuffer(10_000, **SCALARS, num_envs=3, directory={str(tmp_path)!r})
    start(collect, buffer.writer(), 1, 1000).join()
    print(run_lengths())
    """
    assert lines_of(code) == ["[1000]"]


def test_the_workers_of_a_pool_may_share_one_writer():
    code = """
    with context.Pool(2, keep, [buffer.writer(batch_size=8)]) as pool:
        pool.map(collect_with_the_kept_writer, range(3), 1)
    print(run_lengths())
    """
    assert lines_of(code) == ["[100, 100, 100]"]


@every_method
def test_the_steps_of_a_pool_outlive_its_workers(method):
    code = """
    with context.Pool(2, keep, [buffer.writer()]) as pool:
        for first in range(0, 12, 3):  # The environments go from one worker to the other.
            pool.map(play_with_the_kept_writer, range(first, first + 3), 1)
    eventually(lambda: len(buffer) == 600)
    print(run_lengths() == [50] * 12)
    """
    assert lines_of(code, method) == ["True"]


def test_a_forked_child_leaves_its_parents_steps_and_pipes_alone():
    code = """
    def child():
        global buffer
        in_child(lambda: add_to_a_copy(buffer, lambda one: one.writer()))
        del buffer
        collect(writer, 1, 5)

    with buffer.writer(batch_size=4) as writer:
        count(writer, 0, 6, 0)
        in_child(child)
    print(run_lengths())
    """
    copied, lengths = lines_of(code)
    assert "only a copy" in copied
    assert lengths == "[5, 6]"


def test_collectors_that_are_killed_at_200_random_moments_lose_no_accepted_step():
    code = """
    buffer = ecore.ReplayBuffer(10**6, **SCALARS, snapshots=True)
    writer, random, total = buffer.writer(batch_size=16), np.random.default_rng(0), 0
    for _ in range(200):
        accepted = context.RawValue("q")
        victim = start(count_aloud, writer, accepted)
        if random.random() < 0.9:  # The others die as they start or connect.
            eventually(lambda: accepted.value)
        time.sleep(random.uniform(0, 0.003))
        victim.kill()
        victim.join()
        with buffer.writer() as successor:  # It is let in once the victim's queue is empty.
            successor.end_episodes()
        eventually(lambda: len(buffer) >= accepted.value)
        steps = stored(buffer)
        assert steps == list(range(len(steps))) and len(steps) - accepted.value in (0, 1)
        assert buffer.get_snapshots(buffer.handles()) == [snapshot_for(int(t)) for t in steps]
        total += len(steps)
        buffer.clear()
    eventually(lambda: threading.active_count() == 3)  # The entrance's and the last successor's.
    print(total >= 150)
    """
    assert lines_of(code) == ["True"]


def test_a_collector_that_died_while_it_asked_for_an_environment_is_no_rival():
    code = """
    def keep_the_owner_busy():  # So that the dead collector's grant lasts a while.
        may_admit.set()
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            pass

    for _ in range(8):
        may_admit = threading.Event()
        admission = ecore.WholeEpisodes(admit=lambda episode: may_admit.wait(60))
        buffer = ecore.ReplayBuffer(100, **SCALARS, admission=admission)
        holder = buffer.writer()
        holder.add(0, 0, 0, 1, True)
        victim = start(count, buffer.writer(), 0, 1)
        time.sleep(0.1)
        victim.kill()
        victim.join()
        threading.Timer(0.05, keep_the_owner_busy).start()
        with buffer.writer() as successor:
            successor.add(5, 0, 0, 6, True)
        print(stored(buffer))
    """
    assert lines_of(code) == ["[0.0, 5.0]"] * 8


def test_a_child_that_is_forked_while_steps_are_stored_finds_the_buffer_whole():
    code = """
    def look():
        steps = stored(buffer)
        assert steps == list(range(int(steps[0]), int(steps[0]) + len(steps)))

    start(count, buffer.writer(), 0, 2**24, 0, daemon=True)
    eventually(lambda: len(buffer))
    for _ in range(30):
        in_child(look)
    """
    assert lines_of(code) == []


def test_steps_are_stored_while_another_thread_holds_the_gil():
    code = """
    finished = context.RawValue("b")

    def collect_and_say_so(writer):
        collect(writer, 0, 5000)
        finished.value = 1

    writer = buffer.writer(batch_size=8)
    process = start(lambda: (count(writer, 0, 1, 1), time.sleep(0.1), collect_and_say_so(writer)))
    eventually(lambda: len(buffer))
    sys.setswitchinterval(1000)
    while not finished.value:
        pass
    print(len(buffer))
    """
    assert lines_of(code) == ["5001"]


@on_linux
def test_an_idle_queue_wakes_no_thread_and_has_no_name():
    code = """
    def wakes():
        (thread,) = [one for one in threading.enumerate() if one.name == "ecore-store"]
        with open(f"/proc/self/task/{thread.native_id}/status") as status:
            return [line for line in status if "ctxt_switches" in line]

    def is_still():
        before = wakes()
        time.sleep(0.2)
        return wakes() == before

    writer = buffer.writer()
    count(writer, 0, 10, 0)
    writer.flush()
    eventually(is_still)
    print(os.fstat(writer._link.outbox.file.fileno()).st_nlink)
    """
    assert lines_of(code) == ["0"]


@on_linux
def test_a_queue_of_camera_frames_is_bounded_in_bytes():
    code = """
    limit = ecore.InsertLimit(1, head_start=1, timeout=0.05)
    buffer = ecore.ReplayBuffer(
        100, obs=Frames((480, 480, 3), compress=True), action=Field(), insert_limit=limit
    )
    writer, frame, before = buffer.writer(), np.ones((480, 480, 3), np.uint8), statm(1)
    try:
        for accepted in range(100):
            writer.add(frame, 0, 0, frame, False)
    except TimeoutError:
        print(5 < accepted < 15, statm(1) - before < 60 << 20)
    """
    assert lines_of(code) == ["True True"]


@on_linux
def test_steps_wait_out_a_lack_of_memory_in_the_owner():
    code = """
    def collect_noise(writer, pipe):
        frames = np.random.default_rng(0).integers(256, size=(201, 240, 320, 3), dtype=np.uint8)
        for t in range(200):
            if t == 1:
                writer.flush()
                pipe.send(None)
                pipe.recv()
            try:
                writer.add(frames[t], t, 0, frames[t + 1], False)
            except MemoryError as error:
                pipe.send(str(error))
                pipe.recv()
                writer.add(frames[t], t, 0, frames[t + 1], False)
        writer.flush()

    buffer = ecore.ReplayBuffer(200, obs=Frames((240, 320, 3), compress=True), action=Field())
    ours, theirs = context.Pipe()
    process = start(collect_noise, buffer.writer(), theirs)
    theirs.close()
    ours.recv()
    limit_addresses(1 << 20)
    ours.send(None)
    cause = ours.recv()
    limit_addresses(None)
    ours.send(None)
    process.join()
    actions = buffer.get(buffer.handles(), fields="action")["action"]
    print("memory" in cause, actions.tolist() == list(range(200)), buffer.num_cuts)
    """
    assert lines_of(code) == ["True True 0"]


def test_ctrl_c_ends_a_collector_that_the_insert_limit_holds_and_its_steps_stay_queued():
    code = """
    def collect_until_interrupted(writer):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with writer:
                count_aloud(writer, accepted)
        except KeyboardInterrupt:
            print("interrupted", flush=True)

    limit, accepted = ecore.InsertLimit(1, head_start=1, timeout=1000), context.RawValue("q")
    buffer = ecore.ReplayBuffer(100, **SCALARS, snapshots=True, insert_limit=limit)
    process = start(collect_until_interrupted, buffer.writer(batch_size=5))
    eventually(lambda: accepted.value == 21)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    buffer.sample(100)
    eventually(lambda: len(buffer) == 21)
    """
    assert lines_of(code) == ["interrupted"]


def test_interruptions_at_any_moment_never_damage_a_record():
    code = """
    buffer = ecore.ReplayBuffer(400, obs=Field((100_000,), "uint8"), action=Field())

    def interrupt(number, frame):
        if frame.f_globals["__name__"].startswith("ecore.replay._writers"):
            interruptions.append(None)
            raise KeyboardInterrupt

    def interrupted(writer):
        signal.signal(signal.SIGALRM, interrupt)
        with writer:
            writer.add(np.zeros(100_000, np.uint8), 0, 0, np.zeros(100_000, np.uint8), False)
            writer.flush()
            signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
            while len(interruptions) < 200:
                obs = np.full(100_000, len(interruptions), np.uint8)
                try:
                    writer.add(obs, obs[0], 0, obs.copy(), False)
                except KeyboardInterrupt:
                    pass
            signal.setitimer(signal.ITIMER_REAL, 0)
            writer.add(obs.copy(), obs[0], 1, obs.copy(), False)

    interruptions = []
    process = start(interrupted, buffer.writer(batch_size=3))
    process.join()
    batch = buffer.get(buffer.handles())
    print(process.exitcode, batch["reward"][-1], (batch["obs"].T == batch["action"]).all())
    """
    assert lines_of(code) == ["0 1.0 True"]


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 starts no thread as it exits")
def test_the_exit_stores_what_it_waits_for_and_ends_cleanly_amid_steps():
    code = """
    def late(writer):
        time.sleep(0.1)
        collect(writer, 0, 1000)
        print("flushed")

    start(late, buffer.writer())
    start(count, buffer.writer(), 0, 10**9, 1, daemon=True)
    eventually(lambda: len(buffer))
    """
    assert lines_of(code) == ["flushed"]


def test_nothing_listens():
    code = """
    import socket
    socket.socket.bind = socket.socket.listen = None
    start(collect, buffer.writer(), 0, 10).join()
    print(run_lengths())
    """
    assert lines_of(code, "spawn") == ["[10]"]
