"""A KD-tree with a target recall holds it, reads less, and stays exact where it promises to."""

import copy

import numpy as np
import pytest

import ecore
from ecore.backends import _registry
from ecore.testing import check_backend
from tests.support.kdtree_model import KINDS, squared_distances

SIZE = 8000


def draw(count, dim, seed=0):
    """Keys whose spread falls slowly along the axes, so that exact search prunes little."""
    spreads = np.arange(dim, 0, -1) ** -0.4
    return (np.random.default_rng(seed).standard_normal((count, dim)) * spreads).astype(np.float32)


def twins(keys, recall):
    indexes = [ecore.backends.create("kdtree", *keys.shape, recall=r) for r in (recall, 1)]
    for index in indexes:
        index.set(np.arange(len(keys)), keys)
    return indexes


def search_both(indexes, queries, k, batch=50):
    """Each query's recall, and the share of exact search's bytes that were read."""
    before = np.array([index._tree.bytes_read for index in indexes])
    recalls = []
    for some in np.split(queries, len(queries) // batch):
        (distances, slots), (true, _) = (index.search(some, k) for index in indexes)
        keys = indexes[0].get(slots[0])
        np.testing.assert_array_equal(distances[0], squared_distances(some[0], keys))
        recalls.append((distances <= true[:, -1:]).mean(axis=1))
    ours, exact = [index._tree.bytes_read for index in indexes] - before
    return np.concatenate(recalls), ours / exact


@pytest.mark.parametrize("recall", [0.9, 0.99])
def test_passes_the_conformance_suite(recall):
    check_backend("kdtree", recall=recall)


@pytest.mark.parametrize(("dim", "most_read"), [(48, 0.9), (136, 0.7), (256, 0.55)])
def test_it_holds_the_recall_and_reads_less(simd, dim, most_read):
    indexes, queries = twins(draw(SIZE // 2, dim), 0.95), draw(1500, dim, seed=1)
    assert search_both(indexes, queries[:1000], 10)[0].mean() >= 0.95
    recalls, read = search_both(indexes, queries[1000:], 10, batch=1)
    assert 0.95 <= recalls.mean() < 1
    assert read < most_read


def test_it_is_exact_until_it_has_evidence():
    indexes = twins(draw(SIZE, 48), 0.9)
    assert search_both(indexes, draw(60, 48, seed=1), 10, batch=1)[0].min() == 1


def test_the_same_neighbors_again_are_no_evidence():
    indexes = twins(draw(SIZE, 48), 0.95)
    similar = draw(1, 48, seed=1) + draw(1000, 48, seed=2) / 1000
    assert search_both(indexes, similar, 10, batch=1)[1] >= 1


@pytest.mark.parametrize(("size", "dim"), [(SIZE, 48), (3000, 128)])
def test_each_k_has_its_own_audit(size, dim):
    indexes = twins(draw(size, dim), 0.95)
    for k in 100, 1, 10, 100:
        assert search_both(indexes, draw(1500, dim, seed=k), k)[0].mean() >= 0.95


@pytest.mark.parametrize("dim", [48, 128])
def test_it_follows_a_change_of_keys_and_queries(dim):
    indexes, recalls = twins(draw(SIZE // 2, dim), 0.98), []
    search_both(indexes, draw(4000, dim, seed=1), 10, batch=1000)
    # The new keys lie along the few axes that a search reads first, so early bounds are tight.
    later = draw(3000, dim, seed=2) * (np.arange(dim) >= dim - 12) * np.float32(3)
    for slots in np.split(np.arange(3000), 150):
        recalls.append(search_both(indexes, later[slots], 10, batch=20)[0])
        for index in indexes:
            index.set(slots, later[slots])
            index.remove(slots[:2] + 500)
    assert np.convolve(np.concatenate(recalls), np.ones(1000) / 1000, "valid").min() >= 0.97


def test_it_notices_queries_whose_neighbors_are_suddenly_nearer():
    rng = np.random.default_rng(0)
    wide, narrow = rng.standard_normal((2, 12_000, 48), np.float32)
    narrow[:, 14:] = 0  # All of a distance shows in the first axes that a search reads.
    narrow[:, 0] += 40
    indexes = twins(np.concatenate([wide[:8000], narrow[:8000]]), 0.97)
    search_both(indexes, wide[8000:], 10, batch=1000)
    assert search_both(indexes, narrow[8000:8040], 10, batch=1)[0].mean() > 0.93


@pytest.mark.parametrize(
    ("size", "dim", "jitter", "before"), [(3000, 48, 0.1, 8000), (SIZE, 128, 0.3, 7900)]
)
def test_runs_of_similar_queries_far_from_the_keys_hold_the_recall(size, dim, jitter, before):
    indexes = twins(draw(size, dim), 0.99)
    for some in np.split(draw(before, dim, seed=1), before // 100):
        indexes[0].search(some, 11)
    # A run's queries share their neighbours, so a key that one of them loses, many do.
    runs = np.repeat(3 * draw(10, dim, seed=2), 400, axis=0) + jitter * draw(4000, dim, seed=3)
    true = indexes[1].search(runs, 11)[0][:, -1:]
    found = np.concatenate([indexes[0].search(some, 11)[0] for some in np.split(runs, 1000)])
    recalls = (found <= true).mean(axis=1)
    assert np.convolve(recalls, np.ones(1000) / 1000, "valid").min() >= 0.99


def test_a_lower_recall_reads_less_with_its_audits_counted():
    keys, read = draw(3000, 128), []
    for recall in 0.9, 0.99, 0.999, 1:
        index = twins(keys, recall)[0]
        for some in np.split(draw(3000, 128, seed=1), 300):
            index.search(some, 10)
        read.append(index._tree.bytes_read)
    assert read == sorted(read)


def test_no_query_is_answered_twice_while_searches_are_exact():
    # Each query is unlike all those before it, but they share too many neighbours to be evidence.
    indexes = twins(draw(SIZE, 48), 0.999)
    queries = draw(1, 48, seed=1) * np.geomspace(1, 1e6, 100, dtype=np.float32)[:, None]
    assert search_both(indexes, queries, 10, batch=1)[1] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_an_equal_key_is_always_found(kind):
    keys = KINDS[kind](np.random.default_rng(0), 3400, 128).astype(np.float32)
    indexes = twins(keys[:2600], 0.9)
    assert search_both(indexes, keys[2600:], 1, batch=8)[0].mean() >= 0.88
    assert search_both(indexes, keys[:2600:13], 1, batch=8)[0].min() == 1


@pytest.mark.parametrize("dim", [48, 128])
def test_a_threshold_a_radius_and_a_filter_stay_exact(dim):
    keys, queries = draw(SIZE, dim), draw(1500, dim, seed=1)
    nearest = twins(keys, 1)[0].search(queries, 1)[0]
    reach = float(np.sqrt(np.median(nearest)))
    memories = []
    for recall in 0.9, 1:
        options = {"backend": "kdtree", "backend_options": {"recall": recall}}
        memory = ecore.EpisodicMemory(SIZE, dim, k=3, threshold=reach, **options)
        # Ids keep the keys from merging. A read without ids still matches by distance.
        memory.write(keys, np.arange(SIZE), ids=np.arange(SIZE))
        memories.append(memory)
    ours, true = (memory.estimate(queries, touch=False) for memory in memories)
    matched = nearest[:, 0] < reach**2 * 0.999
    np.testing.assert_array_equal(ours[matched], true[matched])
    assert (ours != true).any()
    for options in {"radius": reach}, {"among": np.sort(memories[1].handles())[::2]}:
        ours, true = (memory.query(queries, k=3, **options).handles for memory in memories)
        np.testing.assert_array_equal(ours, true)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_same_calls_give_the_same_results(threads):
    ecore.set_num_threads(threads)
    keys, queries = draw(SIZE, 128), draw(800, 128, seed=1)
    first, second = (twins(keys, 0.9)[0] for _ in range(2))
    for some in [*np.split(queries, 8), *queries[:20]]:
        np.testing.assert_array_equal(first.search(some, 5)[1], second.search(some, 5)[1])


def test_tables_that_fit_axes_at_the_same_time_give_the_same_results():
    ecore.set_num_threads(4)
    keys, queries = draw(8 * 2250, 256), draw(300, 256, seed=1)

    def estimates():
        options = {"backend_options": {"recall": 0.9}}
        memory = ecore.EpisodicMemory(2250, 256, num_actions=8, k=10, **options)
        early, late = np.split(keys.reshape(8, -1, 256), [2030], axis=1)
        for action, part in enumerate(early):
            memory.write(part, part[:, 0], actions=action)
        # After a product, written keys stay out of the trees. The first lone query puts them in,
        # and that fits each table's axes.
        memory.estimate(draw(64, 256, seed=2))
        for action, part in enumerate(late):
            memory.write(part, part[:, 0], actions=action)
        return [memory.estimate(query) for query in queries]

    np.testing.assert_array_equal(estimates(), estimates())


@pytest.mark.parametrize("backend", ["kdtree", "auto"])
@pytest.mark.parametrize("recall", [0.89, 1.01, np.nan, "high", None])
def test_a_recall_out_of_range_is_refused(backend, recall):
    with pytest.raises((TypeError, ValueError), match="recall"):
        ecore.backends.create(backend, 10, 2, recall=recall)


def test_auto_means_the_tree_only_below_1(monkeypatch):
    monkeypatch.setattr(_registry, "_choose", lambda: ("numpy", "this test says so", None))
    approximate, exact = (ecore.backends.create("auto", 10, 2, recall=r) for r in (0.99, 1))
    assert (approximate.name, approximate.exact, approximate.min_recall) == ("kdtree", False, 0.99)
    assert (exact.name, exact.exact) == ("numpy", True)
    assert not copy.deepcopy(approximate).exact


def test_memories_and_buffers_keep_their_recall_in_a_file(tmp_path):
    options = {"backend_options": {"recall": 0.95}}
    ecore.EpisodicMemory(10, 2, **options).save(tmp_path / "memory.npz")
    assert ecore.load(tmp_path / "memory.npz")._tables.backends[0].min_recall == 0.95
    index = ecore.KnnIndex("obs", **options)
    buffer = ecore.ReplayBuffer(10, obs=ecore.Field((2,)), action=ecore.Field(), index=index)
    buffer.save(tmp_path / "buffer.npz")
    assert ecore.load(tmp_path / "buffer.npz")._search.backend.min_recall == 0.95
