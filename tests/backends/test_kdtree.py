"""The KD-tree gives a float64 brute force's results, whatever its keys and its history."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import ecore
from ecore.testing import check_backend
from tests.support.kdtree_model import KINDS, Mirrored, squared_distances


def churn(kind, capacity, dim, rounds=3):
    """Fills an index, then overwrites and removes at random, checking it all the way."""
    rng = np.random.default_rng(dim)
    mirror = Mirrored(capacity, dim)

    def draw(count):
        return KINDS[kind](rng, count, dim).astype(np.float32)

    def check():
        stored = mirror.keys[rng.integers(capacity, size=2)]
        unlike = np.clip(draw(2) * [[0.5], [30]] + 1e-3 * stored, -9e16, 9e16)
        mirror.check(np.concatenate([draw(4), stored, unlike]), int(rng.choice([1, 4, 11, 50])))

    for slots in np.array_split(rng.permutation(capacity), rounds):
        mirror.set(slots, draw(len(slots)))
        check()
    for _ in range(rounds):
        mirror.remove(rng.integers(capacity, size=capacity // 2))
        mirror.set(rng.permutation(capacity)[: capacity // 4], draw(capacity // 4))
        check()


def with_holes(rng, kind, size, dim, spare):
    """An index with up to a tenth of its keys removed, and all its keys with some spare ones."""
    keys = KINDS[kind](rng, size + spare, dim).astype(np.float32)
    mirror = Mirrored(size, dim)
    mirror.set(np.arange(size), keys[:size])
    mirror.remove(rng.integers(size, size=size // 10))
    return mirror, keys


def test_passes_the_conformance_suite():
    check_backend("kdtree")


@pytest.mark.parametrize("dim", [3, 41, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_is_exact_on_every_kind_of_keys(simd, kind, dim):
    churn(kind, 5200, dim, rounds=2)


@pytest.mark.parametrize("dim", [1, 2, 5, 8, 11, 16, 17, 31, 64, 65, 130, 515, 1024])
def test_is_exact_at_every_width(simd, dim):
    churn("low rank", 2100, dim, rounds=1)
    churn("gaussian", 400, dim, rounds=1)


@pytest.mark.parametrize("dim", [1, 24])
def test_is_exact_while_keys_drift_and_turn(simd, dim):
    rng = np.random.default_rng(0)
    capacity, step = 5000, 500
    mirror = Mirrored(capacity, dim)
    for time in range(100):
        spreads = 0.5 ** np.roll(np.arange(dim), time // 3)
        keys = (rng.standard_normal((step + 3, dim)) * spreads + time) * 1.05**time
        mirror.set((time * step + np.arange(step)) % capacity, keys[3:].astype(np.float32))
        if time % 4 == 0:
            mirror.check(keys[:3], 11)


def test_is_exact_while_one_tree_replaces_another():
    rng = np.random.default_rng(0)
    keys = KINDS["low rank"](rng, 2520, 20)
    mirror = Mirrored(len(keys), 20)
    mirror.set(np.arange(2040), keys[:2040])
    for slot in range(2040, len(keys), 6):
        mirror.set(np.arange(slot, slot + 6), keys[slot : slot + 6])
        mirror.remove(rng.integers(slot, size=2))
        mirror.check(keys[rng.integers(slot, size=2)], 7)


@pytest.mark.parametrize("dim", [13, 64])
def test_a_table_of_one_full_leaf_has_room_for_a_second_tree(dim):
    rng = np.random.default_rng(0)
    keys = KINDS["low rank"](rng, 2060, dim)
    mirror = Mirrored(2048, dim)
    for slots in np.split(np.arange(2048), [2040]):
        mirror.set(slots, keys[slots])
    for slots in np.split(np.arange(400), 20):  # Enough for a review, and the moves after it.
        mirror.set(slots, keys[slots + 1])
        mirror.check(keys[-2:], 7)


def test_keys_that_arrive_in_order_leave_the_tree_shallow_and_exact():
    keys = np.arange(60_000, dtype=np.float32)[:, None]
    index = ecore.backends.create("kdtree", len(keys), 1)
    for slots in np.split(np.arange(len(keys)), 60):
        index.set(slots, keys[slots])
    distances, slots = index.search(keys, 2)
    assert (distances == [0, 1]).all()
    np.testing.assert_array_equal(slots[:, 0], np.arange(len(keys)))
    np.testing.assert_array_equal(slots[1:, 1], np.arange(len(keys) - 1))
    assert share_read(index, keys[-1:]) * keys.nbytes < 4096


@pytest.mark.parametrize("dim", [3, 41])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bulk_build_is_exact_and_takes_later_writes(kind, dim):
    rng = np.random.default_rng(0)
    mirror, keys = with_holes(rng, kind, 12_000, dim, spare=5003)
    mirror.check(keys[-3:], 11)
    for count in 5000, 300:  # The first rebuilds a tree that is in use.
        mirror.set(rng.permutation(12_000)[:count], keys[12_000:][:count])
        mirror.check(keys[[-1, 12_000]], 11)


@pytest.mark.parametrize(("size", "dim"), [(7, 5), (255, 3), (300, 37), (2016, 16)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_small_table_is_scanned_exactly_and_has_no_tree(simd, kind, size, dim):
    mirror, keys = with_holes(np.random.default_rng(0), kind, size, dim, spare=2)
    for k in 1, 11, 40:
        mirror.check(keys[-3::2], k)
    assert mirror.index.nbytes < 1024 + size * (5.2 * dim + 20)


@pytest.mark.parametrize(("capacity", "dim"), [(400, 1), (400, 21), (150, 2048)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_small_tables_codes_follow_its_writes(kind, capacity, dim):
    churn(kind, capacity, dim)


def test_a_scan_allows_for_rounding_errors_that_all_point_one_way(simd):
    # The first axis makes every scale 1. Rounding moves the query and its nearest key apart, from
    # 0.02 to 1 on the other axes, and brings the decoys together with it, from 0.98 to 0.
    query, nearest, decoy = (np.r_[127, np.full(63, x)] for x in (0.49, 0.51, -0.49))
    half = np.array([nearest, *[decoy] * 3])
    keys = np.concatenate([np.repeat([half, -half], 3, axis=1).reshape(-1, 64), np.zeros((66, 64))])
    mirror = Mirrored(len(keys), 64)
    mirror.set(np.arange(len(keys)), keys)
    mirror.check([query, -query], 1)


def test_a_scan_scores_few_keys_despite_an_outlier_and_after_a_drift():
    rng = np.random.default_rng(0)
    index = ecore.backends.create("kdtree", 1000, 16)
    for offset in 0, 1e4:
        keys = rng.standard_normal((1020, 16)) + offset
        keys[20] = 1e12
        for slots in np.split(np.arange(1000), 10):
            index.set(slots, keys[20:][slots])
            index.search(keys[0], 11)
        index.set(np.arange(1000), keys[20:])
        assert share_read(index, keys[:20]) < 0.25 + 0.05  # The codes are a quarter of the keys.


@pytest.mark.parametrize("k", [700, 2048, 2049, 2999, 3000, 3500])
def test_k_may_exceed_a_leaf_or_the_index(k):
    rng = np.random.default_rng(0)
    mirror = Mirrored(3000, 13)
    mirror.set(np.arange(3000), rng.standard_normal((3000, 13), np.float32))
    mirror.check(rng.standard_normal((3, 13)), k)


@pytest.mark.parametrize("kind", ["gaussian", "lattice", "low rank"])
def test_results_do_not_depend_on_the_thread_count(kind):
    rng = np.random.default_rng(0)
    keys = KINDS[kind](rng, 40_300, 256).astype(np.float32)
    index = ecore.backends.create("kdtree", 40_000, 256)
    index.set(np.arange(40_000), keys[300:])
    ecore.set_num_threads(1)
    expected = index.search(keys[:300], 11)
    for threads, rows in (2, 1), (3, 2), (2, 7), (4, 300):
        ecore.set_num_threads(threads)
        for got, want in zip(index.search(keys[:rows], 11), expected, strict=True):
            np.testing.assert_array_equal(got, want[:rows])


@pytest.mark.parametrize(("size", "dim"), [(30_000, 48), (12_000, 150), (6000, 600)])
@pytest.mark.parametrize("kind", ["gaussian", "low rank", "lattice", "heavy tails"])
def test_is_exact_over_many_leaves(kind, size, dim):
    mirror, keys = with_holes(np.random.default_rng(0), kind, size, dim, spare=3)
    mirror.check(keys[-4:], 11)


@pytest.mark.parametrize("dim", [2, 40])
def test_keys_on_the_edges_of_cells_are_not_lost(simd, dim):
    # Whole numbers from 0 to 16 fall on the edges of a grid that spans them, and tie everywhere.
    rng = np.random.default_rng(0)
    keys = np.zeros((5000, dim))
    keys[:, -2:] = rng.integers(17, size=(5000, 2))
    for scale in 1, 0.1, 3e-7:
        mirror = Mirrored(len(keys), dim)
        mirror.set(np.arange(len(keys)), scale * keys)
        for k in 1, 40:
            mirror.check(scale * (keys[:8] + np.eye(1, dim, dim - 1)), k)


def test_a_memorys_tables_are_exact_on_threads_whether_or_not_their_axes_agree():
    rng = np.random.default_rng(0)
    size, dim = 9000, 128
    tables = [KINDS["low rank"](rng, size, dim) for _ in range(4)]
    tables[2] = np.roll(tables[2], 7, axis=1)
    values = rng.random((4, size), np.float32)
    memory = ecore.EpisodicMemory(size, dim, 4, k=5, backend="kdtree")
    for action, keys in enumerate(tables):
        memory.write(keys, values[action], action)
    for threads in 1, 3:
        ecore.set_num_threads(threads)
        for query in KINDS["low rank"](rng, 4, dim):
            nearest = [np.argsort(squared_distances(query, keys))[:5] for keys in tables]
            expected = np.take_along_axis(values, np.array(nearest), 1).mean(1)
            np.testing.assert_allclose(memory.estimate(query), expected, rtol=1e-6)


def test_a_distant_query_of_great_width_cannot_overflow_the_codes(simd):
    rng = np.random.default_rng(0)
    mirror = Mirrored(200, 4096)
    mirror.set(np.arange(200), rng.choice([-1.0, 1.0], (200, 4096)))
    mirror.check(mirror.keys[:5] * [[1], [3], [30], [100], [1e6]], 3)


@pytest.mark.parametrize(("size", "dim"), [(250, 3), (250, 33), (2030, 67)])
@pytest.mark.parametrize("kind", KINDS)
def test_products_are_exact_on_every_kind_of_keys(simd, kind, size, dim):
    rng = np.random.default_rng(0)
    mirror, keys = with_holes(rng, kind, size, dim, spare=30)
    mirror.check(keys[-37:], int(rng.choice({3: [1, 4], 33: [1, 4], 67: [11, 64]}[dim])))


@pytest.mark.parametrize(("size", "k"), [(1, 1), (3, 4), (2030, 64), (2030, 65), (1500, 3)])
def test_wide_batches_are_exact_for_any_k(size, k):
    keys = KINDS["lattice"](np.random.default_rng(0), size + 70, 256)
    mirror = Mirrored(size, 256)
    mirror.set(np.arange(size), keys[:size])
    mirror.check(keys[size:], k)


@pytest.mark.parametrize(("size", "added"), [(300, 0), (1900, 400), (8100, 200)])
def test_keys_written_between_wide_batches_reach_the_tree_when_it_is_next_read(size, added):
    """The tables stay in one leaf, pass their first review, and cease to be small."""
    rng = np.random.default_rng(0)
    mirror = Mirrored(size + added, 128)
    mirror.set(np.arange(size), KINDS["gaussian"](rng, size, 128))
    queries = KINDS["gaussian"](rng, 128, 128)  # Enough for a product on each of four threads.
    for share in 0.1, 1:
        for _ in range(3):
            mirror.index.search(queries, 5)
            moved = rng.permutation(size)[: int(share * size)]
            mirror.set(moved, KINDS["gaussian"](rng, len(moved), 128))
            mirror.remove(rng.integers(size, size=10))
        mirror.set(size + np.arange(added), KINDS["gaussian"](rng, added, 128))
        slots = np.flatnonzero(mirror.live)[:: size // 100]
        found = [mirror.index.search(mirror.keys[slot], 1)[1].item() for slot in slots]
        assert found == slots.tolist()
    mirror.check(queries[:4], 5)


def test_a_wide_batch_tells_apart_keys_closer_than_its_codes(simd):
    rng = np.random.default_rng(0)
    keys = 9.9e16 * np.sign(rng.standard_normal(2048)) * (1 - 1e-5 * rng.random((100, 2048)))
    mirror = Mirrored(100, 2048)
    mirror.set(np.arange(100), keys.astype(np.float32))
    mirror.check(keys[:17] * np.where(np.arange(17) % 2, 1, -1)[:, None], 4)


@pytest.mark.parametrize(
    ("size", "dim"), [(1, 3), (101, 1), (300, 32), (701, 2), (700, 3), (1200, 31), (4700, 9)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_narrow_batches_find_the_one_nearest_key(simd, kind, size, dim):
    mirror, keys = with_holes(np.random.default_rng(0), kind, size, dim, spare=72)
    mirror.check(keys[-75:], 1)


@pytest.mark.parametrize(("size", "dim"), [(200, 1), (200, 2), (400, 1), (800, 2), (800, 7)])
def test_a_narrow_batch_allows_for_rounding_between_two_keys(simd, size, dim):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((size // 2, dim))
    twins = keys + 2e-3 * rng.standard_normal(keys.shape)
    mirror = Mirrored(size, dim)
    mirror.set(np.arange(size), np.concatenate([keys, twins]))
    mirror.check((keys + twins) / 2 + 1e-4 * rng.standard_normal(keys.shape), 1)


def test_a_narrow_batch_tells_apart_distances_that_float32_cannot(simd):
    keys = np.random.default_rng(0).standard_normal((1000, 32))
    mirror = Mirrored(1000, 32)
    mirror.set(np.arange(1000), keys / np.linalg.norm(keys, axis=1, keepdims=True))
    for threads in 1, 3:
        ecore.set_num_threads(threads)
        mirror.check(1e-8 * keys[:150], 1)


@pytest.mark.parametrize("dim", [2, 40])
@pytest.mark.parametrize("scale", [1, 0.1, 1e-23, 3e16])
def test_a_product_keeps_the_keys_on_its_radius(simd, scale, dim):
    keys = (scale * KINDS["lattice"](np.random.default_rng(0), 240, dim)).astype(np.float32)
    memory = ecore.EpisodicMemory(200, dim, backend="kdtree")
    stored = np.unique(keys[:200], axis=0)
    memory.write(stored, np.zeros(len(stored)))
    distances = np.sort(np.sqrt(squared_distances(keys[180:, None], stored)))[:, :4]
    for radius in np.unique(distances)[:4]:
        found = memory.query(keys[180:], k=4, radius=radius)
        np.testing.assert_array_equal(found.handles >= 0, distances <= radius)


def test_a_table_that_outgrows_its_products_returns_to_the_tree():
    keys = np.random.default_rng(0).standard_normal((8000, 32)) * np.r_[1, 1, np.full(30, 1e-3)]
    index = ecore.backends.create("kdtree", len(keys), 32)
    shares = []
    for start, end in (0, 100), (100, len(keys)):
        index.set(np.arange(start, end), keys[start:end])
        before = index._tree.bytes_read
        index.search(keys[:256], 4)
        shares.append((index._tree.bytes_read - before) / 256 / (4 * end * 32))
    assert shares[0] > 0.5
    assert shares[1] < 0.1


@pytest.mark.parametrize("size", [2100, 2500, 4000])
@pytest.mark.parametrize("step", [100, 4000])
def test_wide_noise_is_not_taken_for_structure(size, step):
    keys = np.random.default_rng(size).standard_normal((size + 464, 512), np.float32)
    index = ecore.backends.create("kdtree", size + 400, 512)
    for start in range(0, size + 400, step):
        slots = np.arange(start, min(start + step, size + 400))
        index.set(slots, keys[slots])
    before = index._tree.bytes_read
    index.search(keys[-64:], 11)
    # A product reads two bytes for each coordinate, and the tree at most one and a half.
    assert index._tree.bytes_read - before > 1.9 * 64 * len(index) * 512


def test_long_batches_go_to_a_product_where_a_rotation_leaves_too_little_to_prune():
    ecore.set_num_threads(1)
    keys = np.random.default_rng(0).standard_normal((4064, 512)) * np.arange(512, 0, -1) ** -0.2
    mirror = Mirrored(4000, 512)
    mirror.set(np.arange(4000), keys[:4000])
    before = mirror.index._tree.bytes_read
    mirror.index.search(keys[4000:], 11)
    assert mirror.index._tree.bytes_read - before > 1.9 * 64 * 4000 * 512
    mirror.check(keys[4000:], 11)


def test_searches_soon_finish_a_move_to_a_new_tree_and_start_none():
    keys = KINDS["low rank"](np.random.default_rng(0), 11_001, 64).astype(np.float32)

    def searches_until_settled(size):
        index = ecore.backends.create("kdtree", size, 64)
        for slots in np.split(np.arange(size), [2500]):
            for some in np.array_split(slots, 1 if slots[0] == 0 else 20):
                index.set(some, keys[some])
        shares = np.array([share_read(index, keys[-1:]) for _ in range(600)])
        return np.flatnonzero(shares != shares[-1]).max(initial=0)

    # The table outgrows its first tree at 10,000 keys, and the move begins some writes later.
    counts = [searches_until_settled(size) for size in range(10_000, 10_900, 150)]
    assert counts[0] == counts[-1] == 0
    assert 0 < max(counts) < 200


def share_read(index, queries):
    """The bytes that a query reads, over those of all keys."""
    before = index._tree.bytes_read
    for query in queries:
        index.search(query, 11)
    return (index._tree.bytes_read - before) / len(queries) / (4 * len(index) * index.dim)


@pytest.mark.parametrize(
    ("kind", "dim", "most"),
    [
        ("gaussian", 3, 0.03),
        ("gaussian", 64, 0.18),
        ("gaussian", 512, 0.33),
        ("binary", 256, 0.2),
        ("sparse", 256, 0.2),
        ("low rank", 64, 0.05),
        ("far clusters", 64, 0.3),  # At float32's resolution, its own cluster is read whole.
        ("tiny", 64, 0.1),
        ("huge", 64, 0.1),
        ("outliers", 64, 0.1),
    ],
)
def test_searches_read_a_small_share_of_the_keys(kind, dim, most):
    keys = KINDS[kind](np.random.default_rng(0), 20_020, dim)
    index = ecore.backends.create("kdtree", 20_000, dim)
    index.set(np.arange(20_000), keys[20:])
    assert share_read(index, keys[:20]) < most


def test_pruning_recovers_after_the_principal_axes_turn():
    rng = np.random.default_rng(0)
    index = ecore.backends.create("kdtree", 20_000, 64)
    shares = []
    for turn in 0, 40, 40, 40:
        keys = rng.standard_normal((20_020, 64)) * np.roll(0.8 ** np.arange(64), turn)
        for slots in np.split(np.arange(20_000), 40):
            index.set(slots, keys[slots])
        shares.append(share_read(index, keys[-20:]))
    assert shares[-1] < 1.5 * shares[0] < 0.1


def test_a_rotation_that_was_centred_on_distant_keys_is_not_reused():
    keys = KINDS["low rank"](np.random.default_rng(0), 6020, 64)
    index = ecore.backends.create("kdtree", 6000, 64)
    shares = []
    for scale in 1e12, 1:
        index.clear()
        index.set(np.arange(6000), scale * keys[20:])
        shares.append(share_read(index, scale * keys[:20]))
    assert shares[1] < 1.5 * shares[0] < 0.2


def test_cancellation_cannot_blur_distances():
    index = ecore.backends.create("kdtree", 2, 2)
    index.set([0, 1], [[10000, 10000], [10001, 10002]])
    for rows in 1, 20, 100_000:
        distances, slots = index.search(np.full((rows, 2), 10000), 2)
        assert (distances == [0, 5]).all()
        assert (slots == [0, 1]).all()


def test_memory_stays_flat_under_drifting_churn():
    rng = np.random.default_rng(0)
    capacity, dim = 5000, 20
    index = ecore.backends.create("kdtree", capacity, dim)
    sizes = []
    for time in range(100):
        keys = KINDS["low rank"](rng, capacity, dim) + time
        for slots in np.split(np.arange(capacity), 10):
            index.set(slots, keys[slots])
        sizes.append(index.nbytes)
    assert sizes[-1] <= 1.1 * sizes[20]


def test_an_index_of_width_64_takes_at_most_1_5_times_its_keys():
    keys = KINDS["low rank"](np.random.default_rng(0), 40_000, 64)
    index = ecore.backends.create("kdtree", 1_000_000, 64)
    for slots in np.split(np.arange(len(keys)), 80):
        index.set(slots, keys[slots])
    assert keys.nbytes < index.nbytes <= 1.5 * keys.nbytes


def test_a_small_table_takes_little_memory():
    index = ecore.backends.create("kdtree", 100_000, 32)
    index.set(np.arange(10), np.eye(10, 32))
    assert index.nbytes < 16_384


class KdTreeMachine(RuleBasedStateMachine):
    CAPACITY = 5000
    seeds = st.integers(0, 2**32)
    counts = st.sampled_from([0, 1, 2, 50, 300, 2500, 4500])

    @initialize(dim=st.sampled_from([1, 4, 9, 18, 35]))
    def create(self, dim):
        self.dim = dim
        self.mirror = Mirrored(self.CAPACITY, dim)

    @rule(seed=seeds, count=counts, kind=st.sampled_from(list(KINDS)))
    def set(self, seed, count, kind):
        rng = np.random.default_rng(seed)
        keys = KINDS[kind](rng, count, self.dim).astype(np.float32)
        self.mirror.set(rng.permutation(self.CAPACITY)[:count], keys)

    @rule(seed=seeds, count=counts)
    def remove(self, seed, count):
        self.mirror.remove(np.random.default_rng(seed).integers(self.CAPACITY, size=3 * count))

    @rule(bad=st.sampled_from([np.nan, np.inf, 2e17]))
    def refuse_a_bad_key(self, bad):
        with pytest.raises(ValueError, match="keys"):
            self.mirror.index.set([0, 1], np.array([[1.0], [bad]]).repeat(self.dim, 1))

    @rule(really=st.integers(0, 3))
    def clear(self, really):
        if really == 3:
            self.mirror.clear()

    @invariant()
    def agrees_with_brute_force(self):
        self.mirror.check(self.mirror.keys[[0, 1500]], 5)


TestKdTreeMachine = KdTreeMachine.TestCase
