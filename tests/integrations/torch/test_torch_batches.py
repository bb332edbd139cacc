"""Batches as tensors, and the prefetching iterator."""

import gc
import itertools
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import ecore
from ecore.backends._gpu import cuda as cuda_api
from ecore.integrations.torch import Prefetcher, to_tensors

pytestmark = pytest.mark.heavy


def filled_buffer():
    obs = {
        "camera": ecore.Frames((2, 8, 8), stack=2),
        "arm": (ecore.Field(3), ecore.Field((), bool)),
    }
    buffer = ecore.ReplayBuffer(50, obs=obs, action=ecore.Field((), "int64"), seed=0)
    for i in range(50):
        value = {"camera": np.full((2, 8, 8), i), "arm": ([i, 0, 1], i % 2)}
        buffer.add(value, i, i / 2, value, False)
    return buffer


def leaves(nest):
    if isinstance(nest, dict | tuple):
        return [
            leaf
            for part in (nest.values() if isinstance(nest, dict) else nest)
            for leaf in leaves(part)
        ]
    return [nest]


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ecore-prefetch")]


def test_tensors_on_the_cpu_share_the_batchs_memory():
    batch = filled_buffer().sample(4)
    tensors = to_tensors(batch)
    assert tensors.keys() == batch.keys()
    assert isinstance(tensors["obs"]["arm"], tuple)
    for tensor, array in zip(leaves(tensors), leaves(batch), strict=True):
        assert tensor.data_ptr() == array.ctypes.data
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_every_leaf_moves_to_the_device():
    buffer = filled_buffer()
    for batch in (buffer.sample(4), buffer.sample(0), buffer.get(buffer.handles()[0])):
        assert all(tensor.is_meta for tensor in leaves(to_tensors(batch, "meta")))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(4.0)[::-1],
        np.arange(4.0).astype(">f4"),
        np.broadcast_to(np.float32(1), 4),
        np.ones(4, "u1,f4")["f1"],
        np.float32(2),
    ],
)
def test_an_array_that_torch_cannot_view_is_copied(array):
    assert to_tensors(array).tolist() == array.tolist()


def test_a_leaf_without_numbers_is_refused():
    with pytest.raises(TypeError, match="batch must hold arrays of numbers"):
        to_tensors({"name": "cartpole"})


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"),
            ],
        ),
    ],
)
def test_prefetched_batches_are_the_buffers_own_in_order(device):
    buffer, twin = filled_buffer(), filled_buffer()
    with Prefetcher(lambda: buffer.sample(4), device=device) as batches:
        for batch in list(itertools.islice(batches, 10)):
            torch.testing.assert_close(batch, to_tensors(twin.sample(4), device), rtol=0, atol=0)


def test_drawing_starts_at_the_first_next_and_runs_depth_ahead():
    calls, ahead = [], threading.Event()

    def sample():
        calls.append(None)
        if len(calls) == 4:
            ahead.set()
        return np.zeros(1)

    with Prefetcher(sample, depth=3) as batches:
        assert not workers()
        next(batches)
        assert ahead.wait(30)
    assert len(calls) == 4


def test_an_error_arrives_in_its_turn_and_closes_the_iterator():
    numbers = itertools.count(-2)
    batches = Prefetcher(lambda: 2 // next(numbers))
    assert [next(batches), next(batches)] == [-1, -2]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert not workers()
    assert list(batches) == []


def test_stop_iteration_ends_it():
    assert list(Prefetcher(iter(range(5)).__next__)) == list(range(5))


@pytest.mark.parametrize("ending", ["close", "forget"])
def test_the_thread_ends_with_the_iterator(ending):
    batches = Prefetcher(lambda: np.zeros(1))
    next(batches)
    (worker,) = workers()
    if ending == "close":
        batches.close()
        batches.close()
    else:
        del batches
        gc.collect()
        worker.join(30)
    assert not worker.is_alive()


def test_a_program_exits_with_one_left_open():
    program = (
        "from ecore.integrations.torch import Prefetcher\n"
        "batches = Prefetcher(lambda: 1)\n"
        "next(batches)\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_rather_than_a_hang():
    with Prefetcher(lambda: 1) as batches:
        next(batches)
        if (child := os.fork()) == 0:
            try:
                next(batches)
            except RuntimeError as error:
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"sample": {}}, "sample"), ({"depth": 0}, "depth"), ({"device": "abacus"}, "abacus")],
)
def test_bad_options_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        Prefetcher(**{"sample": dict, **arguments})


def test_a_prefetchers_thread_takes_its_gpu_and_relaxed_capture_before_it_draws(monkeypatch):
    gpu, seen = torch.device("cuda:1"), []

    def sample():
        seen.append(("sample", threading.get_ident()))
        raise StopIteration

    monkeypatch.setattr(torch, "empty", lambda *_, device: SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    for owner, name in (torch.cuda, "set_device"), (cuda_api, "swap_capture_mode"):
        monkeypatch.setattr(owner, name, lambda to: seen.append((to, threading.get_ident())))
    assert list(Prefetcher(sample, device=gpu)) == []
    worker = seen[0][1]
    assert seen[:3] == [(gpu, worker), (cuda_api.RELAXED_CAPTURE, worker), ("sample", worker)]
    assert worker != threading.get_ident()


def test_a_ragged_becomes_tensors_that_pad_and_a_text_stays():
    buffer = ecore.ReplayBuffer(9, obs=ecore.Ragged(), action=ecore.Text())
    handles = buffer.extend([[1, 2], [3]], ["a", "b"], [0, 0], [[3], []], False)
    batch = to_tensors(buffer.get(handles))
    assert torch.equal(batch["obs"].padded(3), torch.tensor([[1.0, 2, 0], [3, 0, 0]]))
    assert batch["action"].tolist() == ["a", "b"]
