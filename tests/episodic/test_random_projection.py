import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ecore
from ecore._persistent import _restore
from ecore._persistent.state import MemorySource


def frames(count, shape=(84, 84), seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def signs_of(project):
    """The ±1 matrix, (inputs, dim), read as the file format describes it."""
    bits = np.unpackbits(project._state().arrays["signs"].T, axis=1, bitorder="little")
    return 2 * bits[:, : project.dim].astype(np.int64) - 1


@pytest.mark.parametrize("inputs", [1, 31, 32, 33, 257, 2048, 2049, 7056])
@pytest.mark.parametrize("dim", [1, 4, 9, 64])
def test_bytes_give_the_exact_matrix_product(simd, inputs, dim):
    project = ecore.RandomProjection(inputs, dim, seed=inputs)
    rows = np.concatenate([frames(3, (inputs,)), np.full((1, inputs), 255, np.uint8)])
    expected = (rows @ signs_of(project) * (1 / np.sqrt(dim))).astype(np.float32)
    for dtype in (np.uint8, np.int64, np.float16, np.float32, np.float64):
        np.testing.assert_array_equal(project(rows.astype(dtype)), expected)


def test_the_largest_sums_do_not_overflow(simd):
    signs = np.full((1, 100_000), 255, np.uint8)
    source = MemorySource({"input_shape": [100_000], "dim": 1}, {"signs": signs})
    assert _restore("RandomProjection", source, {})(signs[0]) == [25_500_000]


@given(st.integers(1, 70), st.integers(1, 20), st.integers(0, 2**32))
def test_floats_give_the_matrix_product(inputs, dim, seed):
    project = ecore.RandomProjection((inputs,), dim, seed=seed)
    rows = np.random.default_rng(seed).normal(size=(5, inputs))
    expected = rows @ signs_of(project) / np.sqrt(dim)
    np.testing.assert_allclose(project(rows), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1 / 255)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_frame_gives_the_same_bits_in_any_batch(simd, threads, scale):
    project = ecore.RandomProjection((84, 84), 64)
    batch = frames(70) * scale
    alone = np.stack([project(frame) for frame in batch])
    ecore.set_num_threads(threads)
    assert project(batch).tobytes() == alone.tobytes()
    assert project(batch[::-3]).tobytes() == alone[::-3].tobytes()


def test_a_batch_of_several_chunks_is_projected_whole():
    project = ecore.RandomProjection((84, 84), 512)
    batch = frames(160)
    np.testing.assert_array_equal(project(batch), [project(frame) for frame in batch])


def test_distances_are_kept_on_average():
    a, b = frames(2).astype(float)
    b[2:] = a[2:]
    ratios = [
        np.sum((project(a) - project(b)) ** 2) / np.sum((a - b) ** 2)
        for project in (ecore.RandomProjection((84, 84), 64, seed=seed) for seed in range(200))
    ]
    assert np.mean(ratios) == pytest.approx(1, abs=0.04)
    assert np.std(ratios) == pytest.approx(np.sqrt(2 / 64), rel=0.2)


def test_a_seed_gives_the_same_weights_in_every_version():
    assert ecore.RandomProjection(5, 4)([1, 2, 4, 8, 16]).tolist() == [-12.5, -11.5, -9.5, -13.5]
    first, second = (ecore.RandomProjection(99, 8, seed=None) for _ in range(2))
    assert not np.array_equal(signs_of(first), signs_of(second))


def test_shapes_follow_the_input():
    project = ecore.RandomProjection((3, 2), 5)
    assert project(np.ones((3, 2))).shape == (5,)
    assert project(np.ones((1, 3, 2))).shape == (1, 5)
    assert project(np.ones((4, 1, 3, 2))).shape == (4, 5)
    assert project(np.ones((0, 3, 2))).shape == (0, 5)
    assert project([[1, 2], [3, 4], [5, 6]]).dtype == np.float32


@pytest.mark.parametrize(
    "observations", [np.ones(6), np.ones((2, 3)), np.full((3, 2), 1e300), [[1, np.nan]] * 3]
)
def test_bad_observations_are_refused(observations):
    with pytest.raises(ValueError, match="observations must"):
        ecore.RandomProjection((3, 2), 64)(observations)


@pytest.mark.parametrize(
    ("shape", "dim", "message"),
    [((3, 0), 4, "input_shape"), (2.5, 4, "input_shape"), (3, 0, "dim"), (10**9, 10**9, "GB")],
)
def test_bad_options_are_refused(shape, dim, message):
    with pytest.raises(ValueError, match=message):
        ecore.RandomProjection(shape, dim)


def test_copies_keep_the_weights():
    project = ecore.RandomProjection((84, 84), 12, seed=None)
    for twin in (pickle.loads(pickle.dumps(project)), copy.deepcopy(project)):
        np.testing.assert_array_equal(twin(frames(2)), project(frames(2)))


@pytest.mark.parametrize("change", [{"dim": 9}, {"dim": 2**60}, {"input_shape": [7]}, {"dim": "8"}])
def test_a_config_that_does_not_fit_the_weights_is_refused(change):
    state = ecore.RandomProjection(6, 8)._state()
    with pytest.raises(ecore.CheckpointError):
        _restore("RandomProjection", MemorySource(state.config | change, state.arrays), {})


@pytest.mark.parametrize("dim", [3, 40, 73])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_summed_in_order_so_that_stored_keys_still_match(simd, dim, dtype):
    project, rng = ecore.RandomProjection(600, dim), np.random.default_rng(0)
    rows = rng.normal(size=(11, 600)).astype(dtype)
    rows[:, [5, 400]] = 1e13  # Where these cancel, the rounding on the way shows.
    sums = np.cumsum(rows[:, :, None].astype(np.float64) * signs_of(project), axis=1)[:, -1]
    assert project(rows).tobytes() == (sums * (1 / np.sqrt(dim))).astype(np.float32).tobytes()
