"""`remove`, `radius=` and `among=` on tables large enough for a tree, and at their edges."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ecore
from tests.support.specimens import assert_identical, contents


def test_filtered_queries_equal_a_brute_force_under_writes_and_removals(backend):
    """The keys are whole numbers, so distances are exact, tie often, and fall on the radius."""
    rng = np.random.default_rng(0)
    memory = ecore.EpisodicMemory(4096, 5, 2, backend=backend)
    issued = np.empty(0, np.int64)
    for share in (0.5, 0.002, 0.05, 1, 0.3, 0):
        keys, actions = rng.integers(-6, 7, (3500, 5)), rng.integers(2, size=3500)
        issued = np.union1d(issued, memory.write(keys, np.zeros(3500), actions))
        memory.remove(rng.choice(issued, 1200))
        among = rng.choice(issued, int(share * len(issued)))
        handles = memory.handles()
        handles = handles[np.argsort(handles % 4096)]  # By slot, which breaks ties.
        entries = memory.get(handles)
        queries, actions = rng.integers(-6, 7, (48, 5)), rng.integers(2, size=48)
        truth = np.square(queries[:, None] - entries["key"]).sum(axis=2)
        truth[actions[:, None] != entries["action"]] = np.inf
        for radius, chosen in ((None, among), (3, None), (np.sqrt(11), among)):
            kept = np.sqrt(truth) <= (radius or np.inf)
            ranked = np.where(kept & (chosen is None or np.isin(handles, chosen)), truth, np.inf)
            order = np.argsort(ranked, axis=1, kind="stable")[:, :7]
            distances = np.take_along_axis(ranked, order, axis=1)
            expected = np.where(distances < np.inf, handles[order], -1)
            for rows in (slice(None), 0):
                found = memory.query(queries[rows], actions[rows], 7, radius=radius, among=chosen)
                assert_array_equal(found.distances, distances[rows])
                assert_array_equal(found.handles, expected[rows])


def test_a_radius_includes_exactly_the_distances_that_a_query_reports():
    rng = np.random.default_rng(0)
    memory = ecore.EpisodicMemory(300, 4)
    memory.write(rng.normal(size=(300, 4)), np.zeros(300))
    for rank, distance in enumerate(np.sqrt(memory.query(np.zeros(4), k=300).distances)):
        for radius, count in ((distance, rank + 1), (np.nextafter(distance, 0), rank)):
            assert (memory.query(np.zeros(4), k=300, radius=radius).handles >= 0).sum() == count


def test_bad_filters_and_handles_are_refused_and_change_nothing():
    memory = ecore.EpisodicMemory(4, 1)
    memory.write([[0], [1]], [0, 1])
    before = contents(memory)
    calls = {
        "radius must be at least 0": lambda: memory.query([0], radius=-1),
        "radius must be a number": lambda: memory.query([0], radius=np.nan),
        "among must hold integers, got booleans": lambda: memory.query([0], among=[True, False]),
        "among must fit int64": lambda: memory.query([0], among=[0, 0.5]),
        "handles must fit int64": lambda: memory.remove([0, 0.5]),
        "handles must hold integers": lambda: memory.remove([True, False]),
        "ids must be None": lambda: memory.find([0], ids=3),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_identical(contents(memory), before)


def test_no_number_names_a_removed_entry_even_after_a_clear_or_a_resizing(tmp_path):
    memory, stale = ecore.EpisodicMemory(4, 1), []
    memory.write([9], 0)
    for _ in range(40):  # The hole's generation is then far above the live entry's.
        stale.append(memory.write([0], 0))
        assert memory.remove(stale) == 1
    stale += [handle | np.int64(-(2**63)) for handle in stale]
    memory.save(tmp_path / "file")
    cleared = ecore.load(tmp_path / "file")
    cleared.clear()
    for twin in memory, cleared, *(ecore.load(tmp_path / "file", capacity=n) for n in (2, 4, 64)):
        assert twin.remove(stale) == 0
        assert (twin.query([0], among=stale).handles == -1).all()
        assert not np.isin(twin.write(np.arange(1, 200)[:, None], np.zeros(199)), stale).any()


def test_a_memory_that_removals_have_emptied_may_switch_to_ids_and_back():
    memory = ecore.EpisodicMemory(4, 1)
    for ids in [5, 6], None, [7, 8]:
        handles = memory.write([[0], [1]], [0, 1], ids=ids)
        assert_array_equal(copy.deepcopy(memory).find([[0], [1]], ids=ids), handles)
        assert_array_equal(memory.find([[0], [1]], ids=ids), handles)
        assert memory.remove(handles) == 2
        assert memory.estimate([0]) == 0


@pytest.mark.parametrize("step", [2, 100])
@pytest.mark.parametrize("balanced", [False, True])
def test_keys_are_sampled_evenly_between_few_or_many_holes(step, balanced):
    dictionary = ecore.DifferentiableDictionary(2000, 1, seed=0)
    handles = dictionary.write(np.arange(10 * step)[:, None], np.zeros(10 * step))
    dictionary.sample_keys(1)
    dictionary.remove(handles[np.arange(10 * step) % step != 1])
    dictionary.sample_keys(1)
    dictionary.write([-1], 0)
    twin = copy.deepcopy(dictionary)
    drawn = dictionary.sample_keys(11_000, balanced=balanced)
    keys, counts = np.unique(drawn, return_counts=True)
    assert keys.tolist() == [-1, *range(1, 10 * step, step)]
    assert np.abs(counts - 1000).max() < 130
    assert_array_equal(twin.sample_keys(11_000, balanced=balanced), drawn)


def test_removing_and_writing_for_long_takes_no_more_memory():
    rng = np.random.default_rng(0)
    memory, sizes = ecore.EpisodicMemory(10**6, 4, backend="kdtree"), []
    for _ in range(60):
        assert memory.remove(memory.write(rng.random((500, 4)), np.zeros(500))) == 500
        sizes.append(memory.nbytes)
    assert max(sizes) <= 1.2 * sizes[1]


def test_a_filter_for_each_query_is_not_pooled():
    memory = ecore.EpisodicMemory(10, 1)
    owned = memory.write([[0], [1], [8], [9]], [0, 0, 1, 1]).reshape(2, 2)
    assert memory.query([[9], [0]], k=1, among=owned).values.tolist() == [[0], [1]]
    for among in owned[:1], owned.reshape(4, 1), owned[None]:
        with pytest.raises(ValueError, match=r"\(2, n\) with a row for each.*among.ravel\(\)"):
            memory.query([[9], [0]], among=among)


def test_a_long_row_of_handles_finds_what_the_same_vector_does():
    rng = np.random.default_rng(0)
    memory = ecore.EpisodicMemory(2000, 9)
    handles = memory.write(rng.integers(3, size=(3000, 9)), rng.random(3000), merge=False)
    queries, among = rng.random((5, 9)), rng.choice(handles, (5, 1500))
    together = memory.query(queries, k=20, among=among)
    for row, (query, own) in enumerate(zip(queries, among, strict=True)):
        alone = memory.query(query, k=20, among=own)
        assert together.handles[row].tolist() == alone.handles.tolist()
        assert together.distances[row].tolist() == alone.distances.tolist()


@pytest.mark.parametrize("name", ["set", "remove", "clear"])
def test_a_backend_that_would_miss_the_memorys_changes_is_refused(name):
    backend = type("Deaf", (ecore.backends.KnnBackend,), {name: lambda *_: None})
    with pytest.raises(TypeError, match=rf"overrides {name}\(\).*on_{name}\(\)"):
        ecore.EpisodicMemory(10, 1, backend=backend)


def test_a_backend_that_would_keep_cleared_keys_is_refused():
    backend = type("Hoarder", (ecore.backends.KnnBackend,), {"on_set": lambda *_: None})
    with pytest.raises(TypeError, match=r"give it on_clear\(\) too"):
        ecore.EpisodicMemory(10, 1, backend=backend)
