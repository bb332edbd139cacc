"""What ecore does only on macOS, run here against imitations of that system's answers."""

import errno
import fcntl
import os
import socket
import stat
import tempfile
import threading

import pytest

import ecore
from ecore.replay._writers import pipes
from tests.support.collectors import SCALARS, count, stored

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
def _keeps_pipes_open(monkeypatch):
    monkeypatch.setattr(pipes, "KEEPS_OPEN_MILLISECONDS", 10**6)


@pytest.mark.usefixtures("_keeps_pipes_open")
def test_a_collector_that_holds_both_ends_of_its_pipe_sees_the_owner_go():
    inside, entrance = pipes.new_pipe()
    threading.Thread(target=lambda: (inside.wait(), inside.close())).start()
    with pytest.raises(BrokenPipeError, match="buffer is gone"), open(os.devnull) as file:
        pipes.connect(entrance, file.fileno())


@pytest.mark.usefixtures("_keeps_pipes_open")
def test_without_memfd_a_queue_is_a_file_that_has_no_name(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    buffer, large = ecore.ReplayBuffer(3000, **SCALARS, snapshots=True), os.urandom(3 << 20)
    with buffer.writer() as writer:
        count(writer, 0, 2000)
        writer.add(2000, 0, 0, 2001, False, snapshot=large)
        assert os.fstat(writer._link.outbox.file.fileno()).st_dev == tmp_path.stat().st_dev
        assert list(tmp_path.iterdir()) == []
    assert stored(buffer) == list(range(2001))
    assert buffer.get_snapshots(buffer.handles()[-1]) == large


@pytest.mark.parametrize("code", [errno.ENOTCONN, errno.EPROTOTYPE])
def test_every_error_for_a_lost_peer_says_that_the_buffer_is_gone(monkeypatch, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    buffer = ecore.ReplayBuffer(100, **SCALARS)
    monkeypatch.setattr(pipes.End, "sendmsg", fail)
    with pytest.raises(BrokenPipeError, match="buffer is gone"), buffer.writer() as writer:
        count(writer, 0, 1)


def test_the_entrance_outlives_a_lack_of_descriptors(monkeypatch):
    """Linux drops the descriptor in silence, whereas macOS raises an error."""
    receive, earlier_threads = socket.recv_fds, threading.enumerate()

    def fail_once(*arguments):
        if threading.current_thread() in earlier_threads:  # It serves another test's buffer.
            return receive(*arguments)
        monkeypatch.undo()
        for descriptor in receive(*arguments)[1]:
            os.close(descriptor)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    buffer = ecore.ReplayBuffer(100, **SCALARS)
    monkeypatch.setattr(socket, "recv_fds", fail_once)
    with pytest.raises(OSError, match="no descriptor to spare"), buffer.writer() as writer:
        count(writer, 0, 1)
    with buffer.writer() as writer:
        count(writer, 0, 2)
    assert len(buffer) == 2
