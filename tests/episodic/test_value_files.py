"""Value memories resume exactly from their files, and refuse impossible ones."""

import copy
import math

import numpy as np
import pytest

import ecore
from ecore._persistent.archive import write_archive
from ecore._persistent.state import State, whole_copy
from ecore.backends import KnnBackend, _registry, resolve


def make(kind, backend):
    if kind == "dictionary":
        return ecore.DifferentiableDictionary(
            8, 3, 2, k=3, payload_shape=2, seed=0, backend=backend
        )
    if kind == "counts":
        return ecore.CountBasedMemory(8, 3, 2, k=3, threshold=1, backend=backend)
    return ecore.EpisodicMemory(8, 3, k=3, best_actions=2, default=-math.inf, backend=backend)


def step(memory, rng):
    """Makes some random calls, and returns all that they gave."""
    if rng.random() < 0.05:
        memory.clear()
    keys, values, actions = (
        rng.integers(4, size=(4, 3)),
        rng.normal(size=4),
        rng.integers(2, size=4),
    )
    seen = [memory.estimate(keys[:1] + 0.5)]
    if isinstance(memory, ecore.DifferentiableDictionary):
        seen.append(memory.write(keys, values, actions, payloads=keys[:, :2]))
        _, *on_entries = memory.backward(memory.forward(keys + 0.1, actions), values)
        seen += [memory.apply_gradients(*on_entries, learning_rate=0.1), memory.sample_keys(2)]
    elif isinstance(memory, ecore.CountBasedMemory):
        seen.append(memory.write_episode(keys, values, actions))
    else:
        seen.append(memory.write(keys, values, actions, ids=keys.sum(axis=1) + 10 * keys[:, 0]))
    return [*seen, memory.handles(), memory.get(memory.handles())]


@pytest.mark.parametrize("kind", ["episodic", "counts", "dictionary"])
def test_a_run_that_hops_between_backends_through_files_never_differs(kind, backend, tmp_path):
    steady, resumed = make(kind, "numpy"), make(kind, backend)
    stops = np.random.default_rng(0).random(40) < 0.15
    for seed, stop in enumerate(stops):
        if stop or seed == 0:
            resumed.save(tmp_path / "memory")
            other = backend if seed % 2 else "kdtree"
            resumed = ecore.load(tmp_path / "memory", backend=other)
            assert resumed.backend_name == other
        expected = step(steady, np.random.default_rng(seed))
        np.testing.assert_equal(step(resumed, np.random.default_rng(seed)), expected)


def test_tables_that_span_several_chunks_load_whole(tmp_path):
    rng = np.random.default_rng(0)
    memory = ecore.EpisodicMemory(500, 1000, 4, backend="numpy")
    keys, actions = rng.random((1500, 1000), "f4"), rng.choice([0, 2, 3], 1500, p=[0.5, 0.3, 0.2])
    memory.write(keys, rng.random(1500), actions, ids=rng.integers(2000, size=1500))
    memory.save(tmp_path / "memory")
    loaded = ecore.load(tmp_path / "memory")
    assert loaded.backend_name == "numpy"
    np.testing.assert_equal(loaded.handles(), memory.handles())
    np.testing.assert_equal(loaded.get(memory.handles()), memory.get(memory.handles()))


def test_a_backend_given_as_a_class_is_asked_for_by_name(tmp_path):
    make("episodic", resolve("numpy")).save(tmp_path / "memory")
    with pytest.raises(TypeError, match=r"backend=\.\.\."):
        ecore.load(tmp_path / "memory")
    assert ecore.load(tmp_path / "memory", backend="kdtree").backend_name == "kdtree"


def save_altered(memory, path, name, value):
    """Saves a well-formed file in which one array, or one item of the config, is `value`."""
    state = memory._state()
    config, arrays = state.config, {n: whole_copy(array) for n, array in state.arrays.items()}
    if name in arrays:
        arrays[name][:] = value
    else:
        assert name in config
        config[name] = value
    with open(path, "wb") as file:
        write_archive(file, memory._kind, State(config, arrays), progress=False)


@pytest.fixture
def tuned(monkeypatch):
    """A backend with an option, named "tuned" and chosen by "auto", until it is made unusable."""

    class Tuned(KnnBackend):
        usable = True

        def __init__(self, capacity, dim, *, setting=None):
            super().__init__(capacity, dim)
            Tuned.last_setting = setting

        @classmethod
        def check_usable(cls):
            if not cls.usable:
                raise RuntimeError("its device is gone")

    load = _registry._load
    monkeypatch.setattr(
        _registry,
        "_load",
        lambda name: _registry._require_usable(name, Tuned) if name == "tuned" else load(name),
    )
    monkeypatch.setenv("ECORE_BACKEND", "tuned")
    return Tuned


@pytest.mark.parametrize(
    "kind", [ecore.EpisodicMemory, ecore.GraphMemory, ecore.EpisodicNovelty], ids=repr
)
@pytest.mark.parametrize("name", ["tuned", "auto"])
def test_a_saved_backend_that_is_gone_says_how_to_load_on_another(
    kind, name, tuned, tmp_path, monkeypatch
):
    kind(4, 2, 2, backend=name, backend_options={"setting": math.inf}).save(tmp_path / "memory")
    tuned.last_setting = None
    assert ecore.load(tmp_path / "memory").backend_name == "tuned"
    assert tuned.last_setting == math.inf

    tuned.usable = False
    monkeypatch.delenv("ECORE_BACKEND")
    with pytest.raises(ecore.BackendUnavailableError, match=r"gone.*ecore\.load\(path, backend="):
        ecore.load(tmp_path / "memory")
    assert ecore.load(tmp_path / "memory", backend="kdtree").backend_name == "kdtree"


def test_auto_chooses_again_at_load(tuned, tmp_path, monkeypatch):
    ecore.EpisodicMemory(4, 2).save(tmp_path / "memory")
    monkeypatch.setenv("ECORE_BACKEND", "numpy")
    assert ecore.load(tmp_path / "memory").backend_name == "numpy"


def test_the_options_of_a_class_do_not_go_to_another_backend(tuned, tmp_path):
    ecore.EpisodicMemory(4, 2, backend=tuned, backend_options={"setting": 3}).save(tmp_path / "m")
    assert ecore.load(tmp_path / "m", backend="numpy").backend_name == "numpy"
    tuned.last_setting = None
    ecore.load(tmp_path / "m", backend=tuned)
    assert tuned.last_setting == 3


def test_nested_backend_options_never_come_from_a_file(tuned, tmp_path):
    path, options = tmp_path / "memory", {"setting": {"nested": 1}}
    memory = ecore.EpisodicMemory(4, 2, backend_options=options)
    memory.save(path)
    with pytest.raises(TypeError, match=r"backend_options=\.\.\."):
        ecore.load(path)
    for rebuild in lambda: ecore.load(path, backend_options=options), lambda: copy.copy(memory):
        tuned.last_setting = None
        rebuild()
        assert tuned.last_setting == {"nested": 1}

    save_altered(ecore.EpisodicMemory(4, 2), path, "backend_options", options)
    with pytest.raises(ecore.CheckpointError, match="backend_options"):
        ecore.load(path)
    assert tuned.last_setting is None


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("counts", "sizes", 9),
        ("counts", "sizes", -1),
        ("counts", "sizes", 0),
        ("counts", "lru_order", 8),
        ("counts", "lru_order", -1),
        ("counts", "generations", -1),
        ("counts", "first_generations", 2**63 - 1),
        ("counts", "keys", math.nan),
        ("counts", "value", math.inf),
        ("counts", "internal", math.nan),
        ("counts", "count", 0),
        ("counts", "count", 2**63 - 1),
        ("counts", "capacity", 1),
        ("counts", "num_actions", 60_000),
        ("counts", "dim", 2**24),
        ("counts", "k", 0),
        ("counts", "backend", 7),
        ("episodic", "lru_order", 0),
        ("dictionary", "random_state", 0),
        ("dictionary", "payload_shape", [2**40]),
        ("dictionary", "payload_dtype", "object"),
    ],
)
def test_impossible_contents_are_refused(kind, name, value, tmp_path):
    memory = make(kind, "numpy")
    step(memory, np.random.default_rng(1))
    save_altered(memory, tmp_path / "memory", name, value)
    with pytest.raises(ecore.CheckpointError, match="impossible contents"):
        ecore.load(tmp_path / "memory")
