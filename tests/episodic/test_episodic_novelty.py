import math
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import ecore
from ecore._persistent import _restore
from ecore._persistent.state import MemorySource, whole_copy

ENVS = 3
OPTIONS = {"k": 3, "epsilon": 0.01, "cluster_distance": 0.2, "offset": 0.1, "max_similarity": 1.6}


class NoveltyModel:
    def __init__(self, capacity):
        self.capacity = capacity
        self.seen = []
        self.keys = [[] for _ in range(ENVS)]  # By slot.
        self.order = [[] for _ in range(ENVS)]  # Slots, least recently used first.

    def neighbors(self, key, env):
        squares = [float(np.sum((key - other) ** 2)) for other in self.keys[env]]
        return sorted(zip(squares, range(len(squares)), strict=True))[: OPTIONS["k"]]

    def peek(self, key, env):
        squares = [square for square, _ in self.neighbors(key, env)]
        if not squares:
            return 0.0
        mean, epsilon = np.mean(self.seen + squares), OPTIONS["epsilon"]
        scaled = [max(d / mean - OPTIONS["cluster_distance"], 0) if mean else 0 for d in squares]
        similarity = math.sqrt(sum(epsilon / (x + epsilon) for x in scaled)) + OPTIONS["offset"]
        return 0.0 if similarity > OPTIONS["max_similarity"] else 1 / similarity

    def observe(self, key, ended, env):
        reward, keys, order = self.peek(key, env), self.keys[env], self.order[env]
        for square, slot in reversed(self.neighbors(key, env)):
            self.seen.append(square)
            order.append(order.pop(order.index(slot)))
        slot = len(keys) if len(keys) < self.capacity else order.pop(0)
        keys[slot : slot + 1] = [key]
        order.append(slot)
        if ended:
            self.end_episode(env)
        return reward

    def end_episode(self, env):
        self.keys[env], self.order[env] = [], []


class Trial:
    def __init__(self, seed, capacity, backend="kdtree"):
        self.rng = np.random.default_rng(seed)
        self.memory = ecore.EpisodicNovelty(capacity, 2, ENVS, backend=backend, **OPTIONS)
        self.model = NoveltyModel(capacity)

    def step(self):
        every_env = self.rng.random() < 0.5
        envs = np.arange(ENVS) if every_env else self.rng.integers(ENVS, size=self.rng.integers(6))
        env_ids = None if every_env else envs
        keys = self.rng.integers(3, size=(len(envs), 2)).astype(float)
        ended = self.rng.random(len(envs)) < 0.04
        expected = list(map(self.model.peek, keys, envs))
        np.testing.assert_allclose(self.memory.peek(keys, env_ids=env_ids), expected, rtol=1e-12)
        rewards = self.memory.observe(keys, ended, env_ids=env_ids)
        np.testing.assert_allclose(rewards, list(map(self.model.observe, keys, ended, envs)), 1e-12)
        return rewards

    def assert_agrees(self):
        stored = self.memory.get(self.memory.handles())
        entries = [(env, slot) for env in range(ENVS) for slot in self.model.order[env]]
        assert stored["env"].tolist() == [env for env, _ in entries]
        assert stored["key"].tolist() == [list(self.model.keys[env][slot]) for env, slot in entries]


@pytest.mark.parametrize("capacity", [1, 6])
def test_it_agrees_with_the_model_under_heavy_eviction(backend, capacity):
    trial = Trial(0, capacity, backend)
    for _ in range(100):
        trial.step()
        trial.assert_agrees()


def test_a_resumed_run_is_bit_identical(tmp_path):
    steady, resumed = Trial(1, 6), Trial(1, 6)
    for stop in np.random.default_rng(2).random(80) < 0.1:
        assert steady.step().tobytes() == resumed.step().tobytes()
        np.testing.assert_array_equal(steady.memory.handles(), resumed.memory.handles())
        if stop:
            resumed.memory.save(tmp_path / "novelty")
            resumed.memory = ecore.load(tmp_path / "novelty", backend="numpy")


def test_episodes_of_any_length_may_follow_one_another():
    rng = np.random.default_rng(0)
    ours, plain = (ecore.EpisodicNovelty(700, 16, backend=name) for name in ("kdtree", "numpy"))
    for length in 5, 120, 60, 800, 3, 70:
        keys, ended = rng.standard_normal((length, 16)), np.arange(length) == length - 1
        for rows in slice(-1), slice(-1, None):
            rewards = ours.observe(keys[rows], ended[rows])
            np.testing.assert_array_equal(rewards, plain.observe(keys[rows], ended[rows]))
            np.testing.assert_array_equal(ours.handles(), plain.handles())
        assert ours.nbytes < 32_000  # Only a short episode's memory is kept for the next.


def test_the_default_rewards():
    novelty = ecore.EpisodicNovelty(100, 1)
    assert novelty.observe([0]) == 0  # An empty memory.
    assert novelty.observe([0]) == pytest.approx(1 / (1 + 1e-3))  # A mean of 0.
    assert novelty.observe([0]) == pytest.approx(1 / (math.sqrt(2) + 1e-3))
    kernel = 1e-4 / (2 - 0.008 + 1e-4)  # Three squared distances of 9 and three of 0.
    assert novelty.observe([3], ended=True) == pytest.approx(1 / (math.sqrt(3 * kernel) + 1e-3))
    assert len(novelty) == 0
    assert novelty.mean_squared_distance == 4.5
    novelty.clear()
    assert novelty.mean_squared_distance == 0


def test_a_key_seen_too_often_earns_nothing():
    rewards = ecore.EpisodicNovelty(100, 1, k=100).observe(np.zeros((70, 1)))
    assert np.flatnonzero(rewards).tolist() == list(range(1, 64))


@pytest.mark.parametrize(
    "options",
    [{"num_envs": 0}, {"k": 0}, {"epsilon": 0}, {"offset": 0}, {"cluster_distance": math.nan}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ecore.EpisodicNovelty(9, 2, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("distance_sum", math.nan), ("distance_sum", -1.0), ("distance_count", -1)],
)
def test_impossible_contents_are_refused(name, value):
    state = ecore.EpisodicNovelty(9, 2)._state()
    arrays = {key: whole_copy(array) for key, array in state.arrays.items()}
    arrays[name][...] = value
    with pytest.raises(ecore.CheckpointError, match=name):
        _restore("EpisodicNovelty", MemorySource(state.config, arrays), {})


BAD_CALLS = [
    (lambda m: m.observe(np.zeros((2, 2))), "one row per environment"),
    (lambda m: m.observe(np.zeros((3, 3))), "keys must have shape"),
    (lambda m: m.observe([[0, 0], [0, 0], [0, math.nan]]), "keys must be finite"),
    (lambda m: m.observe(np.zeros((3, 2)), [0, 0, 2]), "ended"),
    (lambda m: m.observe(np.zeros((2, 2)), env_ids=[0, ENVS]), "env_ids"),
    (lambda m: m.peek(np.zeros((2, 2)), env_ids=[0]), "env_ids"),
    (lambda m: m.end_episodes([0, -1]), "env_ids"),
]


class NoveltyMachine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 2**32), capacity=st.integers(1, 9))
    def start(self, seed, capacity):
        self.trial = Trial(seed, capacity)

    @rule(steps=st.integers(1, 4))
    def step(self, steps):
        for _ in range(steps):
            self.trial.step()

    @rule(envs=st.none() | st.lists(st.integers(0, ENVS - 1), max_size=2))
    def end_episodes(self, envs):
        self.trial.memory.end_episodes(envs)
        for env in range(ENVS) if envs is None else envs:
            self.trial.model.end_episode(env)

    @rule(bad=st.sampled_from(BAD_CALLS))
    def refused_call(self, bad):
        with pytest.raises((ValueError, IndexError), match=bad[1]):
            bad[0](self.trial.memory)

    @rule()
    def copy(self):
        self.trial.memory = pickle.loads(pickle.dumps(self.trial.memory))

    @invariant()
    def agrees(self):
        self.trial.assert_agrees()


TestNoveltyMachine = NoveltyMachine.TestCase
