"""Frames are stored once, compressed or not, and come back bit for bit."""

import copy
import pickle

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from ecore._persistent.state import MemorySource, whole_copy

LAYOUTS = [
    ((4, 20, 20), "uint8", 4, 0),
    ((20, 20, 4), "uint8", 4, -1),
    ((9, 12, 12), "uint8", 3, 0),
    ((12, 12, 9), "uint8", 3, 2),
    ((6, 10, 7), "float32", 5, 1),
    ((12, 12, 2), "float64", 2, -1),
    ((30, 30), "bool", 1, 0),
    ((24, 50), "int16", 24, 0),
    ((3,), "float16", 3, 0),
]


def noise(rng, shape, dtype):
    """Random bits, so floats include NaNs of many kinds, infinities and both zeros."""
    dtype = np.dtype(dtype)
    bits = rng.integers(2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype="u1")
    return bits.view(dtype)[..., 0]


def play(spec, seed, *, changes=2, episode=25):
    """Endless steps in which a few items change, padded by zeros and repeats in turn."""
    rng = np.random.default_rng(seed)
    shape = list(spec.shape)
    shape[spec.axis] //= spec.stack
    frame, zeros = noise(rng, shape, spec.dtype), False
    while True:
        zeros = not zeros
        frames = [np.zeros_like(frame) if zeros else frame] * (spec.stack - 1) + [frame]
        for remaining in reversed(range(rng.integers(1, 2 * episode))):
            obs, frame = np.concatenate(frames, spec.axis), frame.copy()
            frame.flat[rng.integers(frame.size, size=changes)] = noise(rng, (changes,), spec.dtype)
            frames = [*frames[1:], frame]
            yield obs, 0, 0.0, np.concatenate(frames, spec.axis), remaining == 0


def make(capacity, spec, **options):
    return ReplayBuffer(capacity, obs=spec, action=Field((), "int64"), seed=0, **options)


def fill(buffer, steps, count):
    """Returns the steps added, by handle."""
    return {buffer.add(*step): step for _, step in zip(range(count), steps, strict=False)}


def assert_exact(batch, added):
    for key, position in (("obs", 0), ("next_obs", 3)):
        expected = np.stack([added[handle][position] for handle in batch["handle"]])
        assert (batch[key].shape, batch[key].dtype) == (expected.shape, expected.dtype)
        assert batch[key].tobytes() == expected.tobytes()


BY_PRIORITY = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction(candidates=1)}


@pytest.mark.parametrize("options", [{}, BY_PRIORITY], ids=["oldest", "any"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("shape", "dtype", "stack", "axis"), LAYOUTS)
def test_what_is_added_is_what_is_sampled(shape, dtype, stack, axis, compress, options):
    spec = Frames(shape, dtype, stack=stack, axis=axis, compress=compress)
    buffer = make(50, spec, **options)
    added = fill(buffer, play(spec, 0), 300)
    for same in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert_exact(same.get(same.handles()), added)
        assert_exact(same.sample(64), added)


def test_observations_that_share_nothing_are_exact():
    spec, rng = Frames((4, 16, 16), stack=4, compress=True), np.random.default_rng(0)
    steps = (
        (noise(rng, spec.shape, "u1"), 0, 0.0, noise(rng, spec.shape, "u1"), 0) for _ in range(99)
    )
    buffer = make(7, spec)
    added = fill(buffer, steps, 99)
    assert_exact(buffer.get(buffer.handles()), added)


def test_changes_far_apart_in_a_large_frame():
    spec = Frames((400, 400, 3), compress=True)
    buffer = make(20, spec)
    added = fill(buffer, play(spec, 0, changes=1), 20)
    assert_exact(buffer.get(buffer.handles()), added)
    assert buffer.nbytes < 20 * 480_000 * 0.6


def bytes_per_step(spec, changes):
    buffer, steps = make(1500, spec), play(spec, 0, changes=changes, episode=200)
    fill(buffer, steps, 100)
    before = buffer.nbytes
    fill(buffer, steps, 1400)
    return (buffer.nbytes - before) / 1400


@pytest.mark.parametrize(("shape", "axis"), [((4, 64, 64), 0), ((64, 64, 4), 2)])
def test_each_frame_is_stored_once_and_compression_shrinks_it(shape, axis):
    assert 4000 < bytes_per_step(Frames(shape, stack=4, axis=axis), 8) < 4096 + 200
    assert bytes_per_step(Frames(shape, stack=4, axis=axis, compress=True), 8) < 4096 / 6


@pytest.mark.parametrize("changes", [150, 300, 5000])
def test_compression_never_costs_more_than_five_percent(changes):
    raw, packed = (Frames((2, 40, 40), stack=2, compress=compress) for compress in (False, True))
    assert bytes_per_step(packed, changes) <= 1.05 * bytes_per_step(raw, changes)


@pytest.mark.parametrize("options", [{}, BY_PRIORITY], ids=["oldest", "any"])
def test_memory_stays_flat_and_clear_gives_it_back(options):
    spec = Frames((2, 32, 32), stack=2, compress=True)
    buffer, steps = make(100, spec, **options), play(spec, 0, changes=8)
    empty = buffer.nbytes
    fill(buffer, steps, 3000)
    settled = buffer.nbytes
    fill(buffer, steps, 4000)
    assert buffer.nbytes < 1.1 * settled
    buffer.clear()
    assert buffer.nbytes == empty
    added = fill(buffer, steps, 10)
    assert_exact(buffer.get(buffer.handles()), added)


def arrays_of(buffer):
    return {name: whole_copy(array) for name, array in buffer._state().arrays.items()}


def test_a_reloaded_buffer_stores_the_same_bytes_as_its_twin(tmp_path):
    spec = Frames((4, 24, 24), stack=4, compress=True)
    straight, resumed = make(60, spec, **BY_PRIORITY), make(60, spec, **BY_PRIORITY)
    steps, rng = play(spec, 0, changes=4), np.random.default_rng(0)
    for _ in range(12):
        for step in fill(straight, steps, rng.integers(60)).values():
            resumed.add(*step)
        resumed.save(tmp_path / "frames")
        resumed = ecore.load(tmp_path / "frames")
    np.testing.assert_equal(arrays_of(resumed), arrays_of(straight))


def test_patches_stream_across_chunks():
    spec = Frames((64, 64), compress=True)
    buffer = make(3000, spec)
    added = fill(buffer, play(spec, 0, changes=60), 3000)
    assert frame_array(arrays_of(buffer), "pieces").nbytes > 1 << 20
    assert_exact(copy.deepcopy(buffer).get(buffer.handles()), added)


def frame_name(arrays, suffix):
    prefix = next(name for name in arrays if name.endswith("pieces")).removesuffix("pieces")
    return prefix + suffix


def frame_array(arrays, suffix):
    return arrays[frame_name(arrays, suffix)]


def with_item(index, value):
    def change(array):
        array[index] = value
        return array

    return change


@pytest.mark.parametrize(
    ("suffix", "change", "problem"),
    [
        ("pieces", with_item(np.s_[0, :2], 255), "outside its frame"),
        ("pieces", lambda pieces: pieces[:-1], "past their pieces"),
        ("pieces", lambda pieces: np.concatenate([pieces, pieces[:1]]), "no frame patch uses"),
        ("patches", with_item((0, 0), 2**31), "circular"),
        ("patches", with_item((0, 0), 2**31 - 1), "no stored frame"),
        ("patches", with_item((0, 0), 2**32 - 1), "no stored frame"),
        ("patches", with_item((0, 0), 0), "lacks its base"),
        ("patches", with_item((0, 1), 2**32 - 1), "larger than a frame"),
        ("whole", lambda whole: whole[:0], "no stored frame"),
        ("whole", lambda whole: whole[:, 1:], "must have shape"),
        ("whole", lambda whole: np.tile(whole, (2000, 1)), "more frames than"),
        ("streams", with_item((0, -1), 12345), "no stored frame"),
    ],
)
def test_impossible_frames_are_refused(suffix, change, problem):
    spec = Frames((2, 24, 24), stack=2, compress=True)
    buffer = make(30, spec)
    fill(buffer, play(spec, 0), 20)
    arrays = arrays_of(buffer)
    arrays[frame_name(arrays, suffix)] = change(frame_array(arrays, suffix))
    with pytest.raises(ecore.CheckpointError, match=problem):
        ReplayBuffer._restore(MemorySource(buffer._state().config, arrays))


def test_a_large_batch_s_memory_is_reused_only_once_every_view_of_it_is_gone():
    spec = Frames((4, 32, 32), stack=4)
    buffer = make(100, spec)
    fill(buffer, play(spec, 0), 100)
    view = buffer.sample(64, fields=("obs",))["obs"][3:5]
    address, expected = view.ctypes.data, view.copy()
    for _ in range(50):
        assert not np.shares_memory(buffer.sample(64)["obs"], view)
    np.testing.assert_array_equal(view, expected)
    del view
    assert buffer.sample(64, fields=("obs",))["obs"][3:5].ctypes.data == address


def test_a_recycled_batch_can_be_frozen_and_thawed():
    spec = Frames((4, 32, 32), stack=4)
    buffer = make(10, spec)
    fill(buffer, play(spec, 0), 10)
    obs = buffer.sample(64)["obs"]
    obs.flags.writeable = False
    obs.flags.writeable = True
    obs[:] = 7
    assert (obs == 7).all()
