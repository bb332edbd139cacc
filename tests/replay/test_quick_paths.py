"""A plain ring's quick ways to write and read give what the general ones do."""

import copy

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, Prioritized, ReplayBuffer
from tests.support.replay_model import same, tree_map

SAMPLERS = {
    "uniform": ecore.Uniform(),
    "seen": Prioritized(),
    "stored": Prioritized(alpha=0.7, epsilon=0.0, initial="max_stored"),
}


def assert_alike(quick, general):
    handles = general.handles()
    assert same(quick.handles(), handles)
    assert same(quick.handles(newest=7), handles[-7:])
    assert quick.num_cuts == general.num_cuts
    assert same(quick.episodes(), general.episodes())
    for n_step in 1, 3:
        assert same(*(x.get(handles, n_step=n_step, gamma=0.9) for x in (quick, general)))
    for channel in SAMPLERS:
        assert same(*(x.get_priorities(handles, channel=channel) for x in (quick, general)))
        assert same(*(x.sample(50, channel=channel) for x in (quick, general)))


@pytest.mark.parametrize(
    ("seed", "envs", "capacity", "widths"),
    [
        (0, 1, 9, [3]),
        (1, 5, 5, [16]),
        (2, 5, 3, [40]),
        (3, 7, 100, [70, 1, 9]),
        (4, 300, 1000, [200]),
        (5, 600, 2500, [5, 24]),
        (6, 1, 2, [4]),
        *((width, 11, 70, [width]) for width in (7, 8, 15, 17, 32, 33, 64, 65, 512, 513)),
    ],
)
def test_rows_written_in_runs_equal_rows_written_one_by_one(seed, envs, capacity, widths, tmp_path):
    rng = np.random.default_rng(seed)
    options = {"obs": tuple(Field(width, "uint8") for width in widths), "action": Field(2)}
    options |= {"extras": Field(widths[0], "uint8")}
    options |= {"num_envs": envs, "autoreset": "next_step", "sampler": SAMPLERS, "seed": 0}
    # A policy, such as snapshots, must hear of each row, so its buffer writes them one by one.
    quick, general = (ReplayBuffer(capacity, **options, snapshots=x) for x in (False, True))

    def observations(count):
        return tuple(rng.integers(256, size=(count, width), dtype=np.uint8) for width in widths)

    states, resetting = observations(envs), np.zeros(envs, bool)
    for t in range(40):
        ids = np.arange(envs) if t % 4 else rng.permutation(envs)[: 1 + envs // 2]
        obs, next_obs = tree_map(lambda x, ids=ids: x[ids], states), observations(len(ids))
        cut = (rng.random(len(ids)) < 0.01) & ~resetting[ids]
        obs[-1][cut, rng.integers(widths[-1])] += 1
        ends = (rng.random((2, len(ids))) < 0.02 * (t % 3)) & ~resetting[ids]
        reward = rng.random(len(ids)) * ~resetting[ids]
        step = obs, rng.random((len(ids), 2)), reward, next_obs, *ends
        given = {"env_ids": None if t % 4 else ids, "extras": observations(len(ids))[0]}
        given["priority"] = rng.integers(1, 4, len(ids)) / (t + 1) if t % 5 < 2 else None
        assert same(quick.add(*step, **given), general.add(*step, **given))
        resetting[ids] = ends.any(axis=0)
        for state, value in zip(states, next_obs, strict=True):
            state[ids] = value
        assert_alike(quick, general)
        if t % 13 < 2:
            quick.checkpoint(tmp_path)
            assert_alike(ecore.load(tmp_path), copy.deepcopy(general))


@pytest.mark.parametrize("width", [1, 4, 7, 8, 15, 16, 17, 32, 33, 100, 512, 513])
def test_a_change_in_any_one_byte_of_obs_cuts_the_episode(width, simd):
    buffer = ReplayBuffer(8, obs=Field(width, "uint8"), action=Field())
    zeros = np.zeros((width + 1, width), np.uint8)
    obs = np.eye(width + 1, width, -1, np.uint8)
    buffer.extend(obs, 0, np.zeros(width + 1), zeros, False)
    assert buffer.num_cuts == width


@pytest.mark.parametrize(("envs", "capacity"), [(1, 2), (1, 700), (3, 7), (3, 700), (300, 1000)])
def test_a_rollout_written_in_runs_equals_one_written_row_by_row(envs, capacity):
    rng, length = np.random.default_rng(0), 2000 // envs
    options = {"obs": Field(17), "action": Field(), "num_envs": envs, "autoreset": "disabled"}
    options |= {"sampler": SAMPLERS, "seed": 0}
    quick, general = (ReplayBuffer(capacity, **options, snapshots=x) for x in (False, True))
    states, rewards = rng.random((length + 1, envs, 17), np.float32), rng.random((length, envs))
    rollout = states[:-1], rewards, rewards, states[1:], rng.random((length, envs)) < 0.003
    assert same(quick.extend(*rollout), general.extend(*rollout))
    assert_alike(quick, general)


@pytest.mark.parametrize("capacity", [1, 5, 8])
def test_a_ring_lists_and_finds_the_handles_that_it_gave_out(capacity):
    buffer, given, stored = ReplayBuffer(capacity, obs=Field(), action=Field()), [], []
    for t in range(40):
        if t == 17:
            buffer.clear()
            stored = []
        buffer = copy.deepcopy(buffer) if t % 6 == 0 else buffer
        given.append(buffer.add(t, 0, t, t + 1, False))
        stored = [*stored, given[-1]][-capacity:]
        assert buffer.handles().tolist() == stored
        assert buffer.handles(newest=3).tolist() == stored[-3:]
        assert buffer.is_live(given).tolist() == [handle in stored for handle in given]
        assert buffer.get(stored, fields="obs")["obs"].tolist() == [*range(t + 1)][-len(stored) :]


@pytest.mark.parametrize("width", [1, 17, 300])
@pytest.mark.parametrize("fields", [None, ["reward"], ["next_obs"], ["handle"]])
def test_single_steps_are_read_alike_on_every_kind_of_cpu(width, fields, simd):
    rng = np.random.default_rng(0)
    states = rng.random((151, 3, width), np.float32)
    given = {"obs": states[:-1], "reward": states[1:, :, 0], "next_obs": states[1:]}
    buffer = ReplayBuffer(450, obs=Field((width,)), action=Field(), num_envs=3)
    given["handle"] = buffer.extend(given["obs"], 0, given["reward"], given["next_obs"], False)
    times, envs = np.divmod(rng.permutation(450), 3)
    batch = buffer.get(given["handle"][times, envs], fields=fields)
    for name in fields or given:
        assert same(batch[name], given[name][times, envs])


@pytest.mark.parametrize("count", [20, 17_000])
def test_large_outputs_start_on_a_cache_line(count):
    buffer = ReplayBuffer(2, obs=Frames((64, 64)), action=Field())
    buffer.add(np.ones((64, 64), np.uint8), 0, 0, np.ones((64, 64), np.uint8), False)
    obs = buffer.sample(count, fields="obs")["obs"]
    assert obs.ctypes.data % 64 == 0
    assert obs[-1].all()


def test_fields_that_are_passed_again_are_read_as_they_are_now():
    buffer = ReplayBuffer(4, obs=Field(), action=Field())
    handles, same_tuple, same_list = [buffer.add(0, 1, 2, 3, False)], ("obs",), ["obs"]
    for length, shape in (None, (1,)), (2, (1, 2)), (None, (1,)):
        assert buffer.get(handles, fields=same_tuple, length=length)["obs"].shape == shape
    assert list(buffer.get(handles, fields=same_list)) == ["obs"]
    same_list[0] = "reward"
    assert list(buffer.get(handles, fields=same_list)) == ["reward"]


@pytest.mark.parametrize("width", [1, 4, 7, 12, 16, 20, 100, 600])
def test_an_edit_of_one_value_skips_stale_handles_and_leaves_its_neighbours(width):
    rng, extras = np.random.default_rng(0), dict.fromkeys("abc", Field(width, "uint8"))
    buffer = ReplayBuffer(40, obs=Field(), action=Field(), extras=extras)
    model = {key: rng.integers(256, size=(50, width), dtype=np.uint8) for key in extras}
    zeros = np.zeros(50)
    handles = buffer.extend(zeros, 0, zeros, zeros, False, extras=model)
    chosen, new = rng.integers(50, size=60), rng.integers(256, size=(60, width), dtype=np.uint8)
    assert buffer.set_extras(handles[chosen], {"b": new}) == (chosen >= 10).sum()
    for step, value in zip(chosen, new, strict=True):
        model["b"][step] = value
    assert same(buffer.get(handles[10:])["extras"], tree_map(lambda x: x[10:], model))
