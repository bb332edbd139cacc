"""`buffer.nearest` finds what a brute force over the stored steps would, whatever befell them.

The random calls of test_against_model.py hold it to the slow model beside every other option.
"""

import copy
import multiprocessing
import pickle
import signal

import numpy as np
import pytest

import ecore
from ecore import Field, KnnIndex
from ecore.backends import KnnBackend
from tests.support.specimens import assert_identical, contents

DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
RECYCLING = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction(candidates=4)}


class Mirror(KnnBackend):
    """A plug-in that searches only the keys that its hooks were told of."""

    def __init__(self, capacity, dim, *, settings=None):
        super().__init__(capacity, dim)
        self.known, self.settings = {}, settings

    def on_set(self, slots, keys):
        self.known.update(zip(slots.tolist(), keys.astype(float), strict=True))

    def on_clear(self):
        self.known.clear()

    def candidates(self, queries, k):
        slots, keys = np.array(list(self.known)), np.array(list(self.known.values()))
        return slots[np.square(queries[:, None] - keys).sum(axis=2).argsort(axis=1)[:, :k]]


def build(capacity=50, key=None, *, metric="euclidean", backend="kdtree", **options):
    return ecore.ReplayBuffer(
        capacity,
        obs=Field(),
        action=Field((), "uint8"),
        extras={"tag": Field((), "uint8"), "z": key or Field((3,))},  # The keys are unaligned.
        index=KnnIndex("extras.z", metric=metric, backend=backend),
        seed=0,
        **options,
    )


def put(target, keys, ends=False, **options):
    zeros = np.zeros(len(keys))
    return target.extend(zeros, 0, zeros, zeros, ends, extras={"tag": zeros, "z": keys}, **options)


def as_compared(keys, metric):
    keys = np.asarray(keys).astype(np.float32).astype(float).reshape(len(keys), -1)
    return keys / np.linalg.norm(keys, axis=1, keepdims=True) if metric == "cosine" else keys


def assert_exact(buffer, queries, k, pinned_only=False):
    distances, found = buffer.nearest(queries, k, pinned_only=pinned_only)
    assert (distances.dtype, found.dtype) == (np.float64, np.int64)
    assert distances.shape == found.shape == (len(queries), k)
    handles = np.sort(buffer.handles())
    if pinned_only:
        handles = handles[buffer.get(handles)["pinned"]]
    count = min(k, len(handles))
    assert (distances[:, count:] == np.inf).all()
    assert (found[:, count:] == -1).all()
    if count == 0:
        return
    metric = buffer.index.metric
    keys = as_compared(buffer.get(handles)["extras"]["z"], metric)
    truth = np.array(
        [np.square(keys - query).sum(axis=1) for query in as_compared(queries, metric)]
    )
    close = {"rtol": 1e-12, "atol": 1e-6 if metric == "cosine" else 0}
    np.testing.assert_allclose(distances[:, :count], np.sort(truth)[:, :count], **close)
    assert np.isin(found[:, :count], handles).all()
    assert (np.diff(np.sort(found[:, :count])) > 0).all()
    places = handles.searchsorted(found[:, :count])
    np.testing.assert_allclose(distances[:, :count], np.take_along_axis(truth, places, 1), **close)


def churn(buffer, rng, rounds, size, dim):
    """Makes every kind of write, with a search after most of them."""
    for turn in range(rounds):
        keys = rng.standard_normal((size, dim)) + turn / 10
        stored = rng.permutation(buffer.handles())[: size // 2]
        if turn % 5 == 2:
            buffer.set_extras(stored, {"z": keys[: len(stored)]})
        elif turn % 5 == 3:
            stored = stored[~buffer.get(stored)["pinned"]]
            zeros = np.zeros(len(stored))
            buffer.replace(stored, 0, zeros, zeros, False, extras={"z": keys[: len(stored)]})
        elif turn == rounds - 3:
            buffer.clear()
        else:
            put(buffer, keys[: size // 20], pinned=True)
            put(buffer, keys[size // 20 :], priority=rng.random(size - size // 20))
        if turn % 7 != 1:
            assert_exact(buffer, keys[:6] + 0.1, 4)
            assert_exact(buffer, keys[:3], 5, pinned_only=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_every_backend_follows_every_write(backend, metric):
    options = {"demonstrations": ecore.Demonstrations(), **RECYCLING}
    buffer = build(150, Field((5,)), metric=metric, backend=backend, **options)
    churn(buffer, np.random.default_rng(0), 22, 60, 5)


def test_a_plug_in_hears_of_every_write():
    buffer = build(150, backend=Mirror, demonstrations=ecore.Demonstrations(), **RECYCLING)
    churn(buffer, np.random.default_rng(0), 22, 60, 3)


def test_a_tree_that_splits_and_is_rebuilt_stays_exact(tmp_path):
    options = {"demonstrations": ecore.Demonstrations(), "directory": tmp_path, **RECYCLING}
    churn(build(5000, Field((20,)), **options), np.random.default_rng(0), 12, 2501, 20)


@pytest.mark.parametrize("dtype", DTYPES)
def test_keys_may_have_any_dtype_and_shape(dtype):
    rng, buffer = np.random.default_rng(0), build(20, Field((2, 3), dtype))
    keys = rng.standard_normal((30, 2, 3)) * 50
    keys = keys > 0 if dtype == "bool" else keys if dtype[0] == "f" else keys.astype(int)
    keys = np.abs(keys) << 20 if dtype == "uint32" else keys
    keys = keys.astype(dtype) if dtype != "uint64" else np.abs(keys).astype(dtype) << 40
    put(buffer, keys)
    assert_exact(buffer, keys[5:15], 3)
    found = buffer.nearest(keys[-2:], 3)
    assert_identical(buffer.nearest(keys[-2:].reshape(2, 6), 3), found)
    for lone in keys[-1], keys[-1].ravel():
        assert_identical(buffer.nearest(lone, 3), [part[1:] for part in found])


def test_every_finite_float16_is_read_exactly():
    values = np.arange(2**16).astype(np.uint16).view(np.float16)
    keys = values[np.isfinite(values)].reshape(-1, 1024)
    buffer = build(len(keys), Field((1024,), "float16"))
    handles = put(buffer, keys)
    distances, found = buffer.nearest(keys, 1)
    assert (distances == 0).all()
    assert found.ravel().tolist() == handles.tolist()


def test_scalars_and_parts_of_observations_can_be_keys():
    obs = {"pair": (Field(), Field((), "int16")), "image": ecore.Frames((2, 2))}
    buffer = ecore.ReplayBuffer(3, obs=obs, action=Field(), index=KnnIndex("obs.pair.1"))
    steps = {"pair": (np.zeros(4), [5, 1, 9, 4]), "image": np.zeros((4, 2, 2), np.uint8)}
    handles = buffer.extend(steps, 0, np.zeros(4), steps, True)
    distances, found = buffer.nearest([5, 0], 4)
    assert distances.tolist() == [[1, 16, 16, np.inf], [1, 16, 81, np.inf]]
    assert found.tolist() == [[*handles[[3, 1, 2]], -1], [*handles[[1, 3, 2]], -1]]
    assert buffer.nearest(5, 1)[1].tolist() == [[handles[3]]]
    assert buffer.nearest([], 2)[1].shape == (0, 2)


def test_cosine_ignores_length_and_stores_steps_as_they_came():
    buffer, keys = build(metric="cosine"), np.float32([[1e16, 0, 0], [0, 1e-30, 0], [-3, 0, 0]])
    handles = put(buffer, keys)
    distances, found = buffer.nearest([7, 0, 0], 3)
    assert (distances.tolist(), found.tolist()) == ([[0, 2, 4]], [handles.tolist()])
    assert (buffer.get(handles)["extras"]["z"] == keys).all()


def test_a_waiting_step_is_found_once_its_episode_is_stored():
    buffer = build(admission=ecore.WholeEpisodes())
    put(buffer, np.eye(3))
    assert buffer.nearest(np.ones(3), 1)[1] == -1
    buffer = copy.deepcopy(buffer)
    buffer.end_episodes()
    assert sorted(buffer.nearest(np.ones(3), 3)[1][0]) == buffer.handles().tolist()


@pytest.mark.parametrize(
    ("key", "dtype", "metric", "problem"),
    [
        ([0, np.nan, 0], "float32", "euclidean", "finite and within ±1e17, got nan at"),
        ([0, 0, -np.inf], "float16", "cosine", "finite and within ±1e17, got -inf at"),
        ([2**62, 0, 0], "int64", "euclidean", "finite and within ±1e17, got 4.6"),
        ([0, -0.0, 0], "float32", "cosine", "zero"),
        ([0, 1e-60, 0], "float64", "cosine", "zero"),
    ],
)
def test_a_bad_key_is_refused_and_changes_nothing(key, dtype, metric, problem):
    buffer = build(4, Field((3,), dtype), metric=metric, **RECYCLING)
    handles, keys = put(buffer, np.eye(3, dtype=dtype)), np.array([[1, 1, 1], key], dtype)
    before = pickle.dumps(buffer), buffer.nearest(np.eye(3), 4)
    with buffer.writer() as writer:
        for write in (
            lambda: put(buffer, keys),
            lambda: put(writer, keys),
            lambda: buffer.set_extras(handles[:2], {"z": keys}),
            lambda: buffer.replace(handles[:2], 0, [0, 0], [0, 0], False, extras={"z": keys}),
        ):
            with pytest.raises(ValueError, match=f"extras.z, the index's key.*{problem}.* row 1"):
                write()
    with pytest.raises(ValueError, match=problem):
        buffer.add(0, 0, 0, 0, False, extras={"tag": 0, "z": keys[1]})
    with pytest.raises(ValueError, match=r"keys.*(finite|zero)"):
        buffer.nearest(keys, 1)
    assert_identical((pickle.dumps(buffer), buffer.nearest(np.eye(3), 4)), before)


@pytest.mark.parametrize(
    ("field", "options", "error", "message"),
    [
        ("obs", {}, ValueError, r"among \['obs.state', 'obs.image', 'obs.none'\], got 'obs'"),
        ("action", {}, ValueError, "one array of obs or extras"),
        ("next_obs.state", {}, ValueError, "one array of obs or extras"),
        ("extras", {}, ValueError, "one array of obs or extras"),
        ("obs.image", {}, ValueError, "must be a Field.*embedding"),
        ("obs.none", {}, ValueError, "must hold from 1"),
        (0, {}, TypeError, "field must be a string"),
        ("obs.state", {"metric": "dot"}, ValueError, "metric must be one of"),
        ("obs.state", {"backend": dict}, TypeError, "backend must be a name"),
        ("obs.state", {"backend": "absent"}, ecore.BackendUnavailableError, "no backend is named"),
        ("obs.state", {"backend_options": 3}, TypeError, "backend_options must be a dict"),
        ("obs.state", {"backend": "kdtree", "backend_options": {"x": 1}}, TypeError, "'x'"),
    ],
)
def test_an_index_that_cannot_work_is_refused(field, options, error, message):
    obs = {"state": Field((2,)), "image": ecore.Frames((4, 4)), "none": Field((0,))}
    with pytest.raises(error, match=message):
        ecore.ReplayBuffer(9, obs=obs, action=Field(), index=KnnIndex(field, **options))


def test_a_search_that_cannot_work_is_refused():
    with pytest.raises(TypeError, match="index must be a KnnIndex"):
        ecore.ReplayBuffer(9, obs=Field(), action=Field(), index="obs")
    with pytest.raises(ValueError, match="made with index="):
        ecore.ReplayBuffer(9, obs=Field(), action=Field()).nearest([0], 1)
    with pytest.raises(ValueError, match="made with demonstrations="):
        build().nearest(np.ones(3), 1, pinned_only=True)
    with pytest.raises(ValueError, match="k must be at least 1"):
        build().nearest(np.ones(3), 0)
    with pytest.raises(ValueError, match=r"keys must have shape \(3,\) or \(m, 3\)"):
        build().nearest(np.ones((2, 4)), 1)


def test_nbytes_counts_the_index_and_clear_frees_it():
    key, keys = Field((64,)), np.random.default_rng(0).random((2000, 64))
    indexed = build(2000, key)
    plain = ecore.ReplayBuffer(2000, obs=Field(), action=Field(), extras=indexed.extras_spec)
    for buffer in indexed, plain:
        put(buffer, keys)
    assert 2000 * 256 < indexed.nbytes - plain.nbytes < 3 * 2000 * 256
    indexed.clear()
    assert indexed.nbytes < 2000 * 64


@pytest.mark.parametrize("capacity", [12, 40, 90])
def test_loading_rebuilds_it_at_any_capacity_and_on_any_backend(capacity, tmp_path):
    rng, buffer = np.random.default_rng(0), build(40, demonstrations=ecore.Demonstrations())
    put(buffer, rng.random((5, 3)), pinned=True)
    put(buffer, rng.random((70, 3)))
    buffer.save(tmp_path / "file")
    for options in {}, {"backend": "numpy", "directory": tmp_path}, {"backend": Mirror}:
        loaded = ecore.load(tmp_path / "file", capacity=capacity, **options)
        assert loaded.index == KnnIndex("extras.z", backend=options.get("backend", "kdtree"))
        for count in 0, 9:
            put(loaded, rng.random((count, 3)))
            assert_exact(loaded, rng.random((4, 3)), 6)
            assert_exact(loaded, rng.random((4, 3)), 6, pinned_only=True)


@pytest.mark.parametrize("on_disk", [False, True])
def test_copies_keep_a_plug_in_and_files_ask_for_it(on_disk, tmp_path):
    index = KnnIndex("obs", backend=Mirror, backend_options={"settings": {"nested": 1}})
    directory = tmp_path if on_disk else None
    buffer = ecore.ReplayBuffer(9, obs=Field(), action=Field(), index=index, directory=directory)
    buffer.extend([1, 2, 3], 0, [0, 0, 0], [2, 3, 4], False)
    buffer.save(tmp_path / "file")
    with pytest.raises(TypeError, match=r"backend=\.\.\."):
        ecore.load(tmp_path / "file")
    with pytest.raises(TypeError, match=r"backend_options=\.\.\."):
        ecore.load(tmp_path / "file", backend=Mirror)
    loaded = ecore.load(tmp_path / "file", backend=Mirror, backend_options=index.backend_options)
    for twin in loaded, copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer)):
        assert twin.index == index
        assert_identical(twin.nearest([2.1, 9], 2), buffer.nearest([2.1, 9], 2))


def test_a_buffer_with_no_index_is_loaded_with_no_backend(tmp_path):
    ecore.ReplayBuffer(9, obs=Field(), action=Field()).save(tmp_path / "file")
    with pytest.raises(ValueError, match="no index, so it takes no backend"):
        ecore.load(tmp_path / "file", backend="numpy")


@pytest.mark.parametrize("array", ["steps.extras.1", "waiting.extras.1"])
@pytest.mark.parametrize("value", [0, np.nan])
def test_saved_state_with_a_bad_key_is_refused(array, value):
    buffer = build(metric="cosine", admission=ecore.WholeEpisodes())
    put(buffer, np.eye(3), [False, True, False])
    rebuild, arguments, _ = buffer.__reduce__()
    arguments[3][array][0] = value
    with pytest.raises(ecore.CheckpointError, match="a key of the index"):
        rebuild(*arguments)


def test_a_plug_in_that_fails_loses_no_step(monkeypatch):
    buffer, keys = build(6, backend=Mirror), np.random.default_rng(0).random((9, 3))
    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "on_set", lambda *_: 1 / 0)
        put(buffer, keys)
        before = contents(buffer)
        with pytest.raises(ZeroDivisionError):
            buffer.nearest(keys, 2)
    assert_identical(contents(buffer), before)
    assert_exact(buffer, keys, 2)


@pytest.mark.parametrize("clears", [False, True])
def test_a_signal_handler_that_writes_during_a_search_leaves_no_wrong_handle(clears):
    class Interrupted(Mirror):
        def search(self, queries, k, allow=None):
            found = super().search(queries, k, allow=allow)
            signal.raise_signal(signal.SIGUSR1)
            return found

    def handler(*_):
        if clears:
            buffer.clear()
        put(buffer, [[9, 9, 9]])

    buffer = build(3, backend=Interrupted)
    handles = put(buffer, np.diag([1, 2, 3]))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        distances, found = buffer.nearest(np.zeros(3), 2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert distances.tolist() == [[np.inf if clears else 4, np.inf]]
    assert found.tolist() == [[-1 if clears else handles[1], -1]]


def collect(writer, env):
    with writer:
        for keys in np.random.default_rng(env).random((20, 10, 3)):
            put(writer, keys, env_ids=env)


@pytest.mark.heavy
def test_it_follows_collector_processes_which_need_no_backend():
    class Local(Mirror):
        """No pickle could carry this class."""

    buffer = build(100, backend=Local, num_envs=2)
    writers = [buffer.writer(batch_size=10) for _ in range(2)]
    assert b"Local" not in pickle.dumps(writers[0]._options)
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=collect, args=(w, env)) for env, w in enumerate(writers)]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        with buffer._lock:  # Steps arrive between these checks, but not during one.
            assert_exact(buffer, np.eye(3), 3)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert len(buffer) == 100
    assert_exact(buffer, np.eye(3), 3)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_an_integer_key_that_the_index_would_round_is_refused(dtype):
    buffer = build(20, Field((2,), dtype))
    with pytest.raises(ValueError, match="the index's key, must fit float32 without changing"):
        put(buffer, np.array([[0, 2**24], [0, 2**24 + 1]], dtype))
    assert len(buffer) == 0
