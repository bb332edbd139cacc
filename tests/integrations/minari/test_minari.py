"""Datasets that Minari makes come in exactly, and Minari reads back those that go out."""

import copy
import json
import os
import subprocess
import sys

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces

import ecore
from ecore.integrations.minari import from_minari, to_minari
from tests.support.replay_model import same, stack, tree_map

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None"),
]

NAME = "tests/robot-v0"
FORMATS = ("hdf5", "arrow", "parquet")
KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


class Robot(gym.Env):
    """Its episodes terminate after three steps and are truncated after five, by turns."""

    def __init__(self, **more):
        arm = spaces.Tuple((spaces.Box(-1, 1, (3,)), spaces.Discrete(4), spaces.MultiBinary(2)))
        camera = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        self.observation_space = spaces.Dict({"camera": camera, "arm": arm, **more}, seed=0)
        moves = {"move": spaces.Box(-1, 1, (2,)), "grip": spaces.Discrete(2)}
        self.action_space = spaces.Dict(moves, seed=1)
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observation_space.sample(), {"time": 0}

    def step(self, action):
        self.time += 1
        ends = self.time == 3 and self.episode % 2 == 1, self.time == 5
        return self.observation_space.sample(), self.time / 4, *ends, {"time": self.time}


def collect(env, **options):
    """A dataset of four episodes from Minari's own collector, and the steps that it saw."""
    collector, steps = minari.DataCollector(env, record_infos=True, **options), []
    for episode in range(4):
        obs, ended = collector.reset(seed=episode)[0], False
        while not ended:
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = collector.step(action)
            step = obs, action, reward, next_obs, terminated, truncated
            steps.append(dict(zip(KEYS, step, strict=True)))
            obs, ended = next_obs, terminated or truncated
    dataset = collector.create_dataset(NAME)
    collector.close()
    return dataset, steps


@pytest.fixture
def robot():
    return collect(Robot(), jpeg_encoding=False)


def stored(buffer):
    return buffer.get(buffer.handles(), n_step=1, fields=KEYS)


def test_a_dataset_comes_in_exactly(robot):
    dataset, steps = robot
    for given in (dataset, NAME):
        buffer = from_minari(given, n_step=2, gamma=0.5, sampler=ecore.Prioritized())
        assert same(stored(buffer), stack(steps))
        assert buffer.episodes()["length"].tolist() == [3, 5, 3, 5]
        assert (buffer.capacity, buffer.n_step) == (16, 2)
        assert buffer.obs_spec["camera"].compress


def test_jpeg_images_come_in_as_minari_decodes_them():
    dataset, _ = collect(Robot())
    for ours, theirs in zip(from_minari(dataset).iter_episodes(), dataset, strict=True):
        assert np.array_equal(ours["next_obs"]["camera"], theirs.observations["camera"][1:])


def test_options_say_where_the_steps_go(robot):
    dataset, steps = robot
    assert same(stored(from_minari(dataset, 6)), stack(steps[-6:]))
    short = dataset.filter_episodes(lambda episode: len(episode) == 3)
    assert same(stored(from_minari(short)), stack(steps[:3] + steps[8:11]))
    assert len(from_minari(dataset.filter_episodes(lambda episode: False))) == 0

    demos = from_minari(dataset, 99, num_envs=3, demonstrations=ecore.Demonstrations())
    assert (demos.num_pinned, demos.capacity) == (16, 99)
    assert same(stored(demos), stack(steps))

    timed = from_minari(dataset, extras={"time": ecore.Field((), "int8")}, durations=True)
    first = next(timed.iter_episodes())
    assert (first["extras"]["time"].tolist(), first["duration"].tolist()) == ([1, 2, 3], [1, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 9, "demonstrations": ecore.Demonstrations()}, "capacity must be at least 16"),
        ({"insert_limit": ecore.InsertLimit(1, head_start=5)}, "head_start must be at least 16"),
        ({"extras": {"cost": ecore.Field()}}, r"episode 0 .* infos\['cost'\], .* \['time'\]"),
        ({"action": {"move": ecore.Field((3,))}}, r"episode 0 .* action\['move'\]"),
    ],
)
def test_options_that_the_dataset_cannot_meet_are_refused(robot, options, message):
    with pytest.raises(ValueError, match=message):
        from_minari(robot[0], **options)


def test_text_is_left_out_on_request():
    dataset, steps = collect(Robot(mission=spaces.Text(5)), jpeg_encoding=False)
    buffer = from_minari(dataset, obs={"mission": None})
    assert same(stored(buffer)["obs"]["arm"], stack([step["obs"]["arm"] for step in steps]))
    assert set(to_minari(buffer, "quiet-v0")[0].observations) == {"arm", "camera"}


@pytest.mark.parametrize("data_format", FORMATS)
def test_text_goes_in_and_out(data_format):
    env = Robot(mission=spaces.Text(5, min_length=0, charset="aé 😀"))
    dataset, steps = collect(env, jpeg_encoding=False, data_format=data_format)
    buffer = from_minari(dataset)
    for key in "obs", "next_obs":
        assert stored(buffer)[key]["mission"].tolist() == [step[key]["mission"] for step in steps]

    fields = {"obs": ecore.Text(), "action": ecore.Text(), "extras": {"note": ecore.Text()}}
    buffer, texts = ecore.ReplayBuffer(9, **fields), ["go", "", " é😀\n"]
    buffer.extend(
        texts[:2], texts[1:], [0, 1], texts[1:], [False, True], extras={"note": texts[1:]}
    )
    written = to_minari(buffer, "talk-v0", data_format=data_format)
    assert written[0].observations == texts
    assert same(stored(from_minari(written, extras=fields["extras"])), stored(buffer))


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [(ecore.Text(), "a\0", "cannot store the character"), (ecore.Ragged(), [1], "any length")],
)
def test_values_that_minari_would_change_are_refused(declared, value, message):
    buffer = ecore.ReplayBuffer(9, obs=declared, action=ecore.Field())
    buffer.add(value, 0, 0, value, True)
    with pytest.raises(ValueError, match=message):
        to_minari(buffer, NAME)


def test_episodes_without_flags_stay_apart():
    flags = [False, False]
    episode = minari.data_collector.EpisodeBuffer(
        observations=[0, 0, 0],
        actions=[0, 0],
        rewards=[1, 1],
        terminations=flags,
        truncations=flags,
    )
    kinds = dict.fromkeys(("observation_space", "action_space"), spaces.Discrete(2))
    dataset = minari.create_dataset_from_buffers(NAME, [episode, episode], **kinds)
    assert from_minari(dataset).episodes()["length"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("rewards", lambda rows: rows * np.nan, "stored: reward must be finite"),
        ("observations/camera", lambda rows: rows[1:], "need 4 observations, got 3"),
        ("observations/camera", lambda rows: rows[:, 1:], r"stored: obs\['camera'\]"),
        ("actions/grip", lambda rows: rows[:1], "need 3 actions, got 1"),
        ("terminations", lambda rows: rows[:1], "need 3 terminations, got 1"),
        ("truncations", None, "read: .*truncations"),
    ],
)
def test_a_bad_episode_is_named(robot, root, member, change, message):
    path = root / NAME / "data" / "main_data.hdf5"
    with h5py.File(path, "a") as file:
        rows = file["episode_2"][member][()]
        del file["episode_2"][member]
        if change:
            file["episode_2"][member] = change(rows)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"episode 2 of the Minari dataset '{NAME}'.*{message}"):
        from_minari(NAME)
    assert path.read_bytes() == before


def test_a_damaged_or_missing_dataset_is_named(robot, root):
    data, metadata = (root / NAME / "data" / name for name in ("main_data.hdf5", "metadata.json"))
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"total_steps": 9}))
    with pytest.raises(ValueError, match="should have 9 steps, but its episodes have 16"):
        from_minari(NAME)
    for path in (data, metadata):
        path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(ValueError, match=f"dataset '{NAME}' cannot be read"):
            from_minari(NAME)
    with pytest.raises(FileNotFoundError, match="'other-v0' is not on this machine"):
        from_minari("other-v0")
    with pytest.raises(TypeError, match="dataset must be a MinariDataset"):
        from_minari([])


def test_minari_reads_back_what_it_made(robot):
    dataset, _ = robot
    to_minari(from_minari(dataset), "copy-v0", env=Robot(), author="someone")
    twin = minari.load_dataset("copy-v0")
    assert twin.observation_space == dataset.observation_space
    assert (twin.total_steps, twin.storage.metadata["author"]) == (16, {"someone"})
    for ours, theirs in zip(twin, dataset, strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert same(getattr(ours, name), getattr(theirs, name))


def test_a_vector_buffer_goes_out_in_order_and_replays_in_its_environment():
    envs = gym.make_vec("CartPole-v1", num_envs=3, vectorization_mode="sync")
    buffer, (obs, _) = ecore.ReplayBuffer.for_env(envs, 100), envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(60):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = next_obs
    dataset = to_minari(buffer, "tests/cartpole-v0", env="CartPole-v1")
    assert [len(episode) for episode in dataset] == buffer.episodes()["length"].tolist()
    env = dataset.recover_environment().unwrapped
    for episode in dataset:
        assert episode.terminations[-1] != episode.truncations[-1]
        env.reset()
        env.state = episode.observations[0]
        replayed = [env.step(action)[0] for action in episode.actions]
        np.testing.assert_allclose(replayed, episode.observations[1:], atol=1e-4)


def filled(extras=None, **options):
    obs = {"picture": ecore.Frames((32, 32), compress=True), "seen": ecore.Field((2,), "bool")}
    action = ecore.Field((), "uint64")
    buffer = ecore.ReplayBuffer(9, obs=obs, action=action, extras=extras, **options)
    rng = np.random.default_rng(0)

    def rows(spec, count=6):
        return tree_map(lambda f: rng.integers(2, size=(count, *f.shape)).astype(f.dtype), spec)

    seen, more = rows(obs, 7), {"extras": rows(extras)} if extras else {}
    if buffer.durations:
        more["duration"] = np.arange(6)
    before, after = (tree_map(lambda x, at=at: x[at : at + 6], seen) for at in (0, 1))
    buffer.extend(before, rows(action), rng.random(6), after, np.arange(6) % 3 == 2, **more)
    return buffer


@pytest.mark.parametrize(
    "extras",
    [
        None,
        ecore.Field((2,)),
        {"a": {"b": ecore.Field()}, "c": (ecore.Field(), ecore.Field(3, "?"))},
        (ecore.Field((), "float16"), ({"é.x": ecore.Field((2, 3), "int8")},)),
    ],
)
@pytest.mark.parametrize("data_format", FORMATS)
def test_a_round_trip_keeps_images_extras_and_durations(extras, data_format):
    buffer = filled(extras, durations=True)
    dataset = to_minari(buffer, NAME, data_format=data_format)
    assert dataset.observation_space.contains(tree_map(lambda x: x[0], dataset[0].observations))
    twin = from_minari(NAME, extras=extras, durations=True)
    assert same(tuple(twin.iter_episodes()), tuple(buffer.iter_episodes()))


def test_vector_rewards_make_the_round_trip():
    reward = ecore.Field((2,))
    buffer = ecore.ReplayBuffer(9, obs=ecore.Field(), action=ecore.Field(), reward=reward)
    buffer.extend([0, 1, 2], 0, np.arange(6).reshape(3, 2), [1, 2, 3], [False, False, True])
    assert to_minari(buffer, NAME)[0].rewards.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert same(stored(from_minari(NAME, reward=reward)), stored(buffer))
    for data_format in ("arrow", "parquet"):
        with pytest.raises(ValueError, match="pass data_format='hdf5'"):
            to_minari(buffer, "other-v0", data_format=data_format)


@pytest.mark.parametrize("data_format", FORMATS)
def test_values_take_their_spaces_dtypes_or_are_refused(root, data_format):
    buffer = ecore.ReplayBuffer(9, obs=ecore.Field(), action=ecore.Field((), "int16"))
    buffer.add(0.5, 300, 0, 1.5, True)
    options = {"observation_space": spaces.Box(0, 2, (), np.float64), "data_format": data_format}
    with pytest.raises(ValueError, match="300"):
        to_minari(buffer, NAME, action_space=spaces.Box(0, 9, (), np.int8), **options)
    assert list(root.iterdir()) == []
    episode = to_minari(buffer, NAME, action_space=spaces.Discrete(400), **options)[0]
    assert same((episode.observations, episode.actions), (np.array([0.5, 1.5]), np.array([300])))


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    "spec", [{"a\0": ecore.Field()}, {"\ud800": ecore.Field()}, (), {"a": {}}, ecore.Field(0)]
)
def test_what_minari_could_not_read_back_is_refused_first(root, spec, data_format):
    buffer = ecore.ReplayBuffer(1, obs=ecore.Field(), action=ecore.Field(), extras=spec)
    buffer.add(0, 0, 0, 0, True, extras=tree_map(lambda field: np.zeros(field.shape), spec))
    with pytest.raises(ValueError, match=r"printable names|holds no numbers"):
        to_minari(buffer, NAME, data_format=data_format)
    assert list(root.iterdir()) == []


@pytest.mark.parametrize(
    ("extras", "metadata", "error", "message"),
    [
        (None, {"env": "CartPole-v1"}, ValueError, "observation_space must have the buffer's"),
        (None, {"action_space": spaces.Box(0, 1, (2,))}, ValueError, "action_space must have"),
        (None, {"colour": "red"}, TypeError, "colour"),
        (None, {"data_format": "paper"}, ValueError, "paper"),
        ({"a/b": ecore.Field()}, {}, ValueError, "without '/', got 'a/b'"),
        ({"duration": ecore.Field()}, {}, ValueError, "cannot both be an info"),
    ],
)
def test_a_refused_export_leaves_nothing_behind(root, extras, metadata, error, message):
    with pytest.raises(error, match=message):
        to_minari(filled(extras, durations=True), "refused-v0", **metadata)
    assert list(root.iterdir()) == []


def test_an_export_that_fails_midway_can_be_tried_again(root, monkeypatch):
    buffer = filled()
    broken = copy.deepcopy(buffer)

    def episodes():
        yield next(buffer.iter_episodes())
        raise KeyboardInterrupt

    monkeypatch.setattr(broken, "iter_episodes", episodes)
    with pytest.raises(KeyboardInterrupt):
        to_minari(broken, NAME)
    assert minari.list_local_datasets() == {}
    assert to_minari(buffer, NAME).total_episodes == 2


EXPORTS_THAT_STOP = """
import errno, os, resource, sys, warnings, numpy as np, ecore
from ecore.integrations.minari import to_minari

warnings.simplefilter("ignore")
buffer = ecore.ReplayBuffer(600, obs=ecore.Field(1000), action=ecore.Field())
obs = np.random.default_rng(0).random((601, 1000))
buffer.extend(obs[:-1], 0, np.zeros(600), obs[1:], np.isin(np.arange(600), [9, 99, 199]))
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for data_format in sys.argv[1:]:
    for limit in (0, 500, 70_000, 1_500_000):  # Writes then fail as they do on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
        try:
            to_minari(buffer, "some/where/full-v0", data_format=data_format)
        except OSError as error:
            assert error.errno == errno.EFBIG, error
        assert os.listdir(os.environ["MINARI_DATASETS_PATH"]) == [], (data_format, limit)
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

episodes = buffer.iter_episodes()
buffer.iter_episodes = lambda: (next(episodes) if n < 3 else os._exit(7) for n in range(4))
to_minari(buffer, "killed-v0")
"""


def test_neither_a_full_disk_nor_a_kill_leaves_half_a_dataset():
    child = subprocess.run([sys.executable, "-c", EXPORTS_THAT_STOP, *FORMATS], capture_output=True)
    assert child.returncode == 7, child.stderr.decode()
    assert minari.list_local_datasets() == {}
    assert to_minari(filled(), "killed-v0").total_steps == 6


def test_the_room_that_is_claimed_on_disk_is_given_back():
    dataset = to_minari(filled(), NAME)
    assert os.path.getsize(dataset.storage.data_path / "main_data.hdf5") < 100_000


def test_a_bad_id_or_buffer_is_refused_and_no_dataset_is_overwritten(robot):
    with pytest.raises(ValueError, match="already exists"):
        to_minari(filled(), NAME)
    assert same(stored(from_minari(NAME)), stack(robot[1]))
    for name in ("unversioned", "two words-v0", None):
        with pytest.raises(ValueError, match="dataset_id must be like"):
            to_minari(filled(), name)
    with pytest.raises(ValueError, match="the buffer is empty"):
        to_minari(ecore.ReplayBuffer(1, obs=ecore.Field(), action=ecore.Field()), "empty-v0")
    with pytest.raises(TypeError, match="buffer must be"):
        to_minari([], "list-v0")


def test_a_space_that_cannot_hold_the_values_and_undeclared_vector_rewards_are_named():
    field = ecore.Field()
    buffer = ecore.ReplayBuffer(5, obs=field, action=field, reward=ecore.Field(2))
    buffer.add(0, 0.5, [1, 2], 1, True)
    with pytest.raises(ValueError, match="action_space must be able to hold the buffer's float32"):
        to_minari(buffer, "pair-v0", action_space=spaces.Discrete(2))
    with pytest.raises(ValueError, match=r"pass reward=ecore.Field\(\(2,\)\)"):
        from_minari(to_minari(buffer, "pair-v0"))
