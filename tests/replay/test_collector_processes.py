"""Writers in real child processes, which start in every way and end in every way."""

import multiprocessing
from pathlib import Path

import pytest

from tests.support.subprocesses import output_of

pytestmark = pytest.mark.heavy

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

def eventually(condition):
    while not condition():
        time.sleep(0.002)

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
def test_a_child_is_told_once_of_unsent_steps_and_of_adding_to_a_copy(method):
    code = """
    start(forget_to_flush, buffer.writer()).join()
    start(add_to_a_copy, buffer).join()
    count(buffer, 0, 1, 0)
    """
    unsent, copied = lines_of(code, method)
    assert "3 steps unsent" in unsent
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


def test_a_collector_that_is_killed_in_mid_message_loses_only_that_and_blocks_no_one():
    code = """
    entered, go_on = threading.Event(), threading.Event()

    def admit(episode):
        if episode["action"][0] == 0:
            entered.set()
            go_on.wait()
        return True

    buffer = ecore.ReplayBuffer(
        10**6, **SCALARS, num_envs=2, admission=ecore.WholeEpisodes(admit=admit)
    )

    def doomed(writer, pipe):
        writer.add(0, 0, 0, 1, True, env_ids=0)
        pipe.recv()  # The owner is now stuck in the callback, and reads no more.
        for t in range(1, 4):
            writer.add(t, 0, 0, t + 1, True, env_ids=0)
        writer._link._end.wait = lambda **_: os.kill(os.getpid(), signal.SIGKILL)
        many = np.zeros(10**6)
        writer.extend(many, 0, many, many, True, env_ids=0)  # The pipe fills part of the way.

    ours, theirs = context.Pipe()
    writer = buffer.writer(batch_size=1, max_pending=9)
    victim = start(doomed, writer, theirs)
    entered.wait()
    ours.send(None)
    victim.join()
    start(collect, buffer.writer(), 1, 50).join()
    print(victim.exitcode, run_lengths())
    go_on.set()
    eventually(lambda: threading.active_count() == 2)  # The entrance's stays.
    start(collect, writer, 0, 7).join()  # A successor may have the same writer.
    print(run_lengths())
    """
    assert lines_of(code) == ["-9 [50]", "[1, 1, 1, 1, 7, 50]"]


def test_interruptions_at_any_moment_never_damage_a_message():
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
                    writer.add(obs, obs[0], 0, obs, False)
                except KeyboardInterrupt:
                    pass
            signal.setitimer(signal.ITIMER_REAL, 0)
            writer.add(obs, obs[0], 1, obs, False)

    interruptions = []
    process = start(interrupted, buffer.writer(batch_size=3))
    process.join()
    batch = buffer.get(buffer.handles())
    print(process.exitcode, batch["reward"][-1], (batch["obs"].T == batch["action"]).all())
    """
    assert lines_of(code) == ["0 1.0 True"]


def test_the_exit_stores_what_it_waits_for_and_ends_cleanly_amid_messages():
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
