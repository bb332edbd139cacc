"""A DeviceReplayBuffer that is loaded or copied goes on exactly, but not in a child process."""

import copy
import io
import multiprocessing.context
import os
import pickle

import pytest

from ecore import Field
from tests.support.device_buffers import (
    ENVS,
    PRIORITIZED,
    VARIANTS,
    arguments,
    assert_equal,
    new_buffer,
    scalars,
    turn,
)

torch = pytest.importorskip("torch")

from ecore.integrations.torch import DeviceReplayBuffer  # noqa: E402

pytestmark = pytest.mark.heavy


def through_state_dict(buffer, **options):
    file, twin = io.BytesIO(), new_buffer(**options)
    torch.save(buffer.state_dict(), file)
    twin.add(**arguments(50))
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return twin


@VARIANTS
def test_a_loaded_or_copied_buffer_goes_on_exactly(options):
    buffer = new_buffer(**options)
    for time in range(15):
        turn(buffer, arguments(time))
    twins = [through_state_dict(buffer, **options, seed=1), copy.deepcopy(buffer)]
    for time in range(15, 30):
        result = turn(buffer, arguments(time))
        for twin in twins:
            assert_equal(turn(twin, arguments(time)), result)


class Counting(DeviceReplayBuffer):
    def __init__(self):
        super().__init__(10, obs=Field(), action=Field())
        self._count, self.itself = 3, self


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_keeps_a_subclass_and_its_attributes(clone):
    buffer = Counting()
    buffer.add(0, 0, 0, 1, False)
    twin = clone(buffer)
    assert (type(twin), twin._count, len(twin)) == (Counting, 3, 1)
    assert twin.itself is twin


def test_runs_that_load_an_unseeded_buffer_draw_differently_but_its_copy_does_not():
    buffer = new_buffer(seed=None)
    buffer.add(**arguments(0))
    others = [through_state_dict(buffer, seed=None) for _ in range(2)] + [copy.deepcopy(buffer)]
    draws = [tuple(one.sample(64)["handle"].tolist()) for one in (*others, buffer)]
    assert len(set(draws)) == 3
    assert draws[2] == draws[3]


def test_a_state_that_does_not_fit_is_refused():
    buffer = new_buffer()
    buffer.add(**arguments(0))
    for state, message in [
        (new_buffer(80).state_dict(), "capacity, 40, got 80"),
        (new_buffer(action=Field(1, "int32")).state_dict(), "fields"),
        (new_buffer(sampler=PRIORITIZED).state_dict(), "sampler"),
        (new_buffer().state_dict() | {"end": torch.zeros(ENVS)}, "'end'"),
        (new_buffer().state_dict() | {"version": 99}, "version 99: upgrade"),
        ({"weight": torch.zeros(1)}, "no version"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.load_state_dict(state)
    assert len(buffer) == ENVS


def test_a_spawned_childs_copy_is_refused():
    buffer = scalars()
    multiprocessing.context.set_spawning_popen(object())  # Process.start pickles in this state.
    try:
        sent = pickle.dumps(buffer)
    finally:
        multiprocessing.context.set_spawning_popen(None)
    with pytest.raises(RuntimeError, match="child process"):
        pickle.loads(sent).add(0, 0, 0, 1, False)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused():
    buffer = scalars()
    if (child := os.fork()) == 0:
        try:
            buffer.add(0, 0, 0, 1, False)
        except RuntimeError as error:
            os._exit(7 * ("child process" in str(error)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
