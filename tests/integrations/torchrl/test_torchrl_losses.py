"""TorchRL's real losses compute the weighted n-step targets from the adapter's batches."""

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

import ecore
from ecore.integrations.torchrl import ReplayBuffer
from tests.support.torchrl_modules import envs, modules, objectives

GAMMA = 0.9

pytestmark = pytest.mark.heavy


def played(env):
    """A buffer of short episodes, all its windows, and their rewards and discounts."""
    env.set_seed(0)
    torch.manual_seed(0)
    sampler = ecore.Prioritized(draw="distinct", beta=1, epsilon=0)
    buffer = ReplayBuffer(120, sampler=sampler, n_step=3, gamma=GAMMA)
    handles = buffer.extend(env.rollout(120, break_when_any_done=False))
    buffer.update_priority(handles, np.arange(1, 121))
    data = buffer.sample(120)
    assert set(data["steps_to_next_obs"].flatten().tolist()) == {1, 2, 3}
    assert data["next", "truncated"].any()
    discount = GAMMA ** data["steps_to_next_obs"] * ~data["next", "terminated"]
    return buffer, data, data["next", "reward"][:, 0], discount[:, 0]


def test_dqn_s_loss_is_the_weighted_n_step_one_and_its_errors_become_priorities():
    env = envs.GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=20)
    buffer, data, reward, discount = played(env)
    assert data["next", "terminated"].any()
    network = nn.Linear(4, 2)
    actor = modules.QValueActor(network, spec=env.action_spec)
    loss = objectives.DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=GAMMA)
    objectives.SoftUpdate(loss, tau=0.005)
    value = loss(data)["loss"].item()

    now, later = (network(part["observation"]).detach() for part in (data, data["next"]))
    errors = (reward + discount * later.amax(dim=1) - now[range(120), data["action"]]).numpy()
    assert value == pytest.approx(np.average(errors**2, weights=data["priority_weight"]), rel=1e-4)

    buffer.update_tensordict_priority(data)
    squares, again = dict(zip(data["index"].tolist(), errors**2, strict=True)), buffer.sample(120)
    priorities = np.array([squares[handle] for handle in again["index"].tolist()])
    weights = (priorities.min() / priorities) ** 0.6
    np.testing.assert_allclose(again["priority_weight"], weights, rtol=1e-2)


@pytest.mark.parametrize("name", ["DDPGLoss", "TD3Loss", "SACLoss"])
def test_an_actor_critic_loss_takes_the_batch(name):
    env = envs.GymEnv("Pendulum-v1", max_episode_steps=20)
    buffer, data, reward, discount = played(env)
    actor, options = modules.Actor(nn.Linear(3, 1)), {}
    if name == "TD3Loss":
        options = {"action_spec": env.action_spec}
    if name == "SACLoss":
        network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
        actor = modules.ProbabilisticActor(
            TensorDictModule(network, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            spec=env.action_spec,
            distribution_class=modules.TanhNormal,
        )
        options = {"alpha_init": 1e-9, "fixed_alpha": True}  # The target then has no entropy.
    # A critic that always says 5, so that the target does not depend on the actor's noise.
    critic = modules.ValueOperator(modules.MLP(4, 1, depth=0), in_keys=["observation", "action"])
    loss = getattr(objectives, name)(actor, critic, **options)
    for key, parameter in [*loss.named_parameters(), *loss.named_buffers()]:
        if "value_network_params" in key:
            parameter.data.fill_(5 if key.endswith("bias") else 0)
    loss.make_value_estimator(gamma=GAMMA)
    objectives.SoftUpdate(loss, tau=0.005)
    losses = loss(data)
    sum(value for key, value in losses.items() if key.startswith("loss")).backward()

    errors = reward + discount * 5 - 5
    reported = data["td_error"] if name == "SACLoss" else data["td_error"].sqrt()
    np.testing.assert_allclose(reported.flatten(), abs(errors), atol=1e-4)
    buffer.update_tensordict_priority(data)
