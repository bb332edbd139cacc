"""What ecore does only on macOS, run here against imitations of that system's answers."""

import errno
import fcntl
import os
import socket
import stat
import threading

import pytest

import ecore
from ecore.replay._writers import pipes
from tests.support.collectors import SCALARS, count

F_FULLFSYNC = 51


@pytest.fixture
def save_steps(monkeypatch):
    """Gives a function that saves a tree, and returns the order of its syncs and its rename."""
    steps, replace = [], os.replace

    def note(call, descriptor):
        steps.append(f"{call} {'folder' if stat.S_ISDIR(os.fstat(descriptor).st_mode) else 'file'}")

    def save(path, full_sync_error=None):
        def control(descriptor, request):
            assert request == F_FULLFSYNC
            if full_sync_error:
                raise OSError(full_sync_error, os.strerror(full_sync_error))
            note("flush", descriptor)

        monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", control)
        monkeypatch.setattr(os, "fsync", lambda descriptor: note("fsync", descriptor))
        monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("rename"), replace(*paths)))
        ecore.SumSegmentTree(4).save(path)
        return steps

    return save


def test_a_save_flushes_the_drives_cache_before_and_after_its_rename(save_steps, tmp_path):
    assert save_steps(tmp_path / "tree") == ["flush file", "rename", "flush folder"]


@pytest.mark.parametrize("refusal", [errno.ENOTSUP, errno.ENOTTY, errno.EINVAL])
def test_a_disk_that_cannot_be_flushed_gets_fsync(save_steps, tmp_path, refusal):
    assert save_steps(tmp_path / "tree", refusal) == ["fsync file", "rename", "fsync folder"]


def test_a_flush_that_fails_keeps_the_old_file(save_steps, tmp_path):
    (path := tmp_path / "tree").write_text("old")
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        save_steps(path, errno.EIO)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


@pytest.fixture
def _answers_on_arrival(monkeypatch):
    monkeypatch.setattr(pipes, "ANSWERS_ON_ARRIVAL", True)
    monkeypatch.setattr(pipes, "_ARRIVAL_MILLISECONDS", 10**6)


@pytest.mark.usefixtures("_answers_on_arrival")
@pytest.mark.parametrize("owner_goes", [False, True])
def test_a_collector_holds_its_pipe_until_the_owner_has_it_or_has_gone(owner_goes):
    inside, entrance = pipes.new_pipe()
    collector = threading.Thread(target=pipes.connect, args=[entrance], daemon=True)
    collector.start()
    inside.wait()
    collector.join(0.05)
    assert collector.is_alive()
    if owner_goes:
        inside.close()
    else:
        pipes.accept(inside).send(b"here")
    collector.join(60)
    assert not collector.is_alive()


@pytest.mark.usefixtures("_answers_on_arrival")
def test_the_first_answer_is_not_taken_for_that_of_a_message():
    buffer = ecore.ReplayBuffer(100, **SCALARS)
    with buffer.writer(batch_size=4) as writer:
        for t in range(3):
            count(writer, t, t + 1)
            writer.flush()
            assert len(buffer) == t + 1


@pytest.mark.parametrize("code", [errno.ENOTCONN, errno.EPROTOTYPE])
def test_every_error_for_a_lost_peer_says_that_the_buffer_is_gone(monkeypatch, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    buffer = ecore.ReplayBuffer(100, **SCALARS)
    monkeypatch.setattr(pipes.End, "send", fail)
    with pytest.raises(BrokenPipeError, match="buffer is gone"), buffer.writer() as writer:
        count(writer, 0, 1)


def test_the_entrance_outlives_a_lack_of_descriptors(monkeypatch):
    """Linux drops the descriptor in silence, whereas macOS raises an error."""
    receive, earlier_threads = socket.recv_fds, threading.enumerate()

    def fail_once(*arguments):
        if threading.current_thread() in earlier_threads:  # It serves another test's buffer.
            return receive(*arguments)
        monkeypatch.undo()
        os.close(*receive(*arguments)[1])
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    buffer = ecore.ReplayBuffer(100, **SCALARS)
    monkeypatch.setattr(socket, "recv_fds", fail_once)
    with pytest.raises(BrokenPipeError), buffer.writer() as writer:
        count(writer, 0, 1)
    with buffer.writer() as writer:
        count(writer, 0, 2)
    assert len(buffer) == 2
