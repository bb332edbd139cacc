"""Loading asks for callbacks by name, and trusts nothing in the state it is given."""

import json
import math
import pickle

import numpy as np
import pytest

import ecore
from ecore import Field, Prioritized, ReplayBuffer
from tests.support.replay_driver import Player
from tests.support.replay_model import same
from tests.support.replay_options import CALLBACKS, goal_reward, options_for, pick

pytestmark = pytest.mark.filterwarnings("ignore:.*did not follow the step before")

GOALS = {"achieved_goal": Field(3), "desired_goal": Field(3)}


def reload(buffer, change):
    rebuild, (kind, version, text, arrays, *others), _ = buffer.__reduce__()
    config = json.loads(text)
    change(config, arrays)
    return rebuild(kind, version, json.dumps(config), arrays, *others)


def put(name, index, value):
    return lambda config, arrays: arrays[name].__setitem__(index, value)


def recycling_buffer():
    buffer = ReplayBuffer(
        6,
        obs=ecore.Frames((2,), stack=2),
        action=Field(),
        sampler=Prioritized(),
        num_envs=2,
        durations=True,
        snapshots=True,
        eviction=ecore.PrioritizedEviction(),
    )
    for t in range(3):
        stacks = [[t, t + 1]] * 2, [[t + 1, t + 2]] * 2
        buffer.add(stacks[0], 0, [1, 1], stacks[1], False, snapshot=[b"one", b"two"])
    return buffer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("steps.next", 0, 6), "link is out of range"),
        (put("steps.next", 2, 0), "newer step"),
        (put("steps.next", 0, 0), "newer step"),
        (put("steps.next", 0, 4), "two links"),
        (put("steps.next", 0, 3), "two streams"),
        (put("steps.stream", 0, 2), "stream is out of range"),
        (put("steps.serial", 5, 99), "serial is out of range"),
        (put("steps.flags", 0, 16), "unknown flags"),
        (put("steps.flags", 0, 8), "pinned flag"),
        (put("steps.flags", 0, 1), "goes on after its end"),
        (put("steps.flags", 5, 1), "open episode has ended"),
        (put("steps.reward", 0, math.nan), "reward is not finite"),
        (put("steps.duration.0", 0, -1), "duration"),
        (put("steps.obs.0", 0, 10**6), "frame"),
        (put("streams.last", 0, 6), "newest step"),
        (put("streams.last", 0, 5), "newest step"),
        (put("streams.next_row", 0, 1), "stream's state"),
        (put("channel.0.priority", 0, math.nan), "priority is out of range"),
        (put("channel.0.mass", 0, 0), "mass is out of range"),
        (put("channel.0.mass", 0, 1e308), "mass is out of range"),
        (put("snapshots.size", 0, 2**62), "do not add up"),
        (put("snapshots.size", slice(2), [-1, 7]), "do not add up"),
        (put("random", slice(None), 0), "all zeros"),
        (lambda c, a: c["counters"].update(cursor=6), "cursor"),
        (lambda c, a: c["counters"].update(inserts=-1), "inserts"),
        (lambda c, a: c["counters"].update(max_seen=[1e308]), "greatest priority"),
        (lambda c, a: c.update(capacity=5), "more steps than the capacity"),
        (lambda c, a: c.update(num_envs=10**6), "streams.clock"),
        (lambda c, a: c.update(action={"Field": {"shape": [10**6]}}), "steps.action.0"),
        (lambda c, a: c.update(sampler={"eval": {}}), "eval"),
        (lambda c, a: c.update(sampler={"function": "exec"}), "exec"),
        (lambda c, a: a.pop("steps.generation"), "missing"),
    ],
)
def test_impossible_contents_are_named(change, message):
    with pytest.raises(ecore.CheckpointError, match=message):
        reload(recycling_buffer(), change)


def energy_buffer(**options):
    sampler = ecore.EpisodePrioritized(ecore.TrajectoryEnergy(clip=math.inf))
    buffer = ReplayBuffer(9, obs=GOALS, action=Field(), sampler=sampler, **options)
    for t in range(5):
        before, after = (dict.fromkeys(GOALS, (s, s, s)) for s in (t, t + 1))
        buffer.add(before, 0, 0, after, t == 2)
    return buffer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("steps.episode", 0, 3), "label is out of range"),
        (put("steps.score.0", 0, -1), "score"),
        (put("waiting.stream", 0, 1), "stream is out of range"),
        (put("waiting.flags", 0, 0), "follows no open episode"),
    ],
)
def test_impossible_episodes_are_named(change, message):
    with pytest.raises(ecore.CheckpointError, match=message):
        reload(energy_buffer(), change)


def test_load_asks_for_callbacks_by_name_but_keeps_built_in_scores(tmp_path):
    buffer = energy_buffer(hindsight=ecore.Hindsight(goal_reward))
    buffer.reseed(0)
    buffer.save(path := tmp_path / "buffer.npz")
    with pytest.raises(TypeError, match="compute_reward="):
        ecore.load(path)
    with pytest.raises((TypeError, ValueError), match="no function for admit"):
        ecore.load(path, compute_reward=goal_reward, admit=CALLBACKS["admit"])
    loaded = ecore.load(path, compute_reward=goal_reward)
    assert (loaded.sampler, loaded.num_waiting) == (buffer.sampler, 2)
    assert same(loaded.sample(20), buffer.sample(20))


def test_every_option_survives():
    options = {
        "obs": {"z": (Field((0, 2), "float16"), {}), "a": ecore.Frames((2, 4), stack=2, axis=-1)},
        "action": (),
        "sampler": {"z": Prioritized(beta=ecore.LinearSchedule(0.4, 1, 9)), "a": ecore.Uniform()},
        "insert_limit": ecore.InsertLimit(2, timeout=math.inf),
    }
    buffer = ReplayBuffer(3, **options)
    assert repr(pickle.loads(pickle.dumps(buffer))) == repr(buffer)


@pytest.mark.parametrize(
    "features",
    [
        {"channels", "frames", "vector", "demonstrations", "eviction", "snapshots", "n-step"},
        {"hindsight", "episode priorities", "priorities", "durations", "vector", "demonstrations"},
    ],
    ids=["recycling", "episodes"],
)
def test_a_state_with_any_number_changed_is_refused_or_safe_to_use(features):
    rng = np.random.default_rng(0)
    player = Player(options_for(features, rng) | {"capacity": 12}, 0)
    for _ in range(15):
        player.extend()

    def mutate(config, arrays):
        array = arrays[rng.choice([name for name in arrays if arrays[name].size])].reshape(-1)
        value = pick(rng, 0, 1, 2, 4, 11, 12, -1, rng.choice(array))
        array[rng.integers(array.size)] = np.array(value).astype(array.dtype)

    refused = 0
    for _ in range(150):
        try:
            buffer = reload(player.buffer, mutate)
        except ecore.CheckpointError:
            refused += 1
            continue
        rows = buffer.get(buffer.handles(), length=4, burn_in=4, cross_episodes=True)
        assert rows["valid"][:, 4].all()
        assert buffer.episodes()["length"].sum() == len(buffer)
        for _ in range(4):
            steps = [player.new_step() for _ in range(4)]
            buffer.extend(**player.arguments(steps, (4,)), env_ids=0)
    assert 10 < refused < 140
