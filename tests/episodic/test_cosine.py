"""Under metric="cosine", keys and queries are scaled to length 1, and all else is as before."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore
from tests.support.specimens import assert_identical, contents


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def unit(keys):
    keys = np.asarray(keys, np.float64)
    return keys / np.linalg.norm(keys, axis=-1, keepdims=True)


def stored(keys):
    memory = ecore.EpisodicMemory(*keys.shape, metric="cosine", backend="kdtree")
    return memory.get(memory.write(keys, np.zeros(len(keys)), merge=False))["key"]


def test_squared_distances_are_two_minus_twice_the_cosine(backend):
    keys, queries = normal(400, 9) * np.logspace(-20, 15, 400)[:, None], normal(20, 9, seed=1)
    memory = ecore.EpisodicMemory(400, 9, metric="cosine", backend=backend)
    handles = memory.write(keys, np.zeros(400))
    found, truth = memory.query(queries, k=5), 2 - 2 * unit(queries) @ unit(keys).T
    assert_array_equal(found.handles, handles[np.argsort(truth)[:, :5]])
    assert_allclose(found.distances, np.sort(truth)[:, :5], atol=1e-6)


@pytest.mark.parametrize("dim", [1, 2, 7, 64, 1001])
def test_a_stored_key_is_scaled_once_and_for_all(dim):
    keys = stored(normal(500, dim))
    assert_allclose(keys, unit(normal(500, dim)), rtol=2e-7)
    assert_array_equal(stored(keys), keys)
    for power in (-60, 1, 50):
        assert_array_equal(stored(keys * np.float32(2.0**power)), keys)
        assert_array_equal(stored(normal(500, dim) * np.float32(2.0**power)), keys)


def test_the_largest_and_smallest_keys_keep_their_directions():
    keys = np.array([[1e17, -1e17], [2.0**-149, 0], [3 * 2.0**-149, 2.0**-147], [1e17, 1e-45]])
    assert_allclose(stored(keys), unit(keys), atol=1e-7)


def test_saving_and_loading_move_no_key(tmp_path):
    memory = ecore.EpisodicMemory(300, 33, metric="cosine")
    handles = memory.write(normal(300, 33), np.zeros(300))
    pickle.loads(pickle.dumps(memory)).save(tmp_path / "file")
    loaded = ecore.load(tmp_path / "file")
    assert_identical(contents(loaded), contents(memory))
    assert_array_equal(loaded.find(4 * normal(300, 33)), handles)
    assert "metric='cosine'" in repr(loaded)


def test_a_graph_and_a_novelty_memory_act_as_euclidean_ones_on_unit_keys():
    keys, moved = normal(41, 5), normal(10, 5, seed=1)

    def play(keys, moved, **options):
        graph = ecore.GraphMemory(20, 5, 2, backup="expected", threshold=0.5, **options)
        graph.add(keys[:-1], np.arange(40) % 2, np.arange(40), keys[1:])
        graph.set_keys(graph.handles()[:10], moved)
        novelty = ecore.EpisodicNovelty(20, 5, **options)
        return graph.read(keys), contents(graph), novelty.observe(keys), novelty.peek(moved)

    assert_identical(play(keys, moved, metric="cosine"), play(stored(keys), stored(moved)))


def test_a_zero_vector_is_refused_by_name_and_changes_nothing():
    graph = ecore.GraphMemory(9, 2, 1, metric="cosine")
    good, bad = [[1, 0], [0, 1]], [[1, 1], [0, -0.0]]
    handles = graph.add(good, 0, [0, 0], bad, terminated=[False, True])  # That one is not stored.
    before = contents(graph)
    calls = [
        ("keys", lambda: graph.add(bad, 0, [0, 0], good)),
        ("next_keys", lambda: graph.add(good, 0, [0, 0], bad)),
        ("keys", lambda: graph.set_keys(handles, bad)),
        ("keys", lambda: graph.find(bad)),
        ("keys", lambda: ecore.EpisodicNovelty(9, 2, metric="cosine").observe(bad)),
    ]
    for name, call in calls:
        with pytest.raises(ValueError, match=f"^{name} must not be all zeros.* at index 1$"):
            call()
    assert_identical(contents(graph), before)
    with pytest.raises(ValueError, match=r"metric must be one of.*'cosine'.*got 'dot'"):
        ecore.EpisodicMemory(9, 2, metric="dot")


def dictionary_of(keys):
    dictionary = ecore.DifferentiableDictionary(9, 3, k=6, delta=0.1, metric="cosine")
    return dictionary, dictionary.write(keys, np.arange(5))


def test_the_dictionarys_gradients_agree_with_finite_differences():
    keys, query = unit(normal(5, 3)), 7 * normal(3, seed=1)
    dictionary, handles = dictionary_of(keys)
    gradients = dictionary.backward(dictionary.forward(query), 1.0)

    def slopes(point, value_at):
        steps = 2e-3 * np.eye(point.size).reshape(-1, *point.shape)
        rises = [value_at(point + step) - value_at(point - step) for step in steps]
        return np.reshape(rises, point.shape) / 4e-3

    on_query = slopes(query, lambda moved: dictionary.forward(moved).values)
    on_keys = slopes(keys, lambda moved: dictionary_of(moved)[0].forward(query).values)
    assert_allclose(gradients.queries, on_query, atol=2e-4)
    assert_allclose(
        gradients.keys[:5], on_keys[np.searchsorted(handles, gradients.handles[:5])], atol=2e-4
    )
    assert not gradients.keys[5].any()


def test_a_gradient_step_only_turns_a_key():
    dictionary, handles = dictionary_of(normal(5, 3))
    keys = dictionary.get(handles)["key"]
    for rate in (0, 1, 50):  # Plain descent would make these keys zero, or flip them over.
        dictionary.apply_gradients(handles, keys, learning_rate=rate)
        assert_array_equal(dictionary.get(handles)["key"], keys)
    dictionary.apply_gradients(handles, normal(5, 3, seed=2), learning_rate=10)
    turned = dictionary.get(handles)["key"]
    assert_allclose(turned, unit(turned), atol=1e-7)
    assert ((turned * keys).sum(axis=1) < 0.5).all()
    assert_array_equal(dictionary.find(turned), handles)
