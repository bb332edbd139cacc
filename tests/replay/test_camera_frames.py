"""Frames in which most pixels change a little are stored small, and come back bit for bit."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from ecore._core import runtime
from ecore._persistent.state import MemorySource, whole_copy

PREFIX = "frames.obs.0."
BY_PRIORITY = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction(candidates=1)}

#: One frame's shape and dtype, the axis of its channels if it has any, and how frames are stacked.
CAMERAS = {
    "grey": ((40, 52), "uint8", None, 1, 0),
    "grey stack": ((1, 37, 41), "uint8", 0, 4, 0),
    "grey stack last": ((37, 41, 1), "uint8", 2, 4, 2),
    "colours last": ((33, 47, 3), "uint8", 2, 1, 0),
    "colours last stack": ((32, 32, 3), "uint8", 2, 3, 2),
    "colours first": ((3, 33, 47), "uint8", 0, 1, 0),
    "colours first stack": ((3, 32, 32), "uint8", 0, 3, 0),
    "four channels": ((30, 30, 4), "uint8", 2, 1, 0),
    "narrow": ((90, 7, 3), "uint8", 2, 1, 0),
    "depth": ((35, 45), "uint16", None, 1, 0),
    "depth stack": ((35, 45, 1), "uint16", 2, 2, 2),
}


def filmed(camera, count, pauses=False):
    """A declaration, and observations of a smooth world from a camera that wanders.

    With `pauses` it often stands still while one value changes, so that chains mix both codecs.
    """
    shape, dtype, channels, stack, axis = CAMERAS[camera]
    rng, places = np.random.default_rng(0), list(np.indices(shape))
    tint = 0 if channels is None else 30 * places.pop(channels)
    scale, (y, x), frames = 8 if dtype == "uint16" else 1, places, []
    for _ in range(count + stack - 1):
        if pauses and frames and rng.random() < 0.4:
            frames.append(frames[-1].copy())
            frames[-1].flat[rng.integers(frames[-1].size)] ^= 1
            continue
        y, x = y + rng.uniform(-1, 1), x + rng.uniform(-2, 2)
        light = 80 + 40 * np.sin(x / 9) + 30 * np.cos(y / 7) + tint
        frames.append((scale * light + rng.integers(2, size=shape)).astype(dtype))
    seen = np.array([np.concatenate(frames[i : i + stack], axis) for i in range(count)])
    return Frames(seen.shape[1:], dtype, stack=stack, axis=axis, compress=True), seen


def filled(spec, seen, capacity=None, **options):
    """Each step's action is the position of its obs in `seen`."""
    steps = len(seen) - 1
    buffer = ReplayBuffer(capacity or steps, obs=spec, action=Field((), "int64"), seed=0, **options)
    buffer.extend(seen[:-1], np.arange(steps), np.zeros(steps), seen[1:], False)
    return buffer


def arrays_of(buffer):
    return {name: whole_copy(array) for name, array in buffer._state().arrays.items()}


def shrinkage(buffer):
    """Raw size over that of the saved frames, which leaves out a small buffer's fixed costs."""
    arrays = arrays_of(buffer)
    stored = sum(arrays[PREFIX + name].nbytes for name in ("whole", "patches", "pieces"))
    return len(buffer) * arrays[PREFIX + "whole"].shape[1] / stored


def longest_chain(buffer):
    bases = arrays_of(buffer)[PREFIX + "patches"][:, 0].astype(np.int64)
    depth, frontier = 1, bases
    while len(frontier := bases[frontier[frontier >= 2**31] - 2**31]):
        depth += 1
    return depth


def assert_exact(buffer, seen):
    batch = buffer.sample(64)
    np.testing.assert_array_equal(batch["obs"], seen[batch["action"]])
    np.testing.assert_array_equal(batch["next_obs"], seen[batch["action"] + batch["steps"]])
    batch = buffer.sample_sequences(5, 21)
    valid, steps = batch["valid"], batch["action"][batch["valid"]]
    np.testing.assert_array_equal(batch["obs"][valid], seen[steps])
    np.testing.assert_array_equal(batch["next_obs"][valid], seen[steps + 1])
    assert not batch["obs"][~valid].any()


@pytest.mark.parametrize("options", [{"n_step": 2, "gamma": 1}, BY_PRIORITY], ids=["oldest", "any"])
@pytest.mark.parametrize("camera", CAMERAS)
def test_chains_of_both_codecs_are_exact(camera, options):
    spec, seen = filmed(camera, 150, pauses=True)
    buffer = filled(spec, seen, 60, **options)
    bases, _, codecs = arrays_of(buffer)[PREFIX + "patches"].T
    assert set(codecs[bases > 0]) == {0, 1}
    for same in (buffer, copy.deepcopy(buffer)):
        assert_exact(same, seen)


@pytest.mark.parametrize("camera", CAMERAS)
def test_a_moving_camera_takes_under_half_of_its_raw_size(camera):
    assert shrinkage(filled(*filmed(camera, 100))) > 2


@pytest.mark.parametrize("step", [(0, 7), (0, -2), (5, 0), (-12, 0), (1, -1)])
def test_scrolling_over_a_texture_stores_little_more_than_what_is_new(step):
    world = np.random.default_rng(0).integers(64, size=(96, 96, 3), dtype=np.uint8)
    seen = np.array([np.roll(world, np.multiply(step, t), (0, 1)) for t in range(40)])
    buffer = filled(Frames(world.shape, compress=True), seen)
    assert_exact(buffer, seen)
    assert shrinkage(buffer) > 2


def test_a_quiet_scene_keeps_the_faster_codec():
    spec, seen = filmed("colours last", 100)
    seen[:, 2:] = seen[0, 2:]
    bases, _, codecs = arrays_of(filled(spec, seen))[PREFIX + "patches"].T
    assert len(bases) > 90
    assert not codecs.any()


@pytest.mark.parametrize(("moves", "longest"), [(True, 2), (False, 8)])
def test_chains_stay_short_and_shortest_where_each_link_takes_a_pass(moves, longest):
    spec, seen = filmed("grey", 200)
    if not moves:
        seen = np.stack([seen[0]] * 200)
        seen.reshape(200, -1)[:, 0] = np.arange(200)
    assert longest_chain(filled(spec, seen)) == longest


def test_a_chain_of_residuals_grows_while_it_is_under_half_a_frame():
    """Each frame is the last plus 1, so all patches are tiny, and none is smaller than its head."""
    seen = np.full((40, 64, 64), np.arange(1, 41).reshape(-1, 1, 1), np.uint8)
    buffer = filled(Frames((64, 64), compress=True), seen)
    assert arrays_of(buffer)[PREFIX + "patches"][:, 2].all()
    assert longest_chain(buffer) == 8


@pytest.mark.parametrize("camera", ["grey", "depth", "colours last", "colours first", "narrow"])
def test_every_simd_level_stores_the_same_bytes(camera, simd):
    spec, seen = filmed(camera, 40, pauses=True)
    buffer = filled(spec, seen)
    assert_exact(buffer, seen)
    runtime.set_simd_level("scalar")
    pieces, plain = (arrays_of(each)[PREFIX + "pieces"] for each in (buffer, filled(spec, seen)))
    np.testing.assert_array_equal(pieces, plain)


@pytest.mark.parametrize("options", [{}, BY_PRIORITY], ids=["oldest", "any"])
def test_memory_stays_flat_under_churn(options):
    spec, seen = filmed("grey", 301, pauses=True)
    buffer, sizes = filled(spec, seen, 1000, **options), []
    # Under random eviction, the bases that outlive their steps take some turnovers to level off.
    for _ in range(60):
        buffer.extend(seen[:-1], np.arange(300), np.zeros(300), seen[1:], False)
        sizes.append(buffer.nbytes)
    assert sizes[-1] < 1.15 * sizes[29]
    assert sizes[-1] < 1000 * seen[0].nbytes
    assert_exact(buffer, seen)


def test_a_reloaded_buffer_stores_the_same_bytes_as_its_twin():
    spec, seen = filmed("colours first stack", 200, pauses=True)
    straight, resumed = (filled(spec, seen[:2], 40, **BY_PRIORITY) for _ in range(2))
    for t in range(1, 199):
        for buffer in (straight, resumed):
            buffer.add(seen[t], t, 0.0, seen[t + 1], False)
        if t % 13 == 0:
            resumed = copy.deepcopy(resumed)
    np.testing.assert_equal(arrays_of(resumed), arrays_of(straight))


def test_threads_decode_the_same_batch():
    spec, seen = filmed("colours last stack", 120, pauses=True)
    buffer, before = filled(spec, seen), ecore.get_num_threads()
    ecore.set_num_threads(3)
    try:
        batch = buffer.sample_sequences(24, 30, full=True)
    finally:
        ecore.set_num_threads(before)
    np.testing.assert_array_equal(batch["obs"], seen[batch["action"]])
    np.testing.assert_array_equal(batch["next_obs"], seen[batch["action"] + 1])


@pytest.mark.parametrize("camera", ["grey", "depth", "colours last", "colours first"])
def test_the_example_s_decoders_read_saved_frames(camera):
    spec, seen = filmed(camera, 12, pauses=True)
    arrays = arrays_of(filled(spec, seen))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/decode_frames.py"))
    frames = example["SavedFrames"](arrays)
    assert b"".join(frames[id_] for (id_,) in arrays["steps.obs.0"]) == seen[:-1].tobytes()


@pytest.mark.parametrize(
    ("word", "value"),
    [
        pytest.param(0, 4, id="unknown pixels"),
        pytest.param(0, 0, id="other pixels"),
        pytest.param(1, 31, id="a group above itself"),
        pytest.param(1, 2**32 - 1, id="a row above the frame"),
        pytest.param(2, 0, id="a group that repeats itself"),
        pytest.param(4, 0, id="no codes"),
        pytest.param(4, 2**32 - 1, id="codes beyond the record"),
        pytest.param(5, 0xFFFFFFFA, id="a first group with a row above"),
    ],
)
def test_damaged_residuals_are_refused(word, value):
    buffer = filled(*filmed("colours last", 5))
    arrays = arrays_of(buffer)
    arrays[PREFIX + "pieces"].reshape(-1)[:24].view("<u4")[word] = value
    with pytest.raises(ecore.CheckpointError, match="residuals do not describe its frame"):
        ReplayBuffer._restore(MemorySource(buffer._state().config, arrays))


def test_an_unknown_codec_is_refused():
    buffer = filled(*filmed("grey", 5))
    arrays = arrays_of(buffer)
    arrays[PREFIX + "patches"][0, 2] = 2
    with pytest.raises(ecore.CheckpointError, match="unknown codec"):
        ReplayBuffer._restore(MemorySource(buffer._state().config, arrays))


@pytest.mark.parametrize("error", [1, 2, 4])
def test_rounding_first_bounds_the_error_and_saves_memory(error):
    spec, seen = filmed("colours last", 100)
    seen[0].flat[:256] = range(256)
    step = 2 * error + 1
    buffer = filled(spec, np.rint(seen / step).astype(np.uint8))
    restored = buffer.get(buffer.handles())["obs"] * step
    assert np.abs(restored.astype(int) - seen[:-1]).max() == error
    assert shrinkage(buffer) > 1.1 * shrinkage(filled(spec, seen))
