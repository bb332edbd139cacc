"""The manual's two TorchRL functions give the real losses what ecore's own targets mean."""

import importlib
import multiprocessing
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ecore

PAGE = Path(__file__).parents[2] / "docs/guide/coming-from.md"
GAMMA = 0.9

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def manual():
    names, section = {}, PAGE.read_text("utf-8").split("## TorchRL")[1]
    start_method = multiprocessing.get_start_method(allow_none=True)
    exec(re.search(r"(?s)```python\n(.*?)```", section)[1], names)
    yield SimpleNamespace(**names, torch=importlib.import_module("torch"))
    # Importing TorchRL changes this for the whole process, which goes on to other tests.
    multiprocessing.set_start_method(start_method, force=True)


def played(manual, env, action):
    """Every window of some short episodes, with unequal weights."""
    env.set_seed(0)
    manual.torch.manual_seed(0)
    steps = env.rollout(120, break_when_any_done=False)
    buffer = ecore.ReplayBuffer(
        120,
        obs=ecore.Field(steps["observation"].shape[1:]),
        action=action,
        sampler=ecore.Prioritized(draw="distinct"),
        n_step=3,
        gamma=GAMMA,
        seed=0,
    )
    manual.store(buffer, steps)
    assert (len(buffer), buffer.num_cuts) == (120, 0)
    buffer.update_priorities(buffer.handles(), np.arange(1, 121))
    batch = buffer.sample(120, beta=1)
    assert set(batch["steps"]) == {1, 2, 3}
    assert batch["truncated"].any()
    return batch


def test_dqn_s_loss_is_the_weighted_n_step_one(manual):
    from torchrl.envs import GymEnv
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate

    env = GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=20)
    batch = played(manual, env, ecore.Field((), "int64"))
    assert batch["terminated"].any()
    network = manual.torch.nn.Linear(4, 2)
    loss = DQNLoss(QValueActor(network, spec=env.action_spec), action_space="categorical")
    loss.make_value_estimator(gamma=GAMMA)
    SoftUpdate(loss, tau=0.005)
    data = manual.as_tensordict(batch)
    value = loss(data)["loss"].item()

    now, later = (network(part["observation"]).detach().numpy() for part in (data, data["next"]))
    target = batch["reward"] + batch["discount"] * later.max(axis=1)
    errors = target - now[np.arange(120), batch["action"]]
    np.testing.assert_allclose(data["td_error"].sqrt()[:, 0], abs(errors), atol=1e-5)
    assert value == pytest.approx(np.average(errors**2, weights=batch["weight"]), rel=1e-4)


@pytest.mark.parametrize("name", ["DDPGLoss", "TD3Loss", "SACLoss"])
def test_an_actor_critic_loss_takes_the_batch(manual, name):
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import modules, objectives
    from torchrl.envs import GymEnv

    nn, env = manual.torch.nn, GymEnv("Pendulum-v1", max_episode_steps=20)
    batch = played(manual, env, ecore.Field((1,)))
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
    data = manual.as_tensordict(batch)
    losses = loss(data)
    sum(value for key, value in losses.items() if key.startswith("loss")).backward()

    errors = batch["reward"] + batch["discount"] * 5 - 5
    reported = data["td_error"] if name == "SACLoss" else data["td_error"].sqrt()
    np.testing.assert_allclose(reported.flatten(), abs(errors), atol=1e-4)
