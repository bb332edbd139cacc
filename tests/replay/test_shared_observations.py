"""A plain observation is stored once, and large batches are the same on any number of threads."""

import pickle

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from tests.support.replay_model import same

WIDTH, STEPS = 1000, 600
STATE_BYTES = 4 * WIDTH


def rollout(steps, envs, seed=0):
    """Episodes of 50 steps, each from a state of its own."""
    rng = np.random.default_rng(seed)
    states = rng.random((steps + 1, envs, WIDTH), np.float32)
    ends = np.broadcast_to(np.arange(steps)[:, None] % 50 == 49, (steps, envs))
    next_obs = np.where(ends[..., None], -states[1:], states[1:])
    return states[:-1], 0, np.zeros((steps, envs)), next_obs, ends


def buffer_of_states(envs, **options):
    return ReplayBuffer(STEPS, obs=Field(WIDTH), action=Field((), int), num_envs=envs, **options)


@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.parametrize("options", [{}, {"demonstrations": ecore.Demonstrations()}], ids=len)
def test_a_step_takes_one_observation_through_laps_and_loading(envs, options):
    buffer = buffer_of_states(envs, **options)
    if options:
        buffer.extend(*rollout(50, envs), pinned=True)
    for lap in range(4):
        buffer.extend(*rollout(STEPS // envs, envs, lap))
        assert STEPS * STATE_BYTES < buffer.nbytes < 1.1 * STEPS * STATE_BYTES
    loaded = pickle.loads(pickle.dumps(buffer))
    assert loaded.nbytes <= buffer.nbytes
    assert same(loaded.get(loaded.handles()), buffer.get(buffer.handles()))


def test_admitted_episodes_share_their_observations():
    buffer = buffer_of_states(2, admission=ecore.WholeEpisodes())
    steps = rollout(STEPS // 2, 2)
    handles = buffer.extend(*steps)
    assert buffer.nbytes < 1.1 * STEPS * STATE_BYTES
    assert np.array_equal(buffer.get(handles.ravel())["next_obs"], steps[3].reshape(-1, WIDTH))


def test_a_step_keeps_its_next_obs_when_the_step_after_it_goes_in_any_order():
    eviction = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction(candidates=1)}
    buffer, expected, sizes = buffer_of_states(3, **eviction, seed=0), {}, []
    for lap in range(6):
        steps = rollout(STEPS // 3, 3, lap)
        expected |= zip(buffer.extend(*steps).ravel(), steps[3].reshape(-1, WIDTH), strict=True)
        outcomes = np.full((20, WIDTH), lap, np.float32)
        renewed = buffer.replace(buffer.eviction_candidates(20), 0, np.zeros(20), outcomes, False)
        expected |= zip(renewed, outcomes, strict=True)
        handles = buffer.handles()
        assert np.array_equal(buffer.get(handles)["next_obs"], [expected[h] for h in handles])
        sizes.append(buffer.nbytes)
    assert sizes[-1] < 1.05 * sizes[-2] < 1.8 * STEPS * STATE_BYTES


def test_observations_are_shared_only_where_every_bit_of_every_leaf_repeats():
    buffer = ReplayBuffer(9, obs=(Field(), Field((), "uint8")), action=Field())
    buffer.add((1.0, 1), 0, 0, (0.0, 2), False)
    buffer.add((-0.0, 2), 0, 0, (np.nan, 3), False)
    buffer.add((np.nan, 4), 0, 0, (5.0, 5), False)
    for one in (buffer, pickle.loads(pickle.dumps(buffer))):
        floats, whole = one.get(one.handles())["next_obs"]
        assert floats.tobytes() == np.float32([0.0, np.nan, 5.0]).tobytes()
        assert whole.tolist() == [2, 3, 5]


@pytest.mark.parametrize(
    "picture",
    [Field((40, 40, 4), "uint8"), Frames((40, 40, 4), stack=4, axis=2, compress=True)],
    ids=["plain", "frames"],
)
def test_large_batches_do_not_depend_on_the_number_of_threads(picture):
    frames = np.cumsum(np.random.default_rng(0).random((404, 40, 40)) < 0.02, axis=0, dtype="uint8")
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0)
    buffer = ReplayBuffer(400, obs=picture, action=Field((), int))
    handles = buffer.extend(stacks[:-1], 0, np.arange(400), stacks[1:], False)
    chosen = np.random.default_rng(1).integers(390, size=1001)
    for threads in (1, 2, 5):
        ecore.set_num_threads(threads)
        windows = buffer.get(handles[chosen], n_step=2, gamma=1)
        assert np.array_equal(windows["next_obs"], stacks[chosen + 2])
        assert np.array_equal(windows["reward"], 2 * chosen + 1)
        sequences = buffer.get(handles[chosen[:101]], length=9)
        assert np.array_equal(sequences["obs"], stacks[chosen[:101, None] + np.arange(9)])


def test_env_id_names_the_environment_of_pinned_and_unpinned_steps():
    buffer = buffer_of_states(3, demonstrations=ecore.Demonstrations())
    handles = [
        buffer.extend(*rollout(2, 2), env_ids=[2, 1], pinned=pinned) for pinned in (False, True)
    ]
    found = buffer.get(np.ravel(handles), fields="env_id")["env_id"]
    assert (found.dtype, found.tolist()) == (np.int32, [2, 1] * 4)
    assert buffer.get(handles[0][0, 0], length=3, fields="env_id")["env_id"].tolist() == [2, 2, 0]
