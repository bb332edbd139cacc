"""The host logic that faiss-gpu, faiss-cpu and torch share, on devices that round badly."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ecore
from ecore.backends._flat import Device, FlatBackend
from ecore.backends._row_map import RowMap
from ecore.testing import check_backend
from tests.support.backend_model import (
    assert_exact,
    assert_passes_after_fork,
    filled,
    full_memory,
    normal,
)

FLOAT32_ROUNDOFF = 2.0**-24


class SpitefulDevice(Device):
    """Errs by the most that float32 and its products allow, always against the true neighbours."""

    max_queries = 100

    def __init__(self, dim, roundoff, admitted):
        self.dim, self.roundoff, self.admitted = dim, roundoff, admitted
        self.fetches, self.written = [], 0

    def product_roundoff(self):
        return self.admitted

    def allocate(self, rows):
        self.keys = np.full((rows, self.dim), np.nan)

    def write(self, rows, keys, norms):
        np.testing.assert_allclose(norms, np.square(keys, dtype=float).sum(1), 1e-6, 1e-44)
        self.keys[rows] = keys
        self.written += len(rows)

    def search(self, queries, size, k):
        self.fetches.append(k)
        keys = self.keys[:size]
        true = np.square(queries[:, None] - keys).sum(axis=2)
        reach = np.linalg.norm(queries.astype(float), axis=1)[:, None] + np.linalg.norm(
            keys, axis=1
        )
        error = ((self.dim + 2) * FLOAT32_ROUNDOFF + self.roundoff) * reach**2
        # The nearest key looks as far as it can, and the others crowd in just ahead of it.
        nearest = true == true.min(axis=1, keepdims=True)
        hidden = np.where(nearest, true + error, np.inf).min(axis=1, keepdims=True)
        others = np.clip(hidden * (1 - 1e-6), true - error, true + error)
        reported = np.where(nearest, true + error, others).astype(np.float32)
        rows = np.argsort(reported, axis=1)[:, :k]
        return np.take_along_axis(reported, rows, 1), rows


class Spiteful(FlatBackend):
    def __init__(self, capacity, dim, *, roundoff=0.0, admitted=0.0):
        super().__init__(capacity, dim)
        self._device = SpitefulDevice(dim, roundoff, admitted)


def two_clusters(count, dim, spread):
    return normal(count, dim) * spread + np.where(np.arange(count) % 2, 1, -1)[:, None]


def test_the_worst_rounding_passes_the_conformance_suite():
    assert check_backend(Spiteful) == 1.0


@pytest.mark.parametrize("roundoff", [0.0, 2.0**-14, 2.0**-10])
@pytest.mark.parametrize("dim", [2, 64])
def test_results_are_exact_on_both_sides_of_the_bound(roundoff, dim):
    rounds = set()
    for spread in np.geomspace(1e-4, 30, 24):
        keys = two_clusters(400, dim, spread)
        index = filled(Spiteful, keys, roundoff=roundoff, admitted=roundoff)
        assert_exact(index, keys[:30], 3)
        rounds.add(len(index._device.fetches))
    assert rounds == {1, 2}


def test_tables_that_share_a_trip_are_each_scanned_searched_or_searched_again():
    options = {"backend": Spiteful}, {"backend": "kdtree"}
    memory, twin = (ecore.EpisodicMemory(400, 8, 5, k=3, **each) for each in options)
    tables = [
        two_clusters(400, 8, 1e-4),
        normal(2, 8),
        normal(400, 8),
        [],
        two_clusters(300, 8, 1e-4),
    ]
    for each in memory, twin:
        for action, keys in enumerate(tables):
            each.write(np.reshape(keys, (-1, 8)), np.arange(len(keys)), action)
    queries = np.concatenate([two_clusters(130, 8, 2e-4), normal(20, 8, seed=1) * 5])
    np.testing.assert_array_equal(memory.estimate(queries), twin.estimate(queries))
    fetches = [set(table._device.fetches) for table in memory._tables.backends]
    assert fetches == [{8, 64}, set(), {8}, set(), {8, 64}]


def test_queries_too_many_for_one_trip_take_several():
    memory, twin = (full_memory(name, 12, 3000, tables=3) for name in (Spiteful, "kdtree"))
    queries = normal(720, 3000)
    np.testing.assert_array_equal(memory.estimate(queries), twin.estimate(queries))


def test_the_spiteful_device_does_defeat_a_bound_that_is_too_small():
    keys = two_clusters(400, 8, 0.1)
    with pytest.raises(AssertionError):
        assert_exact(filled(Spiteful, keys, roundoff=2.0**-5), keys[:30], 3)


def test_offsets_and_outliers_need_no_second_fetch():
    keys = normal(2000, 16) + 1e4
    keys[::97] *= 1e8
    index = filled(Spiteful, keys)
    assert_exact(index, normal(50, 16, seed=1) + 1e4, 11)
    assert index._device.fetches == [16]


def test_the_centre_follows_drifting_keys():
    index = filled(Spiteful, normal(1000, 8))
    for step in range(40):
        index.set(np.arange(100) + step % 10 * 100, normal(100, 8, step) + 1e4)
        index._device.fetches.clear()
        assert_exact(index, normal(5, 8) + 1e4, 3)
    assert index._device.fetches == [8]
    assert index._device.written <= 1000 + 4000 + 2000


def test_a_removal_moves_one_row():
    index = filled(Spiteful, normal(1000, 8))
    assert_exact(index, normal(5, 8), 3)
    index.remove([10])
    assert_exact(index, normal(11, 8), 3)
    assert index._device.written == 1001


def test_sparse_slots_take_no_room_on_the_device():
    index = Spiteful(1_000_000, 2)
    index.set(np.arange(0, 1_000_000, 10_000), normal(100, 2))
    assert_exact(index, normal(5, 2), 3)
    assert len(index._device.keys) == 256


def test_an_interrupted_upload_is_repaired(monkeypatch):
    def interrupt(rows, keys, norms):
        raise KeyboardInterrupt

    index = filled(Spiteful, normal(500, 4))
    assert_exact(index, normal(5, 4), 3)
    index.remove(np.arange(50))
    with monkeypatch.context() as patch:
        patch.setattr(index._device, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            index.search(normal(5, 4), 3)
    assert_exact(index, normal(500, 4), 3)


@given(st.lists(st.dictionaries(st.integers(0, 19), st.booleans()), max_size=20))
def test_rows_stay_dense_and_every_moved_row_is_reported(batches):
    rows, mirror, model = RowMap(20), np.full((20, 2), -1), {}
    for version, batch in enumerate(batches):
        stored = [slot for slot, live in batch.items() if live]
        removed = [slot for slot, live in batch.items() if not live and model.pop(slot, None)]
        model.update({slot: (slot, version) for slot in stored})
        for row in rows.update(np.array(stored, np.int64), np.array(removed, np.int64)):
            mirror[row] = model[rows.slots[row]]
        assert sorted(map(tuple, mirror[: rows.size])) == sorted(model.values())


@pytest.mark.heavy
class TestLibraries:
    @pytest.mark.parametrize("library", ["faiss-cpu", "torch"])
    def test_norms_that_overflow_float32_are_scanned_exactly(self, library):
        pytest.importorskip(library.removesuffix("-cpu"))
        keys = np.sign(normal(40, 40_000)) * np.float32(1e17)
        assert_exact(filled(library, keys), keys[:3], 2)

    def test_faiss_multiplies_batches_and_gets_its_threshold_back(self, monkeypatch):
        faiss = pytest.importorskip("faiss")
        default, knn, seen = faiss.cvar.distance_compute_blas_threshold, faiss.knn_L2sqr, []

        def watched(*arguments):
            seen.append(faiss.cvar.distance_compute_blas_threshold)
            knn(*arguments)

        monkeypatch.setattr(faiss, "knn_L2sqr", watched)
        keys = np.random.default_rng(0).standard_normal((5000, 8), np.float32)
        index = filled("faiss-cpu", keys)
        for count in 1, 8:
            assert index.search(keys[:count], 3)[1][:, 0].tolist() == list(range(count))
        assert seen == [default, 1]
        assert faiss.cvar.distance_compute_blas_threshold == default

    def test_faiss_stays_exact_with_threads_and_after_a_fork(self):
        faiss = pytest.importorskip("faiss")
        before = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(2)
        keys = two_clusters(12_000, 16, 1e-4) * 100
        index = filled("faiss-cpu", keys)
        try:
            assert_exact(index, keys[0], 10)
            assert_passes_after_fork(lambda: assert_exact(index, keys[:40], 10))
        finally:
            faiss.omp_set_num_threads(before)

    def test_a_backend_first_made_after_a_fork_does_not_hang(self):
        pytest.importorskip("faiss")
        program = """
import os, signal, ecore, faiss, numpy as np
keys = np.random.default_rng(0).random((20_000, 16), np.float32)
faiss.omp_set_num_threads(2)
faiss.knn(keys[:8], keys, 3)
if os.fork():
    raise SystemExit(os.wait()[1])
signal.alarm(30)
index = ecore.backends.create("faiss-cpu", *keys.shape)
index.set(np.arange(len(keys)), keys)
assert index.search(keys[:8], 1)[1].ravel().tolist() == list(range(8))
print("searched")
"""
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == "searched\n"

    def test_torch_ignores_the_callers_modes(self):
        torch = pytest.importorskip("torch")
        keys = two_clusters(3000, 32, 0.05)
        with torch.inference_mode():
            index = filled("torch", keys, device="cpu")
            assert_exact(index, keys[:40], 5)
        index.set([0], keys[1])
        with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            assert_exact(index, keys[:40], 5)

    def test_torch_allows_for_a_lowered_matmul_precision(self):
        torch = pytest.importorskip("torch")
        index = filled("torch", two_clusters(3000, 32, 0.05), device="cpu")
        assert index._device.product_roundoff() == 0
        torch.set_float32_matmul_precision("medium")
        try:
            assert index._device.product_roundoff() == 2.0**-7
            assert_exact(index, two_clusters(40, 32, 0.05), 5)
        finally:
            torch.set_float32_matmul_precision("highest")

    @pytest.mark.parametrize("name", ["NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"])
    def test_torch_allows_for_tf32_that_the_environment_forces(self, monkeypatch, name):
        torch = pytest.importorskip("torch")
        device = filled("torch", normal(1, 2), device="cpu")._device
        monkeypatch.setenv(name, "1")
        assert device.product_roundoff() == 0
        device._where = torch.device("cuda")
        assert device.product_roundoff() == 2.0**-10

    def test_torch_merges_its_tiles(self):
        pytest.importorskip("torch")
        assert_exact(filled("torch", normal(16_390, 4), device="cpu"), normal(300, 4, seed=1), 9)

    def test_torch_refuses_a_bad_device(self):
        pytest.importorskip("torch")
        with pytest.raises(ValueError, match="device must name a torch device, got 'gpu'"):
            filled("torch", normal(1, 2), device="gpu")
        with pytest.raises(RuntimeError, match=r"cannot use the device 'cuda:99'.*To fix it"):
            filled("torch", normal(1, 2), device="cuda:99")
