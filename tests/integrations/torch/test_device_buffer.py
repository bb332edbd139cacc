"""DeviceReplayBuffer keeps exactly what it is given, once, from any source and any thread."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from ecore import Field
from tests.support.device_buffers import (
    ENVS,
    PRIORITIZED,
    arguments,
    new_buffer,
    scalars,
)
from tests.support.frequencies import assert_frequencies

torch = pytest.importorskip("torch")

from ecore.integrations.torch import DeviceReplayBuffer  # noqa: E402

pytestmark = pytest.mark.heavy


def test_each_observation_is_stored_once():
    buffer = scalars(obs=Field(1000))
    for time in range(150):
        buffer.add(torch.full((1000,), time), 0, 0, torch.full((1000,), time + 1), False)
    assert len(buffer) == 100
    assert 100 * 4000 < buffer.nbytes < 105 * 4000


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


def test_for_env_keeps_images_as_fields_and_refuses_frames():
    gym = pytest.importorskip("gymnasium")
    env = gym.make("CartPole-v1")
    env.observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    buffer, image = DeviceReplayBuffer.for_env(env, 4), env.observation_space.sample()
    assert buffer.get(buffer.add(image, 0, 0, ~image, True))["obs"].tolist() == image.tolist()
    with pytest.raises(TypeError, match="Frames"):
        DeviceReplayBuffer.for_env(env, 4, obs=ecore.Frames((16, 16, 3)))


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


@pytest.mark.parametrize("capacity", [500, 9000])
def test_draws_reach_every_priority_above_0_and_no_other_however_they_were_set(capacity):
    sampler, rng = ecore.Prioritized(alpha=1, epsilon=0), np.random.default_rng(0)
    buffer = DeviceReplayBuffer(
        capacity, obs=Field(), action=Field(), num_envs=500, sampler=sampler, seed=0
    )
    states = [torch.full((500,), float(time)) for time in range(21)]
    handles = [buffer.add(x, 0, x, x + 1, False, priority=0) for x in states]
    stored = torch.cat(handles[-(capacity // 500) :]).numpy()
    for count in 12, 3000:  # A few steps change their own nodes, and many change whole levels.
        chosen, given = rng.choice(stored, count), rng.choice([0, 1, 2, 5], count)
        buffer.update_priorities(chosen, given)
        masses = dict(zip(chosen.tolist(), given.tolist(), strict=True))
        for one in buffer, copy.deepcopy(buffer):
            assert_frequencies(one.sample(60_000)["handle"].numpy(), masses)
        buffer.update_priorities(chosen, 0)
