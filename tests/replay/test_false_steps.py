"""A loop that would store a step that never happened is refused, with the remedy named."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer
from tests.support.counting import assert_all_real, counters, fill, play, rollout

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SCALARS = {"obs": Field(), "action": Field()}
COUNTED = {"obs": Field(1), "action": Field(), "num_envs": 2}


@pytest.fixture(params=["buffer", "writer"])
def target_of(request):
    """Runs the test on a buffer itself, and through its writer, which must refuse at once too."""
    kept = []  # A writer does not keep its buffer alive.

    def target(buffer):
        kept.append(buffer)
        return buffer if request.param == "buffer" else buffer.writer()

    return target


def settled(target, buffer):
    if target is not buffer:
        target.flush()
    return buffer


def test_a_reset_row_is_refused_where_no_mode_was_stated(target_of):
    target = target_of(buffer := ReplayBuffer(100, **COUNTED))
    with pytest.raises(ValueError, match=r"environment 0 .* autoreset='next_step'"):
        fill(target, counters(), 30)
    assert_all_real(settled(target, buffer), count=10)
    with pytest.raises(ValueError, match="in row 5 of environment 0"):
        ReplayBuffer(100, **COUNTED).extend(*rollout(counters(), 30))


@pytest.mark.parametrize("autoreset", [None, "next_step", "same_step", "disabled"])
@pytest.mark.parametrize("pay", [0, 1])
def test_a_final_observation_is_used_in_every_mode(autoreset, pay, target_of):
    target = target_of(buffer := ReplayBuffer(100, **COUNTED, autoreset=autoreset))
    fill(target, counters("SameStep", pay=pay), 30)
    assert_all_real(settled(target, buffer), count=60)


def test_disabled_is_believed():
    buffer = ReplayBuffer(100, **COUNTED, autoreset="disabled")
    fill(buffer, counters(), 30)
    assert len(buffer) == 60


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_truncated_is_required_under_autoreset(mode):
    buffer = ReplayBuffer.for_env(envs := counters(mode), 100)
    for step, info in play(envs, 30):
        with pytest.raises(TypeError, match="truncated must be given"):
            buffer.add(*step[:5], info=info)
        buffer.add(*step[:5], info=info, episode_end=step[5])
    assert_all_real(buffer)
    with pytest.raises(TypeError, match="truncated must be given"):
        buffer.extend(*rollout(envs, 3)[:5])


def test_so_it_is_for_one_environment_that_resets_itself():
    env = gym.wrappers.Autoreset(gym.make("CartPole-v1"))
    buffer = pickle.loads(pickle.dumps(ReplayBuffer.for_env(env, 9)))
    with pytest.raises(TypeError, match="truncated must be given"):
        buffer.add(np.zeros(4), 0, 1, np.ones(4), False)


@pytest.mark.heavy
def test_the_info_of_ale_py_is_required(target_of):
    envs = pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 1, num_threads=1)
    step, _ = next(play(envs, 1))
    with pytest.raises(TypeError, match="info must be given"):
        target_of(ReplayBuffer.for_env(envs, 9)).add(*step)


@pytest.mark.parametrize("chunk", [1, 7, 60])
@pytest.mark.parametrize("pay", [0, 1])
def test_extend_drops_a_raw_rollouts_reset_rows(chunk, pay, target_of):
    target = target_of(buffer := ReplayBuffer.for_env(envs := counters(pay=pay), 200))
    columns = rollout(envs, 60)
    for start in range(0, 60, chunk):
        target.extend(*(column[start : start + chunk] for column in columns))
    assert_all_real(settled(target, buffer), count=100)


def test_a_raw_same_step_rollout_is_refused(target_of):
    target = target_of(buffer := ReplayBuffer.for_env(envs := counters("SameStep"), 100))
    columns = rollout(envs, 12)
    with pytest.raises(ValueError, match="Put the final observations from info"):
        target.extend(*columns)
    columns[3] = columns[0] + 1
    target.extend(*columns)
    assert_all_real(settled(target, buffer), count=24)


def test_rows_without_an_environment_axis_are_all_real_in_extend():
    obs, ends = np.arange(301), np.arange(300) % 30 == 29
    buffer = ReplayBuffer(300, **SCALARS, autoreset="next_step")
    buffer.extend(obs[:-1], np.zeros(300), 1.0 * ends, obs[1:], ends)
    assert len(buffer) == 300


def never(episode):
    return False


OPTIONS = [
    {},
    {"capacity": 1},
    {"admission": ecore.WholeEpisodes(admit=never)},
    {"demonstrations": ecore.Demonstrations()},
    {"obs": ecore.Frames(1, "float32", compress=True)},
    {"reward": Field(1)},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_the_row_after_an_end_is_judged_by_where_it_starts_even_after_a_resume(options):
    saved = ReplayBuffer.for_env(counters(), **{"capacity": 100} | options)
    fill(saved, counters(), 5)

    def taken(*step):
        buffer = pickle.loads(pickle.dumps(saved))
        handles = buffer.add([[step[0]]] * 2, 0, [step[1]] * 2, [[9]] * 2, step[2], False)
        return buffer.num_waiting == 2 or buffer.is_live(handles).any()

    assert [taken(5, 0, False), taken(5, 1, False), taken(700, 1, False)] == [False, False, True]
    assert taken(5, 0, True) != ("admission" in options)
    with pytest.raises(ValueError, match=r"call end_episodes\(\) first"):
        taken(700, 0, False)
    saved.end_episodes()
    assert taken(700, 0, False)


def test_a_cut_in_another_environment_shows_a_manual_reset(target_of):
    target = target_of(buffer := ReplayBuffer(100, **COUNTED, autoreset="next_step"))
    target.add([1, 11], 0, [0, 0], [2, 12], [True, False], False)
    with pytest.raises(ValueError, match="end_episodes"):
        target.add([21, 12], 0, [0, 0], [22, 13], False, False)
    target.add([21, 31], 0, [0, 0], [22, 32], False, False)
    assert_all_real(settled(target, buffer), count=4)


def test_cuts_show_nothing_in_a_loop_whose_steps_never_follow(target_of):
    target = target_of(buffer := ReplayBuffer(100, **COUNTED, autoreset="next_step"))
    for time in range(0, 9, 3):
        target.add([time] * 2, 0, [0, 0], [time + 1] * 2, [time == 6, False], False)
    with pytest.raises(ValueError, match="pass the last next_obs unchanged"):
        target.add([9, 9], 0, [0, 0], [100, 10], False, False)
    assert_all_real(settled(target, buffer), count=6)


def test_an_observation_wrapper_is_refused_unless_it_has_a_step_of_its_own():
    class Batched(gym.Env):
        is_vector_env, num_envs = True, 2
        single_observation_space = single_action_space = gym.spaces.Discrete(2)

    class Shifted(gym.ObservationWrapper):
        def observation(self, obs):
            return obs + 1

    class Careful(Shifted):
        def step(self, action):
            raise NotImplementedError

    with pytest.raises(ValueError, match=r"Shifted changes .* not the final"):
        ReplayBuffer.for_env(Shifted(Batched()), 9)
    assert ReplayBuffer.for_env(Careful(Batched()), 9).autoreset == "same_step"


@pytest.mark.parametrize(
    "obs", [Field(1), Field(1, "float64"), ecore.Frames(1, "float32")], ids=str
)
def test_an_environment_that_reuses_its_array_is_refused_at_the_second_step(obs, target_of):
    envs = counters(copy=False, length=50)
    target = target_of(buffer := ReplayBuffer.for_env(envs, 100, obs=obs))
    with pytest.raises(ValueError, match="Copy each observation"):
        fill(target, envs, 2)
    assert len(settled(target, buffer)) == 2
    target.end_episodes()
    buffer.clear()
    for step, _ in play(envs, 60, keep=copy.deepcopy):
        target.add(*step)
    assert_all_real(settled(target, buffer))


def test_no_false_step_is_stored_if_only_the_reset_gives_a_fresh_array():
    buffer, shared = ReplayBuffer(9, obs=Field(1), action=Field()), np.ones(1)
    buffer.add(np.zeros(1), 0, 0, shared, False)
    shared += 1
    with pytest.raises(ValueError, match="same memory"):
        buffer.add(shared, 0, 0, shared, False)
    assert_all_real(buffer, count=1)


def test_a_copy_of_next_obs_for_the_call_alone_does_not_hide_a_reused_array(target_of):
    target = target_of(ReplayBuffer.for_env(envs := counters(copy=False, length=50), 100))
    steps = ((*step[:3], step[3].copy(), *step[4:]) for step, _ in play(envs, 2))
    target.add(*next(steps))
    with pytest.raises(ValueError, match="Copy each observation"):
        target.add(*next(steps))


def test_a_loop_that_does_not_copy_the_observation_from_reset_is_refused(target_of):
    target, shared = target_of(ReplayBuffer(9, obs=Field(1), action=Field())), np.zeros(1)
    target.add(shared - 1, 0, 0, shared, True)
    shared[:] = 101  # The reset showed 100 here, and then the step overwrote that.
    with pytest.raises(ValueError, match=r"reset\(\)'s too"):
        target.add(shared, 0, 0, shared, False)


@pytest.mark.parametrize("autoreset", ["next_step", "same_step", "disabled"])
def test_a_goal_may_be_one_array_for_a_whole_episode(autoreset):
    buffer = ReplayBuffer(9, obs={"goal": Field(1)}, action=Field(), autoreset=autoreset)
    old, new = {"goal": np.zeros(1)}, {"goal": np.ones(1)}
    if autoreset == "next_step":
        buffer.add(old, 0, 0, old, True)
        buffer.add(old, 0, 0, new, False)
    else:
        buffer.add(old, 0, 0, new, True, info={"final_obs": old})
    buffer.add(new, 0, 0, new, False)
    assert buffer.get(buffer.handles())["next_obs"]["goal"].tolist() == [[0], [1]]


def test_views_of_a_reused_array_are_refused_for_each_environment_alone():
    buffer, shared = ReplayBuffer(9, obs=Field(2), action=Field(), num_envs=3), np.zeros((3, 2))
    for env in range(3):
        buffer.add(shared[env], 0, 0, shared[env], False, env_ids=env)
    shared += 1
    with pytest.raises(ValueError, match=r"obs and next_obs are the same .* in environment 1"):
        buffer.add(shared[1], 0, 0, shared[1], False, env_ids=1)


@pytest.mark.parametrize("reused", ["dict", "leaf", "list"])
def test_the_reused_part_of_a_dict_is_named(reused):
    buffer = ReplayBuffer(100, obs={"goal": Field(1), "arm": Field(1)}, action=Field())
    arm = [0] if reused == "list" else np.zeros(1)
    obs = {"goal": np.ones(1), "arm": arm}

    def step(time):
        arm[0] = time
        if reused == "dict":
            obs["arm"] = arm.copy()
        buffer.add(obs, 0, 0, obs if reused == "dict" else dict(obs), False)

    step(0)
    with pytest.raises(ValueError, match=r"obs\['arm'\] and next_obs\['arm'\]"):
        step(1)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_new_views_of_a_reused_tensor_are_refused(dtype):
    torch = pytest.importorskip("torch")
    camera = torch.zeros(2, 4, dtype=getattr(torch, dtype))
    buffer = ReplayBuffer(100, obs=Field(3), action=Field(), num_envs=2)
    buffer.add(camera[:, :3], 0, [0, 0], camera[:, :3], False)
    with pytest.raises(ValueError, match="same memory"):
        buffer.add(camera.add_(1)[:, :3], 0, [0, 0], camera[:, :3], False)


def test_a_reused_array_is_noticed_after_a_long_still_start():
    buffer, shared = ReplayBuffer(9, obs=Field(1), action=Field()), np.zeros(1, np.float32)
    for _ in range(400):
        buffer.add(shared, 0, 0, shared, False)
    shared += 1
    with pytest.raises(ValueError, match="same memory"):
        buffer.add(shared, 0, 0, shared, False)


def test_one_array_may_stand_for_both_where_nothing_is_lost():
    buffer, context = ReplayBuffer(100, obs=Field(2), action=Field()), np.zeros(2, np.float32)
    for step in range(10):
        context[:] = step
        buffer.add(context, 0, 1, context, True)
    for step in range(10):
        context[:] = step
        buffer.add(context, 0, 1, context, False)
        buffer.add(context, 0, 1, context, False)
        buffer.end_episodes()
    for step in range(10):
        fresh = np.full(2, step, np.float32)
        buffer.add(fresh, 0, 1, fresh, False)
    assert len(buffer) == 40


def taking_turns(envs, length):
    obs = (1000 * np.arange(envs) + np.arange(length)[:, None]).reshape(-1, 1)
    return obs, np.zeros(len(obs)), np.ones(len(obs)), obs + 1, obs[:, 0] % 1000 == length - 1


@pytest.mark.parametrize("envs", [2, 300])
@pytest.mark.parametrize("obs", [Field(1), ecore.Frames(1, "float32")], ids=str)
@pytest.mark.parametrize("options", [{"n_step": 3}, {"admission": ecore.WholeEpisodes()}], ids=str)
def test_environments_that_share_a_stream_are_refused_before_a_return_is_wrong(envs, obs, options):
    buffer = ReplayBuffer(9000, obs=obs, action=Field(), gamma=1, **options)
    with pytest.raises(ValueError, match="declare num_envs"):
        buffer.extend(*taking_turns(envs, 10))
    assert len(buffer) == buffer.num_waiting == 0
    with pytest.raises(ValueError, match="declare num_envs"):
        list(map(buffer.add, *taking_turns(envs, 10)))
    assert (len(buffer) if "admission" in options else buffer.num_waiting) == 0


def test_turns_of_several_steps_are_refused_too():
    buffer = ReplayBuffer(99, **SCALARS, n_step=3, gamma=1)
    for start in (0, 1000, 5, 1005):
        buffer.extend(np.arange(5) + start, 0, np.ones(5), np.arange(1, 6) + start, False)
    with pytest.raises(ValueError, match="declare num_envs"):
        buffer.add(10, 0, 1, 11, False)


def test_one_step_data_may_be_in_any_order_until_windows_are_drawn():
    buffer = ReplayBuffer(20, obs=Field(1), action=Field())
    buffer.extend(*taking_turns(2, 10))
    assert len(buffer.sample(8)["obs"]) == 8
    for draw in (lambda: buffer.sample(8, n_step=2), lambda: buffer.sample_sequences(8, 2)):
        with pytest.raises(ValueError, match="a stored step does not follow"):
            draw()
    buffer.extend(*taking_turns(1, 20))
    assert buffer.sample(64, n_step=2)["steps"].max() == 2


@pytest.mark.parametrize("options", [{}, {"n_step": 3}, {"admission": ecore.WholeEpisodes()}])
def test_unannounced_resets_are_accepted_even_if_episodes_stop_where_others_start(options):
    buffer, random = ReplayBuffer(999, **SCALARS, gamma=0.9, **options), np.random.default_rng(0)
    for _ in range(50):
        cells = random.integers(3, size=6)
        for time in range(5):
            buffer.add(cells[time], 0, 0, cells[time + 1], False)
    assert buffer.num_cuts > 20
    assert len(buffer) > 200
    assert buffer.sample(64, n_step=3)["steps"].max() == 3


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_copy_knows_the_resets_that_its_original_has_seen(n_step):
    buffer = ReplayBuffer(3, **SCALARS, n_step=n_step, gamma=1)
    for start in (3, 1, 2):
        buffer.extend([start, 7], 0, [0, 0], [7, 8], False)
        buffer.sample_sequences(1, 2)
    # Stopping at 1, and starting there two steps later, would look like a turn. But an episode,
    # which is gone by then, has started at 1 before.
    buffer.extend([8, 9], 0, [0, 0], [9, 1], False)
    early_copy = copy.deepcopy(buffer)
    for one in (buffer, early_copy):
        one.add(2, 0, 0, 5, False)
        one.add(1, 0, 0, 6, False)
    for one in (early_copy, copy.deepcopy(buffer)):
        assert set(one.sample(64, n_step=2)["obs"].tolist()) == {9, 2, 1}


def test_a_copy_refuses_the_turn_that_its_original_would():
    buffer = ReplayBuffer(9, obs=Field(1), action=Field(), n_step=3, gamma=1)
    first, second, third, *_ = zip(*taking_turns(2, 10), strict=True)
    buffer.add(*first)
    buffer.add(*second)
    with pytest.raises(ValueError, match="declare num_envs"):
        copy.deepcopy(buffer).add(*third)


def test_sums_of_rewards_past_float32_are_refused():
    buffer = ReplayBuffer(9, **SCALARS, n_step=2, gamma=1)
    handles = buffer.extend([0, 1], 0, [3e38, 3e38], [1, 2], False)
    for read in (lambda: buffer.get(handles), lambda: buffer.sample(64)):
        with pytest.raises(ValueError, match="must fit float32"):
            read()
    assert np.isfinite(buffer.get(handles, n_step=1)["reward"]).all()
    whole = ReplayBuffer(9, **SCALARS, gamma=1, admission=ecore.WholeEpisodes())
    whole.add(0, 0, 3e38, 1, False)
    with pytest.raises(ValueError, match="a return must be within float32"):
        whole.add(1, 0, 3e38, 2, True)
    assert (len(whole), whole.num_waiting) == (0, 1)


def test_an_integer_that_a_float_field_would_round_is_refused():
    buffer = ReplayBuffer(9, **SCALARS)
    with pytest.raises(ValueError, match=r"16777217|16,777,217"):
        buffer.add(2**24 + 1, 0, 0, 0, True)
    assert buffer.get(buffer.add(2**30, 0, 0, 0, True))["obs"] == 2**30
