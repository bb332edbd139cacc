"""Text and Ragged fields. The slow model plays them with every option, in test_against_model.py."""

import copy
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import ecore
from ecore import Field, Ragged, ReplayBuffer, Text
from ecore._info import describe
from ecore._persistent.archive import write_archive
from ecore._persistent.state import State
from tests.support.specimens import WORDS_AND_POINTS, assert_identical, words_and_points

TEXTS = ["", "\0", "a\0\0", " é\n", "\ud83d\ude00", "\udc80", "😀" * 70_000]


def of_texts(capacity=100, **options):
    return ReplayBuffer(capacity, obs=Text(), action=Field(), **options)


def everything(buffer):
    batch = buffer.get(buffer.handles())
    return {key: part for key, part in batch.items() if key != "handle"}


def walk(buffer, start, stop):
    states = np.arange(start, stop + 1) // 2 % 7
    obs, next_obs = words_and_points(states[:-1]), words_and_points(states[1:])
    buffer.extend(obs, 0, np.zeros(stop - start), next_obs, False)
    return buffer


def test_text_comes_back_exactly_also_from_a_file(tmp_path):
    buffer = ReplayBuffer(10, obs=Text(), action=Text())
    buffer.extend(TEXTS, TEXTS[::-1], np.zeros(7), TEXTS[::-1], True)
    buffer.save(tmp_path / "file")
    for steps in everything(buffer), everything(ecore.load(tmp_path / "file")):
        assert steps["obs"].tolist() == TEXTS
        assert steps["action"].tolist() == steps["next_obs"].tolist() == TEXTS[::-1]


def test_a_repeated_value_is_stored_once_also_after_loading_and_relabelling(tmp_path):
    buffer, text = of_texts(extras=Text()), "x" * 1_000_000
    handles = [buffer.add(text, 0, 0, text, False, extras=text) for _ in range(100)]
    buffer.set_extras(handles, "y" * 1_000_000)
    buffer.save(tmp_path / "file")
    assert buffer.nbytes < 7e6
    assert ecore.load(tmp_path / "file").nbytes < 2.2e6
    assert set(everything(buffer)["extras"]) == {"y" * 1_000_000}


@pytest.mark.parametrize("by_priority", [False, True])
@pytest.mark.parametrize("grows", [False, True])
def test_the_room_of_evicted_values_is_reused_whatever_their_sizes(by_priority, grows):
    options = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction()}
    buffer = ReplayBuffer(1000, obs=Field(), action=Ragged(), **options if by_priority else {})
    rng, zeros = np.random.default_rng(0), np.zeros(500)
    for turn in range(20):
        lengths = rng.integers(100 * (turn + 1 if grows else 20), size=500)
        rows = Ragged.Rows(rng.random(lengths.sum(), np.float32), lengths)
        priority = turn + 2 * rng.random(500) if by_priority else None
        buffer.extend(zeros, rows, zeros, zeros, False, priority=priority)
    assert buffer.nbytes < 1.25 * everything(buffer)["action"].values.nbytes


def test_a_batch_goes_back_in_as_it_came_out():
    buffer, twin = (ReplayBuffer(30, obs=WORDS_AND_POINTS, action=Field()) for _ in range(2))
    for episode in walk(buffer, 0, 50).iter_episodes():
        twin.extend(**episode)
    assert_identical(everything(twin), everything(buffer))


@pytest.mark.parametrize("capacity", [1, 7, 50])
def test_a_file_loads_at_another_capacity(tmp_path, capacity):
    buffer = walk(ReplayBuffer(30, obs=WORDS_AND_POINTS, action=Field()), 0, 41)
    buffer.save(tmp_path / "file")
    twin = walk(ReplayBuffer(capacity, obs=WORDS_AND_POINTS, action=Field()), 11, 41)
    assert_identical(everything(ecore.load(tmp_path / "file", capacity=capacity)), everything(twin))
    described = describe(tmp_path / "file")
    assert "text, " in described
    assert "rows of int16 (2,), " in described


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("steps.next_obs.0", lambda numbers: numbers + 1000, "is not stored"),
        ("blobs.obs.0.bytes", lambda data: data | 0xF8, "not UTF-8"),
        ("blobs.obs.0.size", lambda sizes: np.array([1, sizes.sum() - 1]), "not UTF-8"),
        ("blobs.obs.1.size", lambda sizes: np.array([1, sizes.sum() - 1]), "within a row"),
        ("blobs.obs.1.size", lambda sizes: sizes + 4, "do not add up"),
    ],
)
def test_impossible_values_in_a_file_are_refused(tmp_path, name, change, cause):
    buffer = walk(ReplayBuffer(30, obs=WORDS_AND_POINTS, action=Field()), 2, 9)
    buffer.save(tmp_path / "file")
    with np.load(tmp_path / "file") as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header.json"))
    with open(tmp_path / "file", "wb") as file:
        state = State(header["config"], arrays | {name: change(arrays[name])})
        write_archive(file, header["kind"], state)
    with pytest.raises(ecore.CheckpointError, match=cause):
        ecore.load(tmp_path / "file")


def test_a_text_alone_tells_a_cut_a_reset_row_and_a_shared_stream():
    buffer = of_texts(n_step=2, gamma=1)
    buffer.extend(["a", "b", "b "], 0, np.ones(3), ["b", "b", "c"], False)
    assert everything(buffer)["steps"].tolist() == [2, 1, 1]
    buffer.add("x", 0, 0, "y", False)
    with pytest.raises(ValueError, match="seem to share one stream"):
        buffer.add("c", 0, 0, "d", False)

    buffer = of_texts(autoreset="next_step")
    buffer.add("a", 0, 1, "end", True, False)
    assert buffer.add("end", 0, 0, "new", False, False) == -1


def test_an_array_that_the_environment_writes_over_is_refused():
    buffer, cloud = ReplayBuffer(9, obs=Ragged(3), action=Field()), np.zeros((4, 3), np.float32)
    buffer.add(cloud.copy(), 0, 0, cloud, False)
    cloud += 1
    with pytest.raises(ValueError, match="same memory"):
        buffer.add(cloud, 0, 0, cloud, False)


@pytest.mark.parametrize("copies_next_obs", [False, True])
@pytest.mark.parametrize("kind", ["list", "float64", "float32", "graph"])
def test_it_is_refused_also_if_it_is_converted_or_copied(kind, copies_next_obs):
    numbers = [0.0] if kind == "list" else np.zeros(1, "float64" if kind == "graph" else kind)
    obs, spec = numbers, Ragged()
    if kind == "graph":
        obs, spec = (
            spaces.GraphInstance(numbers, None, None),
            spaces.Graph(spaces.Box(0, 1, ()), None),
        )
    buffer = ReplayBuffer(9, obs=spec, action=Field())

    def add():
        buffer.add(obs, 0, 0, copy.deepcopy(obs) if copies_next_obs else obs, False)

    add()
    add()  # A state may stay the same.
    numbers[0] += 1
    with pytest.raises(ValueError, match="same memory"):
        add()
    assert len(buffer) == 2


@pytest.mark.parametrize(("spec", "one", "other"), [(Text(), "a", "b"), (Ragged(), (1,), (2,))])
def test_what_cannot_change_is_never_taken_for_overwritten(spec, one, other):
    buffer = ReplayBuffer(9, obs=spec, action=Field())
    buffer.add(one, 0, 0, other, False)
    buffer.add(one, 0, 0, one, False)
    assert (len(buffer), buffer.num_cuts) == (2, 1)


def test_one_steps_extras_may_serve_all_handles():
    buffer = of_texts(extras={"note": Text(), "tokens": Ragged()})
    extras = {"note": ["a\0", "b", "c"], "tokens": [[1, 2], [], [3]]}
    handles = buffer.extend(["a"] * 3, 0, np.zeros(3), ["a"] * 3, False, extras=extras)
    buffer.set_extras(handles, buffer.get(handles[0])["extras"])
    stored = buffer.get(handles)["extras"]
    assert stored["note"].tolist() == ["a\0"] * 3
    assert stored["tokens"].padded().tolist() == [[1, 2]] * 3


def test_joined_rows_that_are_too_long_are_refused_before_they_are_converted():
    rows = Ragged.Rows(np.broadcast_to(0.0, 2**50), np.array([2**50]))
    with pytest.raises(ValueError, match="at most 1 GiB"):
        ReplayBuffer(9, obs=Field(), action=Ragged()).extend([0], rows, [0], [0], False)


def test_goals_may_be_of_any_length():
    def reward(achieved, desired, info):
        return achieved.lengths == desired.lengths

    goals = dict.fromkeys(("achieved_goal", "desired_goal"), Ragged())
    buffer = ReplayBuffer(9, obs=goals, action=Field(), hindsight=ecore.Hindsight(reward), seed=0)
    obs = [{"achieved_goal": [t] * t, "desired_goal": []} for t in range(6)]
    buffer.extend(obs[:-1], 0, np.zeros(5), obs[1:], False)
    batch = buffer.sample(50)
    desired, achieved = batch["obs"]["desired_goal"], batch["next_obs"]["achieved_goal"]
    assert (desired.values == desired.lengths.repeat(desired.lengths)).all()
    assert ((desired.lengths >= achieved.lengths) == batch["relabeled"]).all()
    assert (batch["reward"] == (desired.lengths == achieved.lengths)).all()


def test_what_cannot_take_them_names_them():
    buffer = of_texts()
    buffer.add("a", 0, 0, "b", False)
    with pytest.raises(ValueError, match="out must leave out obs"):
        buffer.sample(1, out={"obs": np.empty(1, object)})
    with pytest.raises(ValueError, match=r"must be a Field, but 'obs' is Text\(\)"):
        of_texts(index=ecore.KnnIndex("obs"))
    with pytest.raises(TypeError, match="its elements must be arrays"):
        ReplayBuffer(9, obs=spaces.Sequence(spaces.Text(3)), action=Field())
    with pytest.raises(TypeError, match=r"next_obs\[1\] must be a str, got int"):
        buffer.extend(["b", "c"], 0, [0, 0], ["c", 4], False)
    assert len(buffer) == 1


def test_a_writer_carries_them():
    buffer, twin = (ReplayBuffer(30, obs=WORDS_AND_POINTS, action=Field()) for _ in range(2))
    with buffer.writer() as writer:
        walk(walk(writer, 0, 9), 9, 50)
    assert_identical(everything(buffer), everything(walk(twin, 0, 50)))


BOX = spaces.Box(0, 1, (2,))
PAIR = spaces.Tuple((BOX, spaces.Discrete(4)))
SPACES = {
    "text": spaces.Text(9, min_length=0),
    "sequence": spaces.Sequence(BOX),
    "stacked": spaces.Sequence(BOX, stack=True),
    "of dicts": spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Dict(c=spaces.Discrete(4)))),
    "of stacked dicts": spaces.Sequence(spaces.Dict(a=BOX, b=BOX), stack=True),
    "of tuples": spaces.Sequence(PAIR),
    "of stacked tuples": spaces.Sequence(PAIR, stack=True),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "bare graph": spaces.Graph(spaces.Discrete(3), None),
    "in a tuple": spaces.Tuple((spaces.Sequence(BOX), spaces.Text(4))),
}


class Sampling(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, steps):
        self.observation_space, self.steps = spaces.Dict(part=space, clock=BOX), steps

    def observe(self):
        self.obs = self.observation_space.sample()
        return self.obs

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observe(), {}

    def step(self, action):
        self.steps.append((self.obs, self.observe()))
        return self.obs, 1.0, bool(self.obs["clock"][0] < 0.3), False, {}


def numbers_in(value):
    """All the numbers and texts of a sample or of one stored step, in sorted order."""
    if isinstance(value, Ragged.Rows):
        return numbers_in(value.values)
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return sorted(one for part in parts for one in numbers_in(part))
    return [] if value is None else sorted(map(str, np.ravel(value).tolist()))


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("name", SPACES)
def test_gymnasiums_samples_are_taken_as_they_come(name, mode):
    steps = []

    def make():
        return Sampling(SPACES[name], steps)

    env = make() if mode is None else gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    buffer, (obs, _) = ReplayBuffer.for_env(env, 100), env.reset(seed=0)
    for _ in range(20):
        action = env.action_space.sample()
        next_obs, *outcome, info = env.step(action)
        buffer.add(obs, action, outcome[0], next_obs, *outcome[1:], info=info)
        obs = next_obs
    assert len(buffer) == len(steps)
    for handle, (obs, next_obs) in zip(buffer.handles(), steps, strict=True):
        stored = buffer.get(handle)
        assert numbers_in(stored["obs"]) == numbers_in(obs)
        assert numbers_in(stored["next_obs"]) == numbers_in(next_obs)


def test_a_sequence_of_tuples_is_a_dict_by_index():
    buffer = ReplayBuffer(9, obs=SPACES["of tuples"], action=Field())
    pairs = ((np.float32([1, 2]), 3), (np.float32([4, 5]), 0))
    stored = buffer.get(buffer.add(pairs, 0, 0, (), False))
    assert stored["obs"][0].values.tolist() == [[1, 2], [4, 5]]
    assert stored["obs"][1].values.tolist() == [3, 0]
    assert stored["next_obs"][1].lengths == 0
