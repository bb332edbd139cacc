"""`save` and `load` take open binary files, and a file holds a repeated observation once."""

import gzip
import io
import os
import threading

import numpy as np
import pytest

import ecore
from ecore._persistent import opening
from tests.support.checkpoints import ring, state_of
from tests.support.specimens import assert_identical


def test_a_file_is_used_from_where_it_stands_and_stays_open(tmp_path):
    buffer = ring(50)
    with open(tmp_path / "file", "w+b") as on_disk:
        for file in (on_disk, io.BytesIO()):
            file.write(b"my own header")
            buffer.save(file)
            with pytest.raises(ecore.CheckpointError, match="at its end: seek"):
                ecore.load(file)
            file.seek(len(b"my own header"))
            assert_identical(state_of(ecore.load(file)), state_of(buffer))
            assert file.read() == b""


@pytest.mark.parametrize("buffering", [0, -1])
@pytest.mark.parametrize("in_memory", [1, 10**8])
def test_a_buffer_goes_through_a_pipe(buffering, in_memory, monkeypatch):
    monkeypatch.setattr(opening, "_MAX_COPY_IN_MEMORY", in_memory)
    buffer, (listen, announce) = ring(2000), os.pipe()

    def send():
        with open(announce, "wb", buffering) as file:
            buffer.save(file)

    sender = threading.Thread(target=send)
    sender.start()
    with open(listen, "rb", buffering) as file:
        assert_identical(state_of(ecore.load(file)), state_of(buffer))
    sender.join()


class Upload:
    def __init__(self):
        self.pieces = []

    def write(self, data):
        self.pieces.append(data)


class Trickle(io.RawIOBase, Upload):
    def write(self, data):
        self.pieces.append(bytes(data[:1000]))
        return len(self.pieces[-1])


@pytest.mark.parametrize("kind", [Upload, Trickle])
def test_any_writer_will_do(kind):
    buffer, writer = ring(50), kind()
    writer.pieces = []
    buffer.save(writer)
    assert_identical(state_of(ecore.load(io.BytesIO(b"".join(writer.pieces)))), state_of(buffer))


def test_a_compressed_file_works(tmp_path):
    buffer = ring(50)
    with gzip.open(tmp_path / "file", "wb") as file:
        buffer.save(file)
    with gzip.open(tmp_path / "file") as file:
        assert_identical(state_of(ecore.load(file)), state_of(buffer))


def test_two_saves_in_one_file_are_not_taken_for_the_last():
    file = io.BytesIO()
    ring(5).save(file)
    ring(6).save(file)
    file.seek(0)
    with pytest.raises(ecore.CheckpointError, match="more than one save"):
        ecore.load(file)


@pytest.mark.parametrize("wrong", [io.StringIO(), 3, None])
def test_what_is_no_binary_file_is_refused(wrong):
    for call in (ring(5).save, ecore.load):
        with pytest.raises(TypeError, match="binary mode"):
            call(wrong)


def test_a_repeated_observation_is_saved_once():
    buffer, file = ring(1000), io.BytesIO()
    buffer.save(file)
    assert file.tell() < 1.05 * 1000 * 400 * 4
    file.seek(0)
    with np.load(file) as arrays:
        assert np.flatnonzero(arrays["steps.keeps_next_obs"]).tolist() == [999]
        assert np.array_equal(arrays["next_obs.0"], buffer.get(buffer.handles()[-1:])["next_obs"])
