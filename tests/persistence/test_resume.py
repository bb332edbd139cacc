"""Every kind of object goes on, after any kind of copy, exactly as one that never stopped."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ecore
from ecore._persistent import _KINDS
from tests.support.specimens import SPECIMENS, assert_identical, contents


def test_there_is_a_specimen_of_every_kind():
    local = {kind for kind, cls in _KINDS.items() if "integrations" not in cls.__module__}
    assert {specimen.build()._kind for specimen in SPECIMENS.values()} == local


@pytest.mark.parametrize("name", SPECIMENS)
def test_a_run_that_stops_at_random_points_is_bit_identical(name, tmp_path):
    specimen = SPECIMENS[name]

    def through_a_file(thing):
        thing.save(tmp_path / name)
        return ecore.load(tmp_path / name, **specimen.callbacks)

    ways = [through_a_file, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]
    steady, stopping = specimen.build(), through_a_file(specimen.build())
    ours, theirs, chance = (np.random.default_rng(seed) for seed in (0, 0, 1))
    for step in range(120):
        if step == 80 and hasattr(steady, "clear"):
            steady.clear()
            stopping.clear()
        if chance.random() < 0.3 or step == 80:
            stopping = ways[chance.integers(3)](stopping)
        assert_identical(specimen.step(stopping, ours), specimen.step(steady, theirs))
    assert_identical(contents(stopping), contents(steady))


def test_a_missing_callback_is_asked_for_by_name(tmp_path):
    SPECIMENS["replay_hindsight"].used().save(tmp_path / "buffer")
    with pytest.raises(TypeError, match=r"load\(path, compute_reward=\.\.\.\)"):
        ecore.load(tmp_path / "buffer")


@pytest.mark.parametrize("options", [{}, {"admission": ecore.WholeEpisodes()}], ids=str)
@pytest.mark.parametrize(("obs", "reward", "steps"), [(2, 0, 2), (7, 1, 3)], ids=["reset", "step"])
def test_a_format_2_state_tells_a_reset_row_from_a_new_environments_step(
    options, obs, reward, steps
):
    fields = {"obs": ecore.Field(), "action": ecore.Field(), "autoreset": "next_step"}
    buffer = ecore.ReplayBuffer(9, **fields, num_envs=1, gamma=0.5, **options)
    buffer.add([1], [0], [1], [2], [True], False)
    rebuild, arguments, _ = buffer.__reduce__()
    arguments[3]["streams.final_hash"][:] = 0  # As the upgrade from format 2 leaves it.
    resumed = rebuild(*arguments)
    resumed.add([obs], [0], [reward], [8], [False], False)
    resumed.add([8], [0], [1], [9], [True], False)
    assert len(resumed) == steps


def go_on(things):
    rng = np.random.default_rng(5)
    return [SPECIMENS[name].step(thing, rng) for name, thing in things.items() for _ in range(5)]


@pytest.mark.heavy
def test_objects_travel_through_spawn(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # The child hashes strings in another way.
    things = {name: specimen.used() for name, specimen in SPECIMENS.items()}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_identical(pool.submit(go_on, things).result(120), go_on(things))
