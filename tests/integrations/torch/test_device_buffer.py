"""DeviceReplayBuffer never waits for its device, refuses what is wrong, and resumes exactly."""

import copy
import io
import multiprocessing.context
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from ecore import Field

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ecore.integrations.torch import DeviceReplayBuffer  # noqa: E402

pytestmark = pytest.mark.heavy

ENVS = 4
PRIORITIZED = ecore.Prioritized(beta=ecore.LinearSchedule(0.4, 1, 10))
#: Between them, these reach every path of the hot calls.
VARIANTS = pytest.mark.parametrize(
    "options",
    [
        {"autoreset": "next_step"},
        {"autoreset": "same_step", "n_step": 3, "gamma": 0.9, "sampler": PRIORITIZED},
    ],
    ids=["uniform", "prioritized"],
)


def on_gpu(test):
    """These tests have never run: no GPU was at hand."""
    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
    return pytest.mark.gpu(skip(test))


def new_buffer(capacity=40, **options):
    fields = {"obs": {"x": Field(2, torch.bfloat16)}, "action": Field(1), "num_envs": ENVS}
    return DeviceReplayBuffer(capacity, **fields | {"seed": 0} | options)


def scalars(**options):
    return DeviceReplayBuffer(100, **{"obs": Field(), "action": Field()} | options)


def arguments(time, device="cpu"):
    """A step in which each state is the time. Environment e ends an episode every e + 3 steps."""
    now = torch.full((ENVS, 2), float(time), device=device)
    ends = time % (torch.arange(ENVS, device=device) + 3) == 2
    return {
        "obs": {"x": now},
        "action": now[:, :1] / 2,
        "reward": now[:, 0].double(),
        "next_obs": {"x": now + 1},
        "terminated": ends,
        "truncated": False,
        "info": {"final_obs": {"x": now + 1}},
    }


def turn(buffer, step):
    buffer.add(**step)
    batch = buffer.sample(16)
    return batch, buffer.update_priorities(batch["handle"], batch["reward"].abs())


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@VARIANTS
def test_it_runs_on_the_meta_device_where_no_value_can_be_read(options):
    buffer, twin = new_buffer(device="meta", **options), new_buffer(**options)
    (batch, live), (real, _) = turn(buffer, arguments(0, "meta")), turn(twin, arguments(0))
    buffer.end_episodes(torch.arange(2, device="meta"))
    assert live.is_meta
    assert buffer.nbytes == twin.nbytes
    for one in batch, buffer.get(batch["handle"]):
        assert one["obs"]["x"].dtype == torch.bfloat16
        assert all(one[k].is_meta and one[k].shape == real[k].shape for k in ("reward", "handle"))


@VARIANTS
def test_each_hot_call_compiles_to_one_graph_and_does_the_same(options):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    buffer, twin = new_buffer(**options), new_buffer(**options)
    backend = CompileCounterWithBackend("aot_eager")
    add, sample, update = (
        torch.compile(call, fullgraph=True, backend=backend)
        for call in (buffer.add, buffer.sample, buffer.update_priorities)
    )
    for time in range(14):
        add(**arguments(time))
        batch = sample(16)
        live = update(batch["handle"], batch["reward"].abs())
        assert_equal((batch, live), turn(twin, arguments(time)))
    assert backend.frame_count == 3
    add(**arguments(14) | {"reward": torch.full((ENVS,), torch.nan).double()})
    with pytest.raises(ValueError, match="reward must be finite"):
        len(buffer)


def test_the_calls_options_compile_too():
    torch.compiler.reset()
    buffer, twin = new_buffer(sampler=PRIORITIZED), new_buffer(sampler=PRIORITIZED)

    def calls(buffer, x, ids, beta):
        buffer.add({"x": x}, x[:, 0], x[:, 0], {"x": x + 1}, 0, env_ids=ids, priority=2.0)
        return buffer.sample(
            4, beta=beta, n_step=2, gamma=0.5, fields=["obs.x", "weight", "reward"]
        )

    compiled = torch.compile(calls, fullgraph=True, backend="eager")
    for time in range(3):
        given = torch.full((2, 2), float(time)), torch.tensor([3, 1]), 0.1 * time
        assert_equal(compiled(buffer, *given), calls(twin, *given))


@VARIANTS
def test_no_hot_call_passes_over_the_capacity(options):
    touched = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if not (operation.is_view or operation.__name__.startswith("index")):
                touched.extend(one.numel() for one in (*args, result) if torch.is_tensor(one))
            return result

    buffer = new_buffer(10**8, device="meta", **options)
    with Sizes():
        turn(buffer, arguments(0, "meta"))
    assert 16 <= max(touched) < 1000


def test_each_observation_is_stored_once():
    buffer = scalars(obs=Field(1000))
    for time in range(150):
        buffer.add(torch.full((1000,), time), 0, 0, torch.full((1000,), time + 1), False)
    assert len(buffer) == 100
    assert 100 * 4000 < buffer.nbytes < 105 * 4000


@on_gpu
@VARIANTS
def test_on_a_gpu_no_hot_call_synchronises(options):
    buffer, twin = new_buffer(device="cuda", **options), new_buffer(**options)
    for time in range(14):
        step = arguments(time, "cuda") | {"action": np.full((ENVS, 1), time / 2)}
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = turn(buffer, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(result, turn(twin, arguments(time)), check_device=False)
    buffer.add(**arguments(14, "cuda") | {"reward": np.full(ENVS, np.nan)})
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="reward must be finite"):
        buffer.sample(1)


@on_gpu
@VARIANTS
def test_on_a_gpu_a_turn_can_be_captured_in_a_cuda_graph(options):
    buffer, twin = new_buffer(device="cuda", **options), new_buffer(**options)
    step = arguments(0, "cuda")
    turn(buffer, step)
    turn(twin, arguments(0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = turn(buffer, step)
    for time in range(1, 14):
        leaves = (torch.utils._pytree.tree_leaves(one) for one in (step, arguments(time)))
        for static, new in zip(*leaves, strict=True):
            if torch.is_tensor(static):
                static.copy_(new)
        graph.replay()
        torch.testing.assert_close(result, turn(twin, arguments(time)), check_device=False)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", [0, np.nan], "reward must be finite"),
        ("reward", [0, 1e300], "reward must fit its dtype"),
        ("action", [0, 256], "action must fit"),
        ("action", np.array([0, -1], "i1"), "action must fit"),
        ("next_obs", [2, 2**24 + 1], "next_obs must fit"),
        ("terminated", [0, 0.5], "terminated must fit"),
        ("priority", [1, -1], "priority must be finite"),
        ("priority", [1, 1e308], "priority must be finite"),
        ("env_ids", [0, 2], "env_ids must be distinct and below"),
    ],
)
def test_a_row_with_a_bad_value_is_left_out_and_a_later_call_raises_once(name, value, message):
    sampler = ecore.Prioritized(alpha=1)
    buffer = scalars(action=Field((), "uint8"), num_envs=2, sampler=sampler, n_step=3, gamma=1)

    def add(time, **changes):
        row = {"obs": [time] * 2, "action": 0, "reward": [1, 1], "next_obs": [time + 1] * 2}
        return buffer.add(**row | {"terminated": False} | changes)

    first = add(0)
    assert (add(1, **{name: torch.from_numpy(np.asarray(value))}) >= 0).tolist() == [True, False]
    with pytest.raises(ValueError, match=f"{message}.* 1 .*earlier call"):
        add(2)
    assert len(buffer) == 3
    add(2)
    assert buffer.get(first)["steps"].tolist() == [3, 1]


def test_bad_priorities_are_skipped_and_other_faults_of_a_draw_are_raised_later():
    buffer = scalars(sampler=ecore.Prioritized(epsilon=0), n_step=2, gamma=1)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    handles = torch.stack([buffer.add(t, 0, 3e38, t + 1, False) for t in range(2)])
    assert buffer.update_priorities(handles, torch.tensor([[5], [torch.inf]])) == 1
    with pytest.raises(ValueError, match=r"priorities must be finite.* number 1"):
        buffer.sample(1)
    assert buffer.get(handles, n_step=1, fields="priority")["priority"].tolist() == [5, 1]
    for options, message in ({}, "overflowed"), ({"beta": torch.tensor(-1)}, "beta must"):
        buffer.sample(8, **options)
        with pytest.raises(ValueError, match=message):
            len(buffer)
    buffer.update_priorities(handles, [0, 0])
    batch = buffer.sample(2, n_step=1)
    assert (batch["handle"].tolist(), batch["weight"].tolist()) == ([-1, -1], [0, 0])
    with pytest.raises(ValueError, match="every priority 0"):
        len(buffer)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reward": torch.zeros(3)}, ValueError, r"reward must have shape \(4,\), got \(3,\)"),
        ({"obs": {"x": torch.zeros(2, 4)}}, ValueError, r"obs\['x'\] must have shape"),
        ({"obs": torch.zeros(4, 2)}, TypeError, "obs must be a dict"),
        ({"next_obs": {"y": 0}}, ValueError, "next_obs must have the keys"),
        ({"action": torch.zeros(4, 1, dtype=torch.cfloat)}, TypeError, "action must fit"),
        ({"action": np.full((4, 1), "a")}, TypeError, "action"),
        ({"env_ids": torch.arange(4.0)}, TypeError, "env_ids must fit"),
        ({"env_ids": torch.ones(4, dtype=bool)}, TypeError, "mask"),
        ({"extras": 1}, ValueError, "extras"),
        ({"truncated": None}, TypeError, "truncated must be given"),
        ({"info": 3}, TypeError, "info must be a dict"),
        ({"info": {"final_obs": {"x": torch.zeros(1, 2)}}}, ValueError, "must have shape"),
        ({"info": {"episode_frame_number": 1, "env_id": 0}}, TypeError, "episode_end"),
        ({"duration": 1}, TypeError, "duration"),
    ],
)
def test_a_bad_shape_or_dtype_raises_at_once_and_changes_nothing(changes, error, message):
    buffer = new_buffer(autoreset="same_step")
    buffer.add(**arguments(0))
    before = pickle.dumps(buffer)
    with pytest.raises(error, match=message):
        buffer.add(**arguments(1) | changes)
    assert_equal(turn(buffer, arguments(1)), turn(pickle.loads(before), arguments(1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": ecore.Frames((8, 8))}, "obs must be a Field.*Frames"),
        ({"obs": {"words": ecore.Text()}}, "words.*Text"),
        ({"extras": ecore.Ragged((2,))}, "extras.*Ragged"),
        ({"sampler": ecore.Uniform(draw="distinct")}, "distinct"),
        ({"sampler": {"a": ecore.Uniform()}}, "sampler must be one"),
        ({"sampler": ecore.EpisodePrioritized(len)}, "EpisodePrioritized"),
        ({"admission": ecore.WholeEpisodes()}, "admission"),
        ({"num_envs": 101}, "at least num_envs"),
        ({"n_step": 2}, "gamma must be given"),
        ({"obs": Field((2**20, 2**15))}, "GB when full"),
    ],
)
def test_other_options_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scalars(**options)


@pytest.mark.parametrize("name", ["n_step", "gamma", "sampler", "device"])
def test_an_assignment_to_an_option_is_refused(name):
    with pytest.raises(AttributeError, match=f"pass {name}="):
        setattr(scalars(), name, 1)


def test_a_window_costs_no_more_than_an_environments_share():
    buffer = scalars(n_step=2**31 - 1, gamma=1)
    for time in range(3):
        buffer.add(time, 0, 1, time + 1, time == 2)
    batch = buffer.sample(4096)
    assert_equal(batch["reward"], 3 - batch["obs"])


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float64"])
def test_large_batches_are_exact_and_fresh(dtype):
    buffer = scalars(obs=Field((2, 2**15), dtype))
    obs = (torch.rand(2, 2**15) < 0.5).to(getattr(torch, dtype))
    buffer.add(obs, 0, 1, obs.flip(0), False)
    kept = buffer.sample(64, fields=["obs", "reward", "step_rewards"])
    buffer.sample(64)["obs"].zero_()
    kept["step_rewards"].zero_()
    assert torch.equal(kept["obs"], obs.expand(64, -1, -1))
    assert kept["reward"].all()


def test_narrowed_handles_are_refused():
    buffer = scalars()
    handle = buffer.add(0, 0, 0, 1, False)
    with pytest.raises(TypeError, match="int64"):
        buffer.update_priorities(handle.int(), 1)


def test_for_env_keeps_images_as_fields_and_refuses_frames():
    gym = pytest.importorskip("gymnasium")
    env = gym.make("CartPole-v1")
    env.observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    buffer, image = DeviceReplayBuffer.for_env(env, 4), env.observation_space.sample()
    assert buffer.get(buffer.add(image, 0, 0, ~image, True))["obs"].tolist() == image.tolist()
    with pytest.raises(TypeError, match="Frames"):
        DeviceReplayBuffer.for_env(env, 4, obs=ecore.Frames((16, 16, 3)))


@pytest.mark.parametrize("in_dict", [False, True])
def test_an_observation_that_the_environment_overwrites_is_never_stored_again(in_dict):
    buffer, obs, refusals = new_buffer(), {"x": torch.zeros(ENVS, 2)}, 0
    for _ in range(9):
        if in_dict:
            obs["x"] = obs["x"] + 1
            next_obs = obs
        else:
            next_obs = {"x": obs["x"].add_(1)[:]}
        buffer.add(obs, torch.zeros(ENVS), torch.zeros(ENVS), next_obs, False)
        try:
            assert len(buffer) == ENVS
        except ValueError as error:
            refusals += "overwritten" in str(error)
    assert refusals == 8


def test_a_clone_of_next_obs_for_the_call_alone_does_not_hide_an_overwritten_obs():
    buffer, shared = scalars(num_envs=2), torch.zeros(2)
    handles = [buffer.add(shared, 0, [0, 0], shared.add_(1).clone(), False) for _ in range(2)]
    assert handles[1].tolist() == [-1, -1]
    with pytest.raises(ValueError, match="overwritten"):
        len(buffer)


def test_a_loop_that_does_not_clone_the_observation_from_reset_is_refused():
    buffer, shared = scalars(), torch.zeros(1)
    buffer.add(shared - 1, 0, 0, shared, True)
    shared.fill_(101)  # The reset showed 100 here, and then the step overwrote that.
    assert buffer.add(shared, 0, 0, shared, False) == -1
    with pytest.raises(ValueError, match=r"reset\(\)'s too"):
        len(buffer)


def test_a_goal_that_is_one_tensor_for_a_whole_episode_is_not_refused():
    buffer, (old, new) = scalars(autoreset="same_step"), torch.tensor([[1.0], [2.0]])
    buffer.add(old, 0, 0, new, True, info={"final_obs": old})
    buffer.add(new, 0, 0, new, False)
    assert len(buffer) == 2


def test_two_tensors_that_are_refilled_for_each_call_are_not_refused():
    buffer, obs, next_obs = scalars(num_envs=2), torch.zeros(2), torch.zeros(2)
    # Both move, both stay, and then the first is reset unannounced and stays.
    for start, end in ([0, 0], [1, 1]), ([1, 1], [1, 1]), ([7, 1], [7, 2]):
        obs.copy_(torch.tensor(start))
        buffer.add(obs, 0, [0, 0], next_obs.copy_(torch.tensor(end)), False)
    assert len(buffer) == 6


@pytest.mark.parametrize("n_step", [1, 3])
def test_environments_that_share_a_stream_are_refused_where_windows_are_drawn(n_step):
    buffer = scalars(n_step=n_step, gamma=1)
    for state in 0, 100, 1:
        buffer.add(state, 0, 1, state + 1, False)
    if n_step == 1:
        assert len(buffer.sample(4)["obs"]) == 4
        buffer.sample(4, n_step=3)
    with pytest.raises(ValueError, match="share one stream"):
        len(buffer)


def test_bits_are_kept_and_no_graph_or_input_is_held():
    buffer = scalars(obs=Field(3, "float64"), n_step=2, gamma=1)
    odd = torch.tensor([torch.nan, -0.0, 1e-320], dtype=torch.float64, requires_grad=True)
    handle = buffer.add(odd * 1, 0, 1, odd, False)
    buffer.add(odd.clone(), 0, 1, odd.clone(), False)
    batch = buffer.get(handle)
    assert batch["steps"] == 2
    assert batch["next_obs"].numpy().tobytes() == odd.detach().numpy().tobytes()


def test_tensordicts_and_empty_calls_work():
    tensordict = pytest.importorskip("tensordict")
    buffer, step = new_buffer(sampler=PRIORITIZED, n_step=2, gamma=1), arguments(0)
    buffer.add(**step | {"obs": tensordict.TensorDict(step["obs"], ENVS)})
    none = torch.zeros(0, 2)
    assert buffer.add({"x": none}, [], [], {"x": none}, False, env_ids=[]).shape == (0,)
    assert buffer.update_priorities(buffer.sample(0)["handle"], []) == 0
    assert len(buffer) == ENVS


def through_state_dict(buffer, **options):
    file, twin = io.BytesIO(), new_buffer(**options)
    torch.save(buffer.state_dict(), file)
    twin.add(**arguments(50))
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return twin


@VARIANTS
def test_a_loaded_or_copied_buffer_goes_on_exactly(options):
    buffer = new_buffer(**options)
    for time in range(15):
        turn(buffer, arguments(time))
    twins = [through_state_dict(buffer, **options, seed=1), copy.deepcopy(buffer)]
    for time in range(15, 30):
        result = turn(buffer, arguments(time))
        for twin in twins:
            assert_equal(turn(twin, arguments(time)), result)


class Counting(DeviceReplayBuffer):
    def __init__(self):
        super().__init__(10, obs=Field(), action=Field())
        self._count, self.itself = 3, self


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_keeps_a_subclass_and_its_attributes(clone):
    buffer = Counting()
    buffer.add(0, 0, 0, 1, False)
    twin = clone(buffer)
    assert (type(twin), twin._count, len(twin)) == (Counting, 3, 1)
    assert twin.itself is twin


def test_runs_that_load_an_unseeded_buffer_draw_differently_but_its_copy_does_not():
    buffer = new_buffer(seed=None)
    buffer.add(**arguments(0))
    others = [through_state_dict(buffer, seed=None) for _ in range(2)] + [copy.deepcopy(buffer)]
    draws = [tuple(one.sample(64)["handle"].tolist()) for one in (*others, buffer)]
    assert len(set(draws)) == 3
    assert draws[2] == draws[3]


def test_a_state_that_does_not_fit_is_refused():
    buffer = new_buffer()
    buffer.add(**arguments(0))
    for state, message in [
        (new_buffer(80).state_dict(), "capacity, 40, got 80"),
        (new_buffer(action=Field(1, "int32")).state_dict(), "fields"),
        (new_buffer(sampler=PRIORITIZED).state_dict(), "sampler"),
        (new_buffer().state_dict() | {"end": torch.zeros(ENVS)}, "'end'"),
        (new_buffer().state_dict() | {"version": 99}, "version 99: upgrade"),
        ({"weight": torch.zeros(1)}, "no version"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.load_state_dict(state)
    assert len(buffer) == ENVS


def test_threads_may_add_and_draw_at_once():
    buffer = DeviceReplayBuffer(400, obs=Field(), action=Field(), num_envs=4, n_step=2, gamma=1)

    def collect(env):
        for time in range(40):
            buffer.add(time, 0, 1, time + 1, False, env_ids=env)
            batch = buffer.sample(8)
            assert torch.equal(batch["next_obs"] - batch["obs"], batch["reward"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(collect, range(4)))
    assert len(buffer) == 160


def test_a_spawned_childs_copy_is_refused():
    buffer = scalars()
    multiprocessing.context.set_spawning_popen(object())  # Process.start pickles in this state.
    try:
        sent = pickle.dumps(buffer)
    finally:
        multiprocessing.context.set_spawning_popen(None)
    with pytest.raises(RuntimeError, match="child process"):
        pickle.loads(sent).add(0, 0, 0, 1, False)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused():
    buffer = scalars()
    if (child := os.fork()) == 0:
        try:
            buffer.add(0, 0, 0, 1, False)
        except RuntimeError as error:
            os._exit(7 * ("child process" in str(error)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("declared", [ecore.Text(), ecore.Ragged(3)], ids=repr)
def test_a_field_of_any_length_is_refused_by_name(declared):
    with pytest.raises(TypeError, match=f"must be a Field.*got {type(declared).__name__}"):
        DeviceReplayBuffer(9, obs={"part": declared}, action=Field(), num_envs=1, device="cpu")
