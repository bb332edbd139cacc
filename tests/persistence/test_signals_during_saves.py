"""A signal handler or a finaliser may do anything to an object that is being saved or pickled."""

import faulthandler
import gc
import pickle
import signal

import numpy as np
import pytest

import ecore
from ecore._persistent import state
from tests.support.specimens import SPECIMENS, assert_identical, contents


@pytest.fixture
def on_signal(monkeypatch):
    """Installs a handler, whose signal then comes before each array that is read."""
    real, before = state._pieces_of, signal.getsignal(signal.SIGUSR1)

    def interrupted(array):
        signal.raise_signal(signal.SIGUSR1)
        return real(array)

    def install(handler):
        signal.signal(signal.SIGUSR1, handler)
        monkeypatch.setattr(state, "_pieces_of", interrupted)
        return handler

    yield install
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("by_pickle", [False, True])
@pytest.mark.parametrize("name", SPECIMENS)
def test_the_copy_is_whole_and_the_handlers_write_comes_after(name, by_pickle, on_signal, tmp_path):
    specimen = SPECIMENS[name]
    thing, twin = specimen.used(), specimen.used()
    handler = on_signal(lambda *_: specimen.step(thing, np.random.default_rng(1)))
    if by_pickle:
        copy = pickle.loads(pickle.dumps(thing))
    else:
        thing.save(tmp_path / name)
        copy = ecore.load(tmp_path / name, **specimen.callbacks)
    assert_identical(contents(copy), contents(twin))
    specimen.step(twin, np.random.default_rng(1))
    assert_identical(contents(thing), contents(twin))
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_a_handler_that_ends_the_program_lets_the_save_finish(on_signal, tmp_path):
    def leave(*_):
        raise SystemExit

    tree = SPECIMENS["sum_tree"].used()
    on_signal(leave)
    with pytest.raises(SystemExit):
        tree.save(tmp_path / "tree")
    assert ecore.load(tmp_path / "tree").sum() == tree.sum()


def test_plain_ctrl_c_ends_the_save_and_leaves_the_old_file(on_signal, tmp_path):
    (tmp_path / "tree").write_bytes(b"old")
    on_signal(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        SPECIMENS["sum_tree"].used().save(tmp_path / "tree")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("threshold", [1, 20, 100])
def test_a_finaliser_that_adds_frames_cannot_spoil_a_save(threshold, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(401, 84, 84), dtype=np.uint8)
    buffer = ecore.ReplayBuffer(100_000, obs=ecore.Frames((84, 84)), action=ecore.Field())

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            buffer.extend(frames[:20], 0, np.zeros(20), frames[1:21], False)
            if saving:
                Garbage()

    before, saving = gc.get_threshold(), True
    Garbage()
    gc.set_threshold(threshold)
    try:
        buffer.save(tmp_path / "buffer")
    finally:
        saving = False
        gc.set_threshold(*before)
        gc.collect()  # The last finaliser must not run in a later test.
    loaded = ecore.load(tmp_path / "buffer")
    assert (loaded.get(loaded.handles())["obs"].reshape(-1, 20, 84, 84) == frames[:20]).all()
    assert gc.isenabled()


def test_a_native_hook_on_a_signal_outlasts_a_pickle(on_signal, tmp_path):
    tree = ecore.SumSegmentTree(3)
    on_signal(lambda *_: None)
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            pickle.dumps(tree)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "stacks").read_text().count("most recent call first") == 2
