"""iter_episodes gives the slow model's runs, whatever happens to the buffer meanwhile."""

import threading

import numpy as np
import pytest

import ecore
from tests.support.allocations import traced_memory
from tests.support.replay_driver import Player
from tests.support.replay_model import same, stack, unjoined
from tests.support.replay_options import options_for, random_features

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*did not follow the step before", "ignore:.*looks like a real step"
)


def runs_of(model):
    runs = [[step] for step in model.steps if step.first or step.previous is None]
    for run in runs:
        while run[-1].successor:
            run.append(run[-1].successor)
    return runs


def assert_is_run(episode, run, options):
    keys = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    keys += ["extras"] * ("extras" in options) + ["duration"] * ("durations" in options)
    episode = dict(episode)
    if "snapshots" in options:
        assert episode.pop("snapshot") == [step.snapshot for step in run]
    if "demonstrations" in options:
        assert episode.pop("pinned") is run[0].pinned
    assert same(
        unjoined(episode), stack([{key: getattr(step, key) for key in keys} for step in run])
    )


def played(seed):
    rng = np.random.default_rng(seed)
    player = Player(options_for(random_features(rng), rng), seed)
    for _ in range(30):
        player.play()
    return player


@pytest.mark.parametrize("seed", range(25))
def test_it_gives_the_models_runs_and_extend_takes_them(seed):
    player = played(seed)
    shared = {"capacity", "obs", "action", "reward", "extras"}
    shared |= {"durations", "snapshots"}
    pinning = ecore.Demonstrations() if "demonstrations" in player.options else None
    other = ecore.ReplayBuffer(
        demonstrations=pinning, **{k: v for k, v in player.options.items() if k in shared}
    )
    runs = runs_of(player.model)
    for episode, run in zip(player.buffer.iter_episodes(), runs, strict=True):
        assert_is_run(episode, run, player.options)
        other.extend(**episode)
        other.end_episodes()
    for episode, run in zip(other.iter_episodes(), runs, strict=True):
        assert_is_run(episode, run, player.options)


@pytest.mark.parametrize("seed", range(25, 50))
def test_it_gives_what_is_left_of_the_steps_that_it_began_with(seed):
    player = played(seed)
    episodes = player.buffer.iter_episodes()
    for run in runs_of(player.model):
        while run:
            if run[0] not in player.model.steps:
                run.pop(0)
                continue
            length = [*(step in player.model.steps for step in run), False].index(False)
            assert_is_run(next(episodes), run[:length], player.options)
            run = run[length:]
            player.play()
    assert next(episodes, None) is None


def counting(capacity, count, **options):
    buffer = ecore.ReplayBuffer(capacity, obs=ecore.Field(), action=ecore.Field(), **options)
    obs = np.arange(count)
    return buffer, buffer.extend(obs, 0, np.full(count, -0.0), obs + 1, False)


def test_a_step_that_goes_from_the_middle_splits_its_run():
    options = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction()}
    buffer, handles = counting(9, 6, **options)
    episodes = buffer.iter_episodes()
    buffer.replace(handles[[0, 3]], 0, [0, 0], [9, 9], False)
    assert [episode["obs"].tolist() for episode in episodes] == [[1, 2], [4, 5]]


def test_rewards_keep_their_bits_and_an_empty_buffer_gives_nothing():
    buffer, _ = counting(9, 3, n_step=3, gamma=0.5)
    assert np.signbit(next(buffer.iter_episodes())["reward"]).all()
    begun = buffer.iter_episodes()
    buffer.clear()
    assert list(begun) == list(buffer.iter_episodes()) == []


def test_another_thread_may_write_between_runs():
    buffer, _ = counting(9, 3)
    episodes = buffer.iter_episodes()
    next(episodes)
    thread = threading.Thread(target=buffer.add, args=(3, 0, 0, 4, False), daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
    assert (len(buffer), list(episodes)) == (4, [])


def test_it_holds_one_run_at_a_time():
    buffer = ecore.ReplayBuffer(1000, obs=ecore.Frames((100, 100)), action=ecore.Field())
    frames = np.zeros((50, 100, 100), np.uint8)
    for _ in range(20):
        buffer.extend(frames, 0, np.zeros(50), frames, np.arange(50) == 49)
    with traced_memory() as traced:
        count = sum(map(bool, buffer.iter_episodes()))
    assert count == 20
    assert 2 * frames.nbytes < traced.peak < 3 * frames.nbytes
