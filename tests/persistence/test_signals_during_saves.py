"""A signal handler may do anything to an object that is being saved or pickled."""

import pickle
import signal

import numpy as np
import pytest

import ecore
from ecore._persistent import archive, state
from tests.support.specimens import SPECIMENS, assert_identical, contents


@pytest.fixture
def on_signal(monkeypatch):
    """Installs a handler, whose signal then comes before each array that is read."""
    real, before = state.parts_of, signal.getsignal(signal.SIGUSR1)

    def interrupted(array):
        signal.raise_signal(signal.SIGUSR1)
        return real(array)

    def install(handler):
        signal.signal(signal.SIGUSR1, handler)
        for module in archive, state:
            monkeypatch.setattr(module, "parts_of", interrupted)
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
