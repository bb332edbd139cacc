"""Small inputs with known answers. Most are faults that users have met in other libraries."""

import contextlib
import gc
import math
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from ecore import Field, Prioritized, ReplayBuffer

PLAIN = Prioritized(alpha=1, epsilon=0)


def make(capacity=8, **options):
    return ReplayBuffer(capacity, **{"obs": Field(), "action": Field(), "seed": 0, **options})


def walk(buffer, rewards, start=0, terminated=False, truncated=False, **options):
    """Adds steps start -> start + 1 -> ..., whose last may end the episode."""
    states = start + np.arange(len(rewards))
    last = states == states[-1]
    return buffer.extend(
        states, states, rewards, states + 1, last & terminated, last & truncated, **options
    )


def test_a_huge_priority_leaves_no_trace_once_it_is_gone():
    buffer = make(sampler=PLAIN)
    first, second = walk(buffer, [0, 0], priority=[1e20, 1])
    buffer.update_priorities(first, 0)
    assert buffer._priority_stats()[1] == 1
    assert (buffer.sample(1000)["handle"] == second).all()


def test_the_last_step_is_drawn():
    buffer = make(sampler=PLAIN)
    only = buffer.add(0, 0, 0, 1, False)
    assert (buffer.sample(5)["handle"] == only).all()
    buffer.add(1, 0, 0, 2, False)
    assert (buffer.sample(100)["handle"] == only).sum() == 50


@pytest.mark.parametrize("poison", [math.nan, math.inf, -1, 1e308])
def test_a_bad_priority_changes_none(poison):
    buffer = make(sampler=PLAIN)
    handles = walk(buffer, [0, 0])
    with pytest.raises(ValueError, match="priorities must be"):
        buffer.update_priorities(handles, [2, poison])
    assert buffer.get_priorities(handles).tolist() == [1, 1]


def test_a_late_update_does_not_reach_the_step_that_took_the_place():
    buffer = make(2, sampler=PLAIN)
    a, _, c = walk(buffer, [0, 0, 0])
    assert buffer.update_priorities(a, 100) == 0
    assert buffer.get_priorities(c) == 1
    assert buffer.get_priorities(buffer.add(0, 0, 0, 0, False)) == 1


def test_the_last_duplicate_wins():
    buffer = make(sampler=PLAIN)
    handles = walk(buffer, [0, 0])
    assert buffer.update_priorities(handles[[0, 0]], [5, 2]) == 2
    assert buffer.get_priorities(handles).tolist() == [2, 1]
    assert buffer._priority_stats()[:3] == (2, 3, 1)


@pytest.mark.parametrize(("normalize", "weight"), [("buffer", 0.25), ("batch", 1)])
def test_weights_are_normalised_as_asked(normalize, weight):
    buffer = make(sampler=Prioritized(alpha=1, epsilon=0, normalize=normalize))
    handles = walk(buffer, [0, 0], priority=[1, 4])
    batches = (buffer.sample(1, beta=1) for _ in range(100))
    assert next(b for b in batches if b["handle"] == handles[1])["weight"] == weight


@pytest.mark.parametrize(("flag", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_a_window_stops_at_a_time_limit_but_still_bootstraps(flag, discount):
    buffer = make(n_step=3, gamma=0.5)
    first, _ = walk(buffer, [1, 2], **{flag: True})
    walk(buffer, [100], start=2)
    row = buffer.get(first)
    assert (row["reward"], row["discount"], row["next_obs"], row[flag]) == (2, discount, 2, True)


def test_a_window_stops_at_the_write_head():
    buffer = make(4, n_step=3, gamma=1)
    row = buffer.get(walk(buffer, [1, 2, 3, 4, 5, 6])[4])
    assert (row["reward"], row["steps"]) == (11, 2)


def test_shared_frames_keep_the_final_observation():
    buffer = make(obs=ecore.Frames((1,)))
    handle = buffer.add([1], 0, 0, [2], False, True)
    buffer.add([100], 0, 0, [101], False)
    assert buffer.get(handle)["next_obs"] == 2


def test_only_the_reset_row_is_dropped():
    buffer = make(num_envs=2, autoreset="next_step")
    buffer.add([1, 10], 0, [0, 0], [2, 11], [True, False], False)
    handles = buffer.add([2, 11], 0, [0, 0], [100, 12], False, False)
    assert handles[0] == -1
    assert buffer.get(buffer.handles())["next_obs"].tolist() == [2, 11, 12]


def test_the_reset_after_a_demonstration_is_dropped_even_if_the_agent_has_taken_over():
    buffer = make(autoreset="next_step", demonstrations=ecore.Demonstrations())
    buffer.add(1, 0, 0, 2, True, pinned=True)
    assert buffer.add(2, 0, 0, 100, False) == -1
    assert buffer.add(100, 0, 0, 101, False, pinned=True) >= 0


def test_end_episodes_clears_a_pending_drop():
    buffer = make(autoreset="next_step")
    buffer.add(1, 0, 0, 2, True)
    buffer.end_episodes()
    assert buffer.add(5, 0, 0, 6, False) >= 0


@pytest.mark.parametrize("told_by", ["info", "episode_end"])
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_lost_life_is_not_a_reset(mode, told_by):
    # Each row is (obs, next_obs, terminated, really over, frame number).
    rows = [(0, 1, 0, 0, 4), (1, 2, 1, 0, 8), (2, 3, 0, 0, 12)]
    if mode == "next_step":
        rows += [(3, 4, 1, 1, 16), (4, 50, 0, 0, 2), (50, 51, 0, 0, 6)]
    else:
        rows += [(3, 50, 1, 1, 2), (50, 51, 0, 0, 6)]
    buffer = make(autoreset=mode)
    for obs, next_obs, terminated, over, frame in rows:
        info = {"final_obs": 4} if over else {}
        told = {"episode_end": over}
        if told_by == "info":
            info["episode_frame_number"], told = frame, {}
        buffer.add(obs, 0, 0, next_obs, terminated, info=info, **told)
    assert buffer.get(buffer.handles())["next_obs"].tolist() == [1, 2, 3, 4, 51]


def test_same_step_leaves_the_callers_array_alone_and_takes_any_form_of_info():
    dense = {"final_obs": np.float32([7, 0])}
    for info in (dense, {"final_obs": np.array([7, None])}, [{"final_obs": 7}, {}]):
        buffer = make(num_envs=2, autoreset="same_step")
        shown = np.float32([100, 11])
        handles = buffer.add([6, 10], 0, [0, 0], shown, [True, False], False, info=info)
        assert buffer.get(handles)["next_obs"].tolist() == [7, 11]
        assert shown.tolist() == [100, 11]


def test_a_subset_of_the_environments_never_takes_another_s_final_observation():
    buffer = make(num_envs=3, autoreset="same_step")
    for info in ({"final_obs": np.float32([10, 11, 12])}, [{"final_obs": 10}] * 3):
        with pytest.raises(ValueError, match="each of the 1 environments"):
            buffer.add([2], 0, [0], [99], True, False, env_ids=[2], info=info)
    assert len(buffer) == 0


def test_the_final_goal_is_the_last_state_and_the_reward_is_recomputed():
    hindsight = ecore.Hindsight(lambda got, want, _: (got == want) - 1.0, strategy="final", k=1e9)
    buffer = make(obs={"achieved_goal": Field(), "desired_goal": Field()}, hindsight=hindsight)
    for state in range(3):
        before, after = ({"achieved_goal": s, "desired_goal": 9} for s in (state, state + 1))
        buffer.add(before, 0, -1, after, False, state == 2)
    batch = buffer.sample(50)
    assert (batch["obs"]["desired_goal"] == 3).all()
    assert (batch["next_obs"]["desired_goal"] == 3).all()
    assert (batch["reward"] == np.where(batch["obs"]["achieved_goal"] == 2, 0, -1)).all()
    assert (buffer.get(buffer.handles())["obs"]["desired_goal"] == 9).all()


def test_an_integer_first_reward_does_not_truncate_later_ones():
    buffer = make()
    handles = [buffer.add(0, 0, reward, 0, False) for reward in (0, 0.5)]
    assert buffer.get(handles)["reward"].tolist() == [0, 0.5]


def test_durations_discount_by_elapsed_time():
    buffer = make(n_step=2, gamma=0.5, durations=True)
    row = buffer.get(walk(buffer, [1, 8], duration=[3, 2])[0])
    assert (row["reward"], row["discount"], row["steps"], row["duration"]) == (2, 2**-5, 2, 3)


def test_a_sequence_is_padded_on_both_sides():
    buffer = make()
    walk(buffer, [9], start=20, terminated=True)
    handles = walk(buffer, [1, 2, 3], start=1, truncated=True)
    walk(buffer, [8], start=30)
    row = buffer.get(handles[1], length=3, burn_in=2)
    assert row["reward"].tolist() == [0, 1, 2, 3, 0]
    assert row["valid"].tolist() == [False, True, True, True, False]
    assert row["step_handle"].tolist() == [-1, *handles, -1]
    row = buffer.get(handles[1], length=3, burn_in=2, cross_episodes=True)
    assert row["reward"].tolist() == [9, 1, 2, 3, 8]
    assert row["first"].tolist() == [True, True, False, False, True]


def test_a_window_never_runs_from_a_demonstration_into_the_agents_steps():
    buffer = make(n_step=3, gamma=1, demonstrations=ecore.Demonstrations())
    agent = walk(buffer, [1])[0]
    shown = walk(buffer, [10], start=0, pinned=True)[0]
    walk(buffer, [2], start=1)
    assert buffer.get([agent, shown])["reward"].tolist() == [3, 10]


def test_demonstrations_outlast_any_number_of_inserts_however_little_room_is_left():
    buffer = make(100_001, demonstrations=ecore.Demonstrations())
    shown = walk(buffer, np.zeros(100_000), pinned=True)
    newest = walk(buffer, np.ones(300_000))[-1]
    assert np.array_equal(buffer.handles(), [*shown, newest])


@pytest.mark.parametrize(("relative", "expected"), [(False, [1.75, 4.25]), (True, [3.25, 4.25])])
def test_demonstrations_get_their_bonus(relative, expected):
    bonus = ecore.Demonstrations(bonus=0.5, relative=relative)
    buffer = make(sampler=Prioritized(epsilon=0.25), demonstrations=bonus)
    handles = [*walk(buffer, [0], pinned=True), *walk(buffer, [0])]
    buffer.update_priorities(handles, [1, 4])
    assert buffer.get_priorities(handles).tolist() == expected


def test_each_channel_follows_its_own_schedule():
    schedule = ecore.LinearSchedule(0, 1, 2)
    buffer = make(sampler={name: Prioritized(alpha=1, epsilon=0, beta=schedule) for name in "ab"})
    walk(buffer, [0, 0], priority=[1, 4])
    weights = [buffer.sample(10, channel=name)["weight"].min() for name in "aaaab"]
    assert weights == [1, 0.5, 0.25, 0.25, 1]
    assert buffer.sample(10, channel="a", step=1)["weight"].min() == 0.5
    assert buffer.sample(10, channel="a", beta=0)["weight"].min() == 1


def test_returns_bootstrap_after_truncation_only():
    buffer = make(gamma=0.5, admission=ecore.WholeEpisodes())
    assert walk(buffer, [1]).tolist() == [-1]
    walk(buffer, [2], start=1, truncated=True, bootstrap=8)
    walk(buffer, [1, 2], terminated=True, bootstrap=8)
    assert buffer.get(buffer.handles())["return"].tolist() == [4, 6, 2, 2]


def test_an_episode_longer_than_the_capacity_keeps_its_newest_steps():
    buffer = make(3, gamma=1, admission=ecore.WholeEpisodes())
    walk(buffer, [1, 2, 3, 4, 5], terminated=True)
    assert buffer.get(buffer.handles())["return"].tolist() == [12, 9, 5]


def test_a_replaced_step_is_cut_from_both_its_neighbours():
    options = {"sampler": PLAIN, "eviction": ecore.PrioritizedEviction(), "snapshots": True}
    buffer = make(n_step=3, gamma=1, **options)
    first, middle, _ = walk(buffer, [1, 2, 4], snapshot=[b"a", b"bb\0", b""])
    renewed = buffer.replace(middle, 7, 50, 2, False, priority=3)
    assert buffer.get([first, renewed])["reward"].tolist() == [1, 50]
    assert (buffer.get(renewed)["obs"], buffer.get_snapshots(renewed)) == (1, b"bb\0")
    assert (buffer.is_live(middle), buffer.get_priorities(renewed)) == (False, 3)


def test_trajectory_energy_adds_clipped_gains_and_wraps_angles():
    def score(states, **options):
        states = np.array(states)
        episode = {"obs": {"achieved_goal": states[:-1]}, "next_obs": {"achieved_goal": states[1:]}}
        return ecore.TrajectoryEnergy(**options)(episode)

    lift_hold_drop = [[0, 0, 1], [0, 0, 1.04], [0, 0, 1.04], [0, 0, 1]]
    assert score(lift_hold_drop, clip=9) == pytest.approx((0.3924 + 0.5) + (0.5 - 0.3924))
    assert score(lift_hold_drop, clip=0.2) == pytest.approx(0.2 + (0.5 - 0.3924))
    across_the_seam = [[0, 0, 0, math.pi - 0.02], [0, 0, 0, 0.02 - math.pi]]
    assert score(across_the_seam, angles=(3,), clip=9) == pytest.approx(0.5)


def test_a_collector_waits_for_the_learner():
    buffer = make(insert_limit=ecore.InsertLimit(0.5, head_start=2, timeout=30))
    collector = threading.Thread(target=lambda: [walk(buffer, [0]) for _ in range(5)])
    collector.start()
    for expected, drawn in ((2, 4), (4, 2), (5, 0)):
        while len(buffer) < expected:
            time.sleep(0.001)
        time.sleep(0.02)
        assert len(buffer) == expected
        buffer.sample(drawn)
    collector.join()


def test_a_collector_gives_up_after_the_timeout_but_demonstrations_do_not_wait():
    limit = ecore.InsertLimit(1, head_start=1, timeout=0.01)
    buffer = make(insert_limit=limit, demonstrations=ecore.Demonstrations())
    walk(buffer, [0])
    with pytest.raises(TimeoutError, match="1 steps were added, and only 0 sampled"):
        walk(buffer, [0])
    walk(buffer, [0], pinned=True)
    assert len(buffer) == 2


def test_threads_that_each_judge_their_own_episodes_lose_none():
    def admit(episode):
        time.sleep(0)  # Lets the others in.
        if episode["action"][-1]:
            raise KeyError("try again")
        return True

    def collect(env):
        for _ in range(100):
            buffer.add(0, 0, 1, 1, False, env_ids=env)
            with contextlib.suppress(KeyError):
                buffer.add(1, 1, 50, 2, True, env_ids=env)
            buffer.add(1, 0, env, 2, True, env_ids=env)

    buffer = make(1000, num_envs=3, admission=ecore.WholeEpisodes(admit=admit))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(collect, range(3)))
    assert sorted(buffer.episodes()["total_reward"]) == [1] * 100 + [2] * 100 + [3] * 100


def test_frequent_cuts_are_counted_and_end_windows():
    buffer = make(100)
    buffer.extend(np.zeros(50), 0, np.zeros(50), np.ones(50), False)
    assert (buffer.sample(9, n_step=3)["steps"] == 1).all()
    assert buffer.num_cuts == 49


def test_handles_stay_stale_after_clear_and_memory_goes_back():
    buffer = make(10**6, sampler=PLAIN)
    empty = buffer.nbytes
    old = walk(buffer, np.zeros(50_000), priority=5)
    assert buffer.nbytes > empty + 10**6
    buffer.clear()
    assert buffer.nbytes <= empty + 2**15 < 10**5
    new = walk(buffer, np.zeros(10))
    assert not buffer.is_live(old).any()
    assert (buffer.get_priorities(new) == 1).all()


def test_a_buffer_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        buffer = make(admission=ecore.WholeEpisodes())
        alive = weakref.ref(buffer)
        del buffer
        assert alive() is None
    finally:
        gc.enable()


def test_the_repr_shows_the_fill_and_the_options_in_use():
    buffer = make(2000, obs=ecore.Frames((4, 2), stack=4, compress=True), n_step=2, gamma=0.5)
    assert repr(buffer) == (
        "ReplayBuffer(0 of 2,000 steps, obs=Frames((4, 2), 'uint8', stack=4, axis=0, "
        "compress=True), action=Field((), 'float32'), sampler=Uniform(draw='independent'), "
        "n_step=2, gamma=0.5)"
    )


@pytest.mark.parametrize("through_a_writer", [False, True])
def test_a_bootstrap_at_the_end_does_not_reach_a_run_that_was_cut_before(through_a_writer):
    fields = {"obs": ecore.Field(), "action": ecore.Field()}
    buffer = ecore.ReplayBuffer(9, **fields, gamma=0.5, admission=ecore.WholeEpisodes())
    with buffer.writer() as writer:
        adder = writer if through_a_writer else buffer
        adder.add(0, 0, 0, 1, False, bootstrap=2)
        adder.add(5, 0, 0, 6, False)
        adder.end_episodes(bootstrap=10)
    assert buffer.get(buffer.handles())["return"].tolist() == [1, 5]
