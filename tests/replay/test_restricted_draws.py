"""Draws with `newest`, `full` or `pinned_fraction` keep the sampler's own distribution."""

import pickle

import numpy as np
import pytest

import ecore
from ecore import Field, Prioritized, ReplayBuffer, Uniform
from tests.support.frequencies import assert_frequencies, shuffled, successive

SAMPLERS = {
    "uniform": Uniform(),
    "prioritized": Prioritized(alpha=1, epsilon=0),
    "episodes": ecore.EpisodePrioritized(lambda episode: 1.0 + episode["action"][0] % 3),
}
CAPACITY = 3000


def new_buffer(sampler, capacity=CAPACITY, **options):
    return ReplayBuffer(
        capacity, obs=Field(), action=Field((), int), sampler=sampler, seed=0, **options
    )


def add_episodes(buffer, lengths, pinned=False):
    """A step's action counts the steps stored before it, and gives it a priority."""
    for length in lengths:
        first = 1 + max(buffer.get(buffer.handles(newest=1))["action"], default=-1)
        actions, zeros = first + np.arange(length), np.zeros(length)
        handles = buffer.extend(zeros, actions, zeros, zeros, actions == actions[-1], pinned=pinned)
        buffer.update_priorities(handles, actions % 4)


def chances(buffer, handles):
    """The sampler's own relative chance for each of these steps."""
    if isinstance(buffer.sampler, ecore.EpisodePrioritized):
        runs = buffer.episodes()
        each = np.repeat(runs["score"] / runs["length"], runs["length"])
        return {h: p for h, p in zip(buffer.handles(), each, strict=True) if h in set(handles)}
    return dict(zip(handles, buffer.get_priorities(handles), strict=True))


def many_draws(draw, rows=60_000):
    """Small batches are mostly found by rejection, and large ones from a list."""
    yield np.concatenate([draw(20)["handle"] for _ in range(rows // 100)])
    yield draw(rows)["handle"]


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("newest", [7, 400])
def test_the_newest_steps_of_a_ring_that_has_just_wrapped(kind, newest):
    buffer = new_buffer(SAMPLERS[kind])
    add_episodes(buffer, [100] * 30 + [2, 3])
    expected = chances(buffer, buffer.handles()[-newest:].tolist())
    for drawn in many_draws(lambda rows: buffer.sample(rows, newest=newest, fields="handle")):
        assert_frequencies(drawn, expected)


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("lengths", [[5] * 500 + [12, 14], [30] * 10], ids=["few", "most"])
def test_full_sequences(kind, lengths):
    buffer = new_buffer(SAMPLERS[kind])
    add_episodes(buffer, lengths)
    shape, handles = {"length": 7, "burn_in": 2}, buffer.handles()
    expected = chances(buffer, handles[buffer.get(handles, **shape)["valid"].all(axis=1)].tolist())
    for drawn in many_draws(
        lambda rows: buffer.sample_sequences(rows, **shape, full=True, fields="handle")
    ):
        assert_frequencies(drawn, expected)


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
@pytest.mark.parametrize("order", [(True, False), (False, True, False)], ids=["first", "between"])
def test_each_part_of_a_mixed_batch(kind, order):
    buffer = new_buffer(SAMPLERS[kind], demonstrations=ecore.Demonstrations())
    for pinned in order:
        add_episodes(buffer, [200 if pinned else 9], pinned)
    batches = [buffer.sample(40, pinned_fraction=0.74, fields="handle") for _ in range(500)]
    drawn, handles = np.array([batch["handle"] for batch in batches]), buffer.handles()
    is_pinned = buffer.get(handles)["pinned"]
    assert_frequencies(drawn[:, :30], chances(buffer, handles[is_pinned].tolist()))
    assert_frequencies(drawn[:, 30:], chances(buffer, handles[~is_pinned].tolist()))


@pytest.mark.parametrize("count", [2, 3])
def test_distinct_draws_among_the_newest(count):
    buffer, weights = new_buffer(Prioritized(alpha=1, epsilon=0, draw="distinct"), 50), [1, 6, 2, 1]
    add_episodes(buffer, [52])
    buffer.update_priorities(buffer.handles(newest=4), weights)
    drawn = [tuple(buffer.sample(count, newest=4)["action"] - 48) for _ in range(6000)]
    assert_frequencies(drawn, shuffled(successive(weights, count)))


def test_the_newest_steps_are_drawn_exactly_however_small_their_share_of_the_mass():
    buffer = new_buffer(SAMPLERS["prioritized"])
    add_episodes(buffer, [1000])
    buffer.update_priorities(buffer.handles(), [1e30] * 997 + [1e-30, 2e-30, 5e-30])
    assert_frequencies(buffer.sample(5000, newest=3)["action"], {997: 1, 998: 2, 999: 5})


def test_draws_do_not_depend_on_when_the_full_starts_were_indexed():
    buffer = new_buffer(Uniform(), 500)
    for _ in range(8):
        add_episodes(buffer, [3] * 30 + [12])
        twin = pickle.loads(pickle.dumps(buffer))
        ours, theirs = (one.sample_sequences(9, 8, full=True)["handle"] for one in (buffer, twin))
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"full": True}, "no step that starts a full sequence of 6 steps"),
        ({"pinned_only": True, "newest": 3}, "no pinned step among the newest 3"),
        ({"pinned_fraction": 0.5, "newest": 3}, "no pinned step among the newest 3"),
        ({"newest": 1}, "every step among the newest 1 has priority 0"),
        ({"newest": 0}, "newest must be"),
        ({"pinned_fraction": 1.5}, "pinned_fraction must be"),
        ({"pinned_fraction": 0.5, "pinned_only": True}, "must be None with pinned_only"),
        ({"pad": "mirror"}, "pad must be one of 'zero', 'edge'"),
    ],
)
def test_a_draw_that_cannot_be_made_says_why_and_changes_nothing(options, problem):
    buffer = new_buffer(SAMPLERS["prioritized"], demonstrations=ecore.Demonstrations())
    add_episodes(buffer, [4], pinned=True)
    add_episodes(buffer, [5])
    before = pickle.dumps(buffer)
    with pytest.raises(ValueError, match=problem):
        buffer.sample_sequences(4, 6, **options)
    assert pickle.dumps(buffer) == before


@pytest.mark.parametrize("seed", range(30))
def test_the_newest_steps_among_pinned_ones_at_any_capacity(seed, tmp_path):
    rng = np.random.default_rng(seed)
    buffer = new_buffer(Uniform(), 12, demonstrations=ecore.Demonstrations())
    for _ in range(4):
        for _ in range(rng.integers(1, 20)):
            has_room = buffer.num_pinned < buffer.capacity - 1
            add_episodes(buffer, [1], pinned=bool(has_room and rng.random() < 0.2))
        buffer.save(tmp_path / "file")
        resized = ecore.load(tmp_path / "file", capacity=buffer.num_pinned + rng.integers(1, 12))
        for one in (buffer, resized):
            for newest in range(1, len(one) + 1):
                expected = one.handles()[-newest:].tolist()
                assert one.handles(newest=newest).tolist() == expected
                assert set(one.sample(600, newest=newest)["handle"]) == set(expected)
        buffer = resized


def test_the_newest_steps_of_a_buffer_that_is_all_pinned():
    buffer = new_buffer(Uniform(), 9, demonstrations=ecore.Demonstrations())
    add_episodes(buffer, [9], pinned=True)
    assert set(buffer.sample(99, newest=2)["action"]) == {7, 8}


def test_more_shapes_than_keep_their_index():
    buffer = new_buffer(Uniform(), 50)
    for length in [*range(1, 21)] * 2:
        add_episodes(buffer, [20])
        assert buffer.sample_sequences(50, length, full=True)["valid"].all()
