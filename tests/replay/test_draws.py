"""Draws have the distributions that their policies promise."""

from collections import Counter

import numpy as np
import pytest

import ecore
from ecore import Field, Prioritized, ReplayBuffer
from ecore._core import runtime
from ecore._persistent.state import whole_copy
from tests.support.frequencies import assert_frequencies, shuffled, successive

PRIORITIES = np.array([3, 0.5, 0, 1, 8, 2, 0.1, 5, 1, 1, 4])


def filled(priorities, capacity=None, **options):
    """Step i has action i. Earlier steps have been overwritten, so the ring has wrapped."""
    count = len(priorities)
    buffer = ReplayBuffer(capacity or count, obs=Field(), action=Field((), int), seed=1, **options)
    if capacity is None and "eviction" not in options:
        buffer.extend(np.zeros(3), -1, np.zeros(3), np.zeros(3), True)
    zeros = np.zeros(count)
    buffer.extend(zeros, np.arange(count), zeros, zeros, True, priority=priorities)
    return buffer


def test_the_frequency_test_notices_a_small_bias():
    drawn = np.random.default_rng(0).choice(3, 50_000, p=[0.35, 0.325, 0.325])
    with pytest.raises(AssertionError):
        assert_frequencies(drawn, {0: 1, 1: 1, 2: 1})


@pytest.mark.parametrize("capacity", [None, 1000])
def test_uniform_draws(capacity):
    batch = filled(PRIORITIES, capacity).sample(50_000, beta=0.7)
    assert_frequencies(batch["action"], dict.fromkeys(range(11), 1))
    assert (batch["weight"] == 1).all()


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize("alpha", [0, 0.6, 1, 1.5])
def test_prioritized_draws(alpha, draw, simd):
    buffer = filled(PRIORITIES, sampler=Prioritized(alpha=alpha, epsilon=0, draw=draw))
    drawn = [buffer.sample(size, fields="action")["action"] for size in [7] * 500 + [20_000]]
    masses = np.where(PRIORITIES > 0, PRIORITIES**alpha, 0)
    assert_frequencies(np.concatenate(drawn), dict(enumerate(masses)))


def test_prioritized_draws_from_a_deep_tree_with_empty_stretches(simd):
    priorities = np.zeros(70_001)
    where = [0, 7, 8, 511, 512, 4100, 32767, 32768, 69_000, 70_000]
    priorities[where] = np.arange(1, 11)
    buffer = filled(
        priorities, 100_000, sampler=Prioritized(alpha=1, epsilon=0, draw="independent")
    )
    weights = dict(zip(where, range(1, 11), strict=True))
    assert_frequencies(buffer.sample(30_001)["action"], weights)


def test_stratified_draws_take_one_from_each_slice():
    buffer = filled(np.ones(600), 600, sampler=Prioritized())
    assert np.array_equal(np.sort(buffer.sample(300)["action"]) // 2, np.arange(300))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [1, 2, 3, 9]])
def test_distinct_draws(weights, count):
    uniform = len(set(weights)) == 1
    sampler = (ecore.Uniform if uniform else Prioritized)(draw="distinct")
    buffer = filled(np.power(weights, 1 / 0.6), sampler=sampler)
    drawn = [tuple(buffer.sample(count, fields="action")["action"]) for _ in range(6000)]
    assert_frequencies(drawn, shuffled(successive(weights, count)))


def test_distinct_draws_end_however_skewed_the_priorities_and_leave_them_intact():
    buffer = filled(10.0 ** np.arange(-250, 250), sampler=Prioritized(alpha=1, draw="distinct"))
    before = buffer._priority_stats()
    assert sorted(buffer.sample(500)["action"]) == list(range(500))
    assert buffer._priority_stats() == before


def test_channels_draw_by_their_own_priorities():
    samplers = {"a": Prioritized(alpha=1, epsilon=0), "b": Prioritized(alpha=0.5, epsilon=0)}
    buffer = filled(PRIORITIES, sampler=samplers)
    buffer.update_priorities(buffer.handles(), PRIORITIES[::-1], channel="b")
    assert_frequencies(buffer.sample(9000, channel="a")["action"], dict(enumerate(PRIORITIES)))
    sequences = buffer.sample_sequences(9000, 1, channel="b")
    assert_frequencies(sequences["action"], dict(enumerate(PRIORITIES[::-1] ** 0.5)))


@pytest.mark.parametrize("prioritized", [False, True])
def test_draws_among_demonstrations(prioritized):
    sampler = Prioritized(alpha=1, epsilon=0, draw="independent") if prioritized else None
    shown = ecore.Demonstrations(bonus=2 * prioritized)
    buffer = filled(np.ones(4), 9, sampler=sampler, demonstrations=shown)
    buffer.extend([0] * 3, [4, 5, 6], [0] * 3, [0] * 3, True, pinned=True, priority=[0, 1, 5])
    pinned = dict(zip([4, 5, 6], [2, 3, 7] if prioritized else [1, 1, 1], strict=True))
    assert_frequencies(buffer.sample(20_000, pinned_only=True)["action"], pinned)
    assert_frequencies(buffer.sample(20_000)["action"], dict.fromkeys(range(4), 1) | pinned)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_goals_come_from_the_stored_steps_of_the_same_episode(strategy):
    hindsight = ecore.Hindsight(lambda got, want, _: got - want, strategy=strategy, k=3)
    goals = {"achieved_goal": Field(), "desired_goal": Field()}
    buffer = ReplayBuffer(6, obs=goals, action=Field(), hindsight=hindsight, seed=2)
    for state in range(8):  # States 0 and 1 are evicted, and the second episode stays open.
        before, after = ({"achieved_goal": s, "desired_goal": -1} for s in (state, state + 1))
        buffer.add(before, state, 0, after, state == 4)
    chances = {}
    for episode in ([2, 3, 4], [5, 6, 7]):
        for i, state in enumerate(episode):
            sources = {"future": episode[i:], "final": episode[-1:], "episode": episode}[strategy]
            chances |= {(state, source + 1): 0.75 / len(sources) for source in sources}
            chances[state, -1] = 0.25
    batch = buffer.sample(40_000)
    drawn = zip(batch["action"].tolist(), batch["obs"]["desired_goal"].tolist(), strict=True)
    assert_frequencies(list(drawn), chances)


@pytest.mark.parametrize(
    ("scores", "floor", "temperature"),
    [([1, 0, 3], 0, 1), ([1, 0, 3], 0.5, 2), ([0, 0, 0], 0, 1)],
)
def test_episodes_are_drawn_by_score_and_then_steps_uniformly(scores, floor, temperature):
    sampler = ecore.EpisodePrioritized(
        lambda episode: episode["reward"][0], floor=floor, temperature=temperature
    )
    buffer = ReplayBuffer(7, obs=Field(), action=Field(), sampler=sampler, seed=3)
    episodes, chances = [[0, 1, 2], [3], [4, 5, 6, 7]], {}
    for states, score in zip(map(np.array, episodes), scores, strict=True):
        buffer.extend(states, states, 0 * states + score, states + 1, states == states[-1])
        stored = states[states > 0]
        mass = (score + floor) ** (1 / temperature) if any(scores) else 1
        chances |= dict.fromkeys(stored.tolist(), mass / len(stored))
    assert_frequencies(buffer.sample(30_000)["action"], chances)
    assert buffer.episodes()["score"].tolist() == scores


def test_eviction_takes_the_oldest_of_candidates_drawn_against_priority():
    priorities = np.array([8.0, 1, 4, 2])
    eviction = ecore.PrioritizedEviction(alpha=0.5, candidates=2)
    buffer = filled(priorities, sampler=Prioritized(epsilon=0), eviction=eviction)
    pairs = successive(priorities**-0.5, 2)
    drawn = [tuple(buffer.get(buffer.eviction_candidates())["action"]) for _ in range(3000)]
    assert_frequencies(drawn, pairs)

    victims, chances = [], Counter()
    for pair, chance in pairs.items():
        chances[min(pair)] += chance
    for _ in range(3000):
        handles = buffer.handles()
        buffer.update_priorities(handles, priorities)
        buffer.add(0, 0, 0, 0, True)
        victims.append(int(buffer.is_live(handles).argmin()))
    assert_frequencies(victims, chances)


def test_steps_without_priority_are_the_first_candidates():
    eviction = ecore.PrioritizedEviction(candidates=1)
    buffer = filled([1, 0, 1e-200, 0], sampler=Prioritized(epsilon=0), eviction=eviction)
    assert buffer.get(buffer.eviction_candidates(3))["action"].tolist() == [1, 3, 2]


@pytest.mark.parametrize("alpha", [0.01, 0.6, 1.0, 2.5])
def test_masses_and_weights_match_pow(alpha):
    priorities = 10 ** np.random.default_rng(0).uniform(-12, 12, 1003)
    buffer = filled(priorities, 2000, sampler=Prioritized(alpha=alpha, epsilon=0))
    buffer.update_priorities(buffer.handles()[::2], priorities[::2])
    masses = whole_copy(buffer._state().arrays["channel.0.mass"])
    assert np.allclose(masses, priorities**alpha, rtol=1e-13, atol=0)
    batch = buffer.sample(1001, beta=0.3)
    expected = (priorities.min() / priorities[batch["action"]]) ** (alpha * 0.3)
    assert np.allclose(batch["weight"], expected, rtol=1e-7, atol=0)


def test_the_least_priority_is_tracked_through_many_updates():
    rng = np.random.default_rng(0)
    expected = np.ones(1000)
    buffer = filled(expected, sampler=Prioritized(epsilon=0))
    handles = buffer.handles()
    for _ in range(300):
        where = np.append(rng.integers(1000, size=20), np.where(expected, expected, 9).argmin())
        expected[where] = values = rng.integers(2000, size=21) // 100 * rng.random(21).round(2)
        buffer.update_priorities(handles[where], values)
        _, total, least, _ = buffer._priority_stats()
        assert (total, least) == (
            pytest.approx((expected**0.6).sum()),
            expected[expected > 0].min(),
        )


def test_the_same_seed_gives_the_same_bits_at_every_simd_level(simd):
    def run():
        rng = np.random.default_rng(0)
        buffer = filled(rng.random(5000), sampler=Prioritized())
        for size in (1, 3, 64, 301):
            batch = buffer.sample(size)
            buffer.update_priorities(batch["handle"], rng.random(size))
        return batch["handle"].tolist(), batch["weight"].tolist(), buffer._priority_stats()

    result = run()
    runtime.set_simd_level("scalar")
    assert run() == result


@pytest.mark.parametrize("draw", ["stratified", "independent", "distinct"])
@pytest.mark.parametrize("options", [{}, {"newest": 1500}, {"pinned_fraction": 0.5}], ids=str)
def test_any_slice_of_a_batch_is_as_fair_as_the_whole(draw, options):
    buffer = ecore.ReplayBuffer(
        2000, obs=ecore.Field(), action=ecore.Field(), demonstrations=ecore.Demonstrations(),
        sampler=ecore.Prioritized(alpha=1, draw=draw), seed=0,
    )  # fmt: skip
    places = np.arange(1000)
    for pinned in (False, True):
        buffer.extend(places, 0, places, places + 1, False, priority=places**2, pinned=pinned)
    batches = [buffer.sample(1024, **options) for _ in range(20)]
    means = np.mean([batch["obs"].reshape(2, 2, 256).mean(axis=2) for batch in batches], axis=0)
    assert np.ptp(means) < 15
    if "pinned_fraction" in options:
        assert batches[0]["pinned"].tolist() == [True] * 512 + [False] * 512
