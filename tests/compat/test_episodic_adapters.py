import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore.compat import LRU_KNN, QDND, load_dnd
from ecore.compat import knn_cuda_fixmem as knn


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TimestampedTable:
    """LRU_KNN as plain lists."""

    def __init__(self, capacity):
        self.capacity, self.keys, self.values, self.used, self.now = capacity, [], [], [], 0

    def nearest(self, key, k):
        return sorted(range(len(self.keys)), key=lambda i: np.sum((self.keys[i] - key) ** 2))[:k]

    def use(self, index):
        self.used[index] = self.now = self.now + 1

    def peek(self, key, value, modify):
        for index in self.nearest(key, 1):
            if np.allclose(self.keys[index], key):
                self.use(index)
                self.values[index] = max(self.values[index], value if modify else -np.inf)
                return self.values[index]
        return None

    def knn_value(self, key, k):
        nearest = self.nearest(key, k)
        for index in nearest:
            self.use(index)
        return np.mean([self.values[index] for index in nearest]) if nearest else 0.0

    def add(self, key, value):
        index = np.argmin(self.used) if len(self.keys) == self.capacity else len(self.keys)
        for column, item in (self.keys, key), (self.values, value), (self.used, 0):
            column[index : index + 1] = [item]
        self.use(index)


def test_lru_knn_agrees_with_a_timestamped_table_across_saves(backend):
    rng = np.random.default_rng(0)
    table, model = LRU_KNN(8, 2, "Pong", backend=backend), TimestampedTable(8)
    for step in range(200):
        key, value, modify = rng.integers(4, size=2).astype(float), rng.normal(), step % 3 == 0
        assert table.knn_value(key, 3) == pytest.approx(model.knn_value(key, 3))
        assert table.peek(key, value, modify) == model.peek(key, value, modify)
        if rng.random() < 0.6:
            table.add(key, value)
            model.add(key, value)
        if step % 40 == 0:
            table.update_kdtree()
            table.save(2)
            table = LRU_KNN(8, 2, "Pong", backend=backend)
            table.load(2)
        assert table.states[: table.curr_capacity].tolist() == [list(key) for key in model.keys]
        assert table.q_values_decay[: table.curr_capacity].tolist() == model.values


def test_lru_knn_evicts_the_nearest_of_the_neighbours_that_it_averaged():
    table = LRU_KNN(2, 1, "Pong")
    table.add([0], 1.0)
    table.add([5], 2.0)
    assert table.knn_value([0.1], 2) == 1.5
    table.add([9], 3.0)
    assert table.states.ravel().tolist() == [9, 5]


def test_lru_knn_matches_within_a_relative_tolerance():
    table = LRU_KNN(8, 2, "Pong")
    assert table.peek([0, 0], None, False) is None
    table.add([1000, 0], 1.0)
    assert table.peek([1000.009, 0.9e-8], None, False) == 1
    assert table.peek([1000.011, 0], None, False) is None
    assert table.peek([1000, 1.1e-8], None, False) is None
    assert table.states.shape == (8, 2)
    with pytest.raises(ValueError, match="read-only"):
        table.q_values_decay[0] = 5
    with pytest.raises(ValueError, match="key must have shape"):
        table.add([[1, 2], [3, 4]], 1.0)
    with pytest.raises(ValueError, match="value_decay"):
        table.peek([1000, 0], np.nan, True)


def write_files(**changes):
    arrays = {"states": [[0.0], [1], [2]], "q_values_decay": [5.0, 6, 7], "lru": [0.3, 0.1, 0.2]}
    Path("buffer/Pong").mkdir(parents=True)
    for name, array in (arrays | changes).items():
        path = Path(f"buffer/Pong/{name}_0.npy")
        if isinstance(array, bytes):
            path.write_bytes(array)
        elif array is not None:
            np.save(path, array)


def test_existing_files_load_in_their_lru_order():
    write_files()
    table = LRU_KNN(3, 1, "Pong")
    table.load(0)
    table.add([10], 0.0)
    table.add([20], 0.0)
    assert table.states.ravel().tolist() == [0, 10, 20]
    table.save(1)
    assert np.argsort(np.load("buffer/Pong/lru_1.npy")).tolist() == [0, 1, 2]
    assert np.load("buffer/Pong/q_values_decay_1.npy").tolist() == [5, 0, 0]


def test_an_empty_table_saves_and_loads():
    table = LRU_KNN(3, 1, "Pong")
    table.save(0)
    table.add([1], 1.0)
    table.load(0)
    assert table.curr_capacity == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"lru": None},
        {"lru": [0.1, 0.2]},
        {"lru": [0.1, np.nan, 0.2]},
        {"lru": b""},
        {"states": b"\x93NUMPY"},
        {"states": np.zeros((3, 2))},
        {"q_values_decay": [1, np.inf, 2]},
        {"states": np.zeros((4, 1)), "q_values_decay": np.zeros(4), "lru": np.zeros(4)},
    ],
)
def test_bad_files_raise_and_change_nothing(changes):
    write_files(**changes)
    table = LRU_KNN(3, 1, "Pong")
    table.add([9], 1.0)
    missing = changes.get("lru", ()) is None
    with pytest.raises(FileNotFoundError if missing else ecore.CheckpointError):
        table.load(0)
    assert (table.curr_capacity, table.peek([9], None, False)) == (1, 1)


def test_knn_searches_the_written_and_unmasked_slots_below_n(backend):
    rng = np.random.default_rng(0)
    address, written = knn.allocate(20, 3, 4, 2, backend=backend), {}
    for step in range(120):
        for slot in rng.integers(min(20, 1 + step // 3), size=rng.integers(3)):
            written[slot] = rng.normal(size=3).astype(np.float32)
            knn.add(address, slot, written[slot])
        queries, n = rng.normal(size=(5, 3)).astype(np.float32), rng.integers(21)
        mask = rng.random(rng.integers(n, 21)) < step % 3 / 2
        for (distances, indices), slots in [
            (knn.knn(address, queries, 3, n), range(n)),
            (knn.knn_conditional(address, queries, mask, 3, n), np.flatnonzero(~mask[:n])),
        ]:
            assert (distances.shape, indices.shape, indices.dtype) == ((3, 5), (3, 5), np.int32)
            for row, query in enumerate(queries):
                found = [(np.linalg.norm(query - written[s]), s + 1) for s in slots if s in written]
                expected = np.array(sorted(found + [(np.inf, 0)] * 3)[:3]).T
                got = [distances[:, row], indices[:, row]]
                np.testing.assert_allclose(got, expected, rtol=1e-5)
    knn.free(address)


def test_knn_takes_an_encoders_batch_of_one_and_numpy_integers():
    address = knn.allocate(np.int64(4), np.int32(2), 32, 1)
    knn.add(address, np.argmin([1, 0]), np.array([[3.0, 4.0]]))
    distances, indices = knn.knn_conditional(address, np.zeros((1, 2)), [1, 0, 1, 1], 1, 2)
    assert (distances.tolist(), indices.tolist()) == ([[5]], [[2]])
    knn.free(address)


def test_knn_refuses_bad_calls():
    address = knn.allocate(4, 2, 1, 1)
    knn.add(address, 0, [3, 4])
    for call, message in [
        (lambda: knn.add(address, 4, [0, 0]), "slot"),
        (lambda: knn.add(address, 0, [0, 0, 0]), "vector"),
        (lambda: knn.knn(address, [0, 0], 1, 5), "n must"),
        (lambda: knn.knn(address, [0, np.nan], 1, 1), "queries"),
        (lambda: knn.knn_conditional(address, [0, 0], [False], 1, 2), "2 to 4 flags"),
        (lambda: knn.knn_conditional(address, [0, 0], [False] * 5, 1, 2), "2 to 4 flags"),
        (lambda: knn.knn_conditional(address, [0, 0], False, 1, 1), "mask"),
        (lambda: knn.knn_conditional(address, [0, 0], [0.5], 1, 1), "mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert [part.tolist() for part in knn.knn(address, [0, 0], 1, 1)] == [[[5]], [[1]]]
    knn.free(address)
    with pytest.raises(ValueError, match="freed"):
        knn.knn(address, [0, 0], 1, 1)


def test_qdnd_queries_and_learns_by_slot(backend):
    dictionary = QDND(5, 1, 2, learning_rate=0.5, backend=backend)
    assert dictionary.add([[0], [10], [0], [3], [4]], [0, 0, 0, 1, 1], [[1], [2], [3], [4], [5]])
    assert dictionary.has_enough_entries(1)
    assert not dictionary.has_enough_entries(2)
    keys, values, slots = dictionary.query([[9], [1]], 0, 2)
    assert keys.tolist() == [[[10], [0]], [[0], [0]]]
    assert (values.tolist(), slots.tolist()) == ([[2, 1], [1, 3]], [[1, 0], [0, 2]])

    gradients = np.array([[-20.0, 2], [-20, 0], [2, 99]])
    slots = [[0, 1], [0, 2], [1, -1]]
    dictionary.update_keys_and_values([0, 0, 1], gradients[..., None], gradients, slots)
    keys, values, slots = dictionary.query([[19]], 0, 4)
    assert keys.ravel().tolist() == [20, 9, 0, 1e12]
    assert (values.tolist(), slots.tolist()) == ([[21, 1, 3, 0]], [[0, 1, 2, -1]])
    assert dictionary.query([[0]], 1, 2)[1].tolist() == [[4, 4]]
    dictionary.clean()
    assert not dictionary.has_enough_entries(0)


@pytest.mark.parametrize(("actions", "rows"), [([], 0), (1, 0), (1, 3), ([[1], [1]], 2), ([1], 1)])
def test_qdnd_learns_from_an_empty_batch_and_with_one_action_for_all(actions, rows):
    dictionary = QDND(5, 1, 2, learning_rate=1)
    dictionary.add([[0], [10]], 1, [0, 10])
    keys, values, slots = dictionary.query(np.zeros((rows, 1)), 1, 2)
    dictionary.update_keys_and_values(actions, np.zeros_like(keys), np.ones_like(values), slots)
    assert dictionary.query([[0]], 1, 2)[1].tolist() == [[-rows, 10 - rows]]


@pytest.mark.parametrize("entries", [0, 1, 5])
@pytest.mark.parametrize("with_data", [False, True])
def test_qdnd_answers_a_graph_in_the_types_that_it_declares(entries, with_data):
    dictionary = QDND(8, 2, 2, return_additional_data=with_data)
    dictionary.add(
        [np.full(2, i, np.float32) for i in range(entries)], [1] * entries, range(entries)
    )
    # A graph hands every argument over as an array.
    found = dictionary.query(np.ones((4, 2), np.float32), np.array(1, np.int32), np.array(3))
    assert [(part.dtype, part.shape) for part in found[:3]] == [
        (np.float64, (4, 3, 2)),
        (np.float64, (4, 3)),
        (np.int64, (4, 3)),
    ]


@pytest.mark.parametrize("actions", [[2, 0, 1, 0, 2], [1, 0, 2], [2], 1])
def test_qdnd_learns_from_the_slice_of_each_rows_action(actions):
    rng, rows = np.random.default_rng(0), 4 if actions == 1 else len(actions)
    dictionary = QDND(20, 3, 3, learning_rate=0.5)
    dictionary.add(rng.normal(size=(26, 3)), [0] * 20 + [1] * 4 + [2] * 2, rng.normal(size=26))
    row_by_row, queries = pickle.loads(pickle.dumps(dictionary)), rng.normal(size=(rows, 3))
    slots = np.swapaxes([dictionary.query(queries, action, 3)[2] for action in range(3)], 0, 1)
    keys, values = np.full((rows, 3, 3, 3), np.nan), np.full((rows, 3, 3), np.nan)
    for at in enumerate(np.broadcast_to(actions, rows)):
        keys[at], values[at] = rng.normal(size=(3, 3)), rng.normal(size=3)
        row_by_row.update_keys_and_values([at[1]], [keys[at]], [values[at]], [slots[at]])
    before = [dictionary.query(queries, action, 20)[1] for action in range(3)]
    dictionary.update_keys_and_values(actions, keys, values, slots)
    for action in range(3):
        got, expected = (each.query(queries, action, 20) for each in (dictionary, row_by_row))
        for part, wanted in zip(got, expected, strict=True):
            np.testing.assert_allclose(part, wanted, atol=1e-6)
        assert np.array_equal(got[1], before[action]) != np.isin(action, actions)


@pytest.mark.parametrize(
    ("names", "newest"),
    [
        (["9_Step-900.srs", "10_Step-20.ckpt.srs", "2_Step-9999.srs", "77.dnd"], 1),
        (["0_Step-0.srs", "11_Step-5.ckpt.index", "best_model.srs", "12_a.srs.tmp"], 0),
        (["9.dnd", "10.dnd", "checkpoint"], 1),
        (["3_Step-7.ckpt.dnd", "2.dnd"], 0),
    ],
)
def test_load_dnd_takes_the_checkpoint_with_the_highest_number(tmp_path, names, newest):
    (tmp_path / "99_folder.srs").mkdir()
    with pytest.raises(FileNotFoundError, match="holds no file"):
        load_dnd(tmp_path)
    for number, name in enumerate(names):
        dictionary = QDND(4, 1, 1)
        dictionary.add([[0]], [0], [number])
        (tmp_path / name).write_bytes(pickle.dumps(dictionary))
    assert load_dnd(str(tmp_path)).query([[0]], 0, 1)[1] == newest


def test_qdnd_overrides_close_keys_and_returns_their_data():
    dictionary = QDND(5, 1, 1, 0.5, 0.1, return_additional_data=True, override_existing_keys=True)
    dictionary.add([[0], [0.05], [0.2]], [0, 0, 0], [2, 4, 8], ["a", "b", {"c": 1}])
    _, values, _, data = pickle.loads(pickle.dumps(dictionary)).query([[0]], 0, 3)
    assert (values.tolist(), data) == ([[3, 8, 0]], [["b", {"c": 1}, None]])


def test_qdnd_lets_go_of_evicted_data():
    dictionary = QDND(4, 1, 1, return_additional_data=True)
    data = [np.full(1, i) for i in range(9)]
    first = weakref.ref(data[0])
    dictionary.add(np.arange(9)[:, None], 0, np.zeros(9), data)
    del data
    assert first() is None
    assert dictionary.query([[0]], 0, 4)[3] == [[5, 6, 7, 8]]


def test_qdnd_samples_evenly_from_the_actions_that_hold_keys():
    dictionary = QDND(100, 1, 3, seed=0)
    dictionary.add([[0]] + [[2]] * 50, [0] + [2] * 50, np.zeros(51))
    samples = dictionary.sample_embeddings(500)
    assert (samples.shape, samples.mean()) == ((500, 1), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.add([[1], [2]], [0, 2], [0, 0]), "actions"),
        (lambda d: d.add([[1], [2]], [0, 0], [0, 0], ["one"]), "additional_data"),
        (lambda d: d.add([[1, 2, 3]], [0], [0]), "embeddings"),
        (lambda d: d.update_keys_and_values([0], [[[1]]], [[np.nan]], [[0]]), "value_gradients"),
        (lambda d: d.update_keys_and_values([0, 1], [[[1]]] * 2, [[1]] * 2, [[0], [0]]), "slots"),
        (lambda d: d.update_keys_and_values([0, 0], [[[1]]], [[1]], [[0]]), "indices"),
        (lambda d: d.update_keys_and_values([0], [[[1]]], [[[1], [1]]], [[[0], [0]]]), "key_grad"),
        (lambda d: d.update_keys_and_values([1], None, [[[1], [1]]], [[[0], [0]]]), "slots"),
    ],
)
def test_a_refused_qdnd_call_changes_nothing(call, message):
    dictionary = QDND(5, 1, 2)
    dictionary.add([[7]], [0], [8])
    with pytest.raises((ValueError, IndexError), match=message):
        call(dictionary)
    keys, values, _ = dictionary.query([[0]], 0, 2)
    assert (keys.ravel().tolist(), values.tolist()) == ([7, 1e12], [[8, 0]])


def test_qdnd_gives_missing_neighbours_no_weight_in_coachs_kernel():
    dictionary = QDND(8, 2, 1)
    dictionary.add([[3, 4]], 0, [7])
    keys, values, _ = dictionary.query(np.zeros((1, 2)), 0, 5)
    weights = 1 / (np.square(keys.astype(np.float32)).sum(axis=2) + 1e-3)
    assert (weights * values).sum() / weights.sum() == pytest.approx(7)


def test_qdnd_keeps_a_late_gradient_from_the_entry_that_took_its_slot():
    dictionary = QDND(2, 1, 2, learning_rate=1)
    dictionary.add([[0], [1]], 1, [10, 11])
    keys, values, slots = dictionary.query([[0]], 1, 2)
    dictionary.add([[2]], 1, [12])
    for expected in [9, 12], [8, 11]:
        dictionary.update_keys_and_values([1], np.zeros_like(keys), np.ones_like(values), slots)
        assert dictionary.query([[0]], 1, 2)[1].tolist() == [expected]
