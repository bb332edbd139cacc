"""PrioritizedDQN and PrioritizedSAC against SB3's algorithms, and against the maths."""

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import ecore
from ecore.integrations.sb3 import PrioritizedDQN, PrioritizedSAC
from tests.support.sb3_model import TORQUE, Noise, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error:`n_steps")]

both = pytest.mark.parametrize("algorithm", [PrioritizedDQN, PrioritizedSAC])


def environment(algorithm):
    action = spaces.Discrete(3) if issubclass(algorithm, DQN) else TORQUE
    return VecNormalize(DummyVecEnv([lambda: Noise(action_space=action)] * 2))


def build(algorithm, **options):
    return algorithm("MlpPolicy", environment(algorithm), **tiny(**options))


def record_draws(model):
    """A list that gains each batch that the model draws, with the beta that it asked for."""
    draws, draw = [], model.replay_buffer.sample_weighted

    def recording(*arguments, beta):
        draws.append((draw(*arguments, beta=beta), beta))
        return draws[-1][0]

    model.replay_buffer.sample_weighted = recording
    return draws


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    ("algorithm", "parent", "options"),
    [
        (PrioritizedDQN, DQN, {"max_grad_norm": 0.1}),
        (PrioritizedSAC, SAC, {"tau": 0.3}),
        (PrioritizedSAC, SAC, {"ent_coef": 0.2, "target_update_interval": 2}),
        (PrioritizedSAC, SAC, {"use_sde": True}),
    ],
)
def test_with_equal_weights_training_equals_sb3s(algorithm, parent, options, n_steps):
    options = {**options, "n_steps": n_steps, "gamma": 0.9, "learning_rate": 0.01}
    ours = build(algorithm, sampler=ecore.Prioritized(alpha=0), **options).learn(64)
    stock = build(parent, **options).learn(8)
    stock.set_parameters(ours.get_parameters())
    draws = record_draws(ours)
    torch.manual_seed(0)
    ours.train(4, 16)
    stock.replay_buffer.sample = lambda *_, **__: draws.pop(0)[0].samples
    torch.manual_seed(0)
    stock.train(4, 16)

    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())
    for name, value in stock.logger.name_to_value.items():
        if name.startswith("train/"):
            assert ours.logger.name_to_value[name] == pytest.approx(value, rel=1e-4, abs=1e-6)


def td_errors(model, samples):
    """(B, critics), for a model whose targets do not depend on a random action."""
    if isinstance(model, DQN):
        best = model.q_net_target(samples.next_observations).max(1, keepdim=True).values.detach()
        target = samples.rewards + (1 - samples.dones) * samples.discounts * best
        return model.q_net(samples.observations).gather(1, samples.actions) - target
    target = samples.rewards + (1 - samples.dones) * samples.discounts * 2.0
    return torch.cat(model.critic(samples.observations, samples.actions), 1) - target


def one_step_on_uneven_priorities(algorithm):
    """A model that has trained once without moving, its batch, and the priorities before."""
    options = {"max_grad_norm": 1e9} if algorithm is PrioritizedDQN else {"ent_coef": 0.0}
    sampler = ecore.Prioritized(alpha=1, epsilon=0.01)
    model = build(algorithm, sampler=sampler, n_steps=3, learning_rate=0.0, **options).learn(64)
    memory = model.replay_buffer.memory
    memory.update_priorities(memory.handles(), np.linspace(1, 9, 64))
    before = dict(zip(memory.handles(), memory.get_priorities(memory.handles()), strict=True))
    learner = model.q_net if algorithm is PrioritizedDQN else model.critic
    if algorithm is PrioritizedSAC:
        model.critic_target.forward = lambda obs, _: (torch.full((len(obs), 1), 2.0),) * 2
    gradients = []
    optimizer = model.policy.optimizer if algorithm is PrioritizedDQN else learner.optimizer
    optimizer.register_step_pre_hook(
        lambda *_: gradients.extend(part.grad.clone() for part in learner.parameters())
    )
    draws = record_draws(model)
    model.train(1, 16)
    return model, draws[0][0], before, dict(zip(learner.parameters(), gradients, strict=True))


@both
def test_the_loss_is_weighted_by_importance(algorithm):
    model, drawn, before, gradients = one_step_on_uneven_priorities(algorithm)
    weights = torch.tensor([[min(before.values()) / before[handle]] for handle in drawn.handles])
    assert weights.max() > 2 * weights.min()
    errors = td_errors(model, drawn.samples)
    losses = errors**2 / 2
    if algorithm is PrioritizedDQN:
        losses = torch.where(errors.abs() < 1, losses, errors.abs() - 0.5)
    expected = torch.autograd.grad((weights * losses).sum() / 16, list(gradients))
    torch.testing.assert_close(tuple(gradients.values()), expected)


@both
def test_drawn_steps_get_their_td_errors_as_priorities_and_the_rest_keep_theirs(algorithm):
    model, drawn, expected, _ = one_step_on_uneven_priorities(algorithm)
    errors = td_errors(model, drawn.samples).abs().mean(1).tolist()
    expected.update(zip(drawn.handles, np.add(errors, 0.01), strict=True))
    priorities = model.replay_buffer.memory.get_priorities(list(expected))
    np.testing.assert_allclose(priorities, list(expected.values()), rtol=1e-5)


@pytest.mark.parametrize(
    ("beta", "final_beta", "expected"),
    [
        (0.2, 1.0, [0.4, 0.6, 0.8, 1.0]),
        (0.2, None, [0.2] * 4),
        (ecore.LinearSchedule(0, 0.6, 24), None, [0.2, 0.4, 0.6, 0.6]),
    ],
)
def test_beta_follows_its_schedule(beta, final_beta, expected):
    sampler = ecore.Prioritized(beta=beta)
    model = build(PrioritizedDQN, sampler=sampler, final_beta=final_beta, learning_starts=0)
    draws = record_draws(model)
    model.learn(32)
    assert [beta for _, beta in draws] == pytest.approx(expected)


@both
def test_options_and_priorities_survive_saving(algorithm, tmp_path):
    sampler = ecore.Prioritized(alpha=0.5)
    model = build(algorithm, sampler=sampler, final_beta=0.9, n_steps=3, learning_starts=16)
    model.learn(32).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    resumed = algorithm.load(tmp_path / "model", environment(algorithm))
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert (resumed.sampler, resumed.final_beta) == (sampler, 0.9)
    model.set_random_seed(1)
    old = model.replay_buffer.sample_weighted(16)
    resumed.set_random_seed(1)
    new = resumed.replay_buffer.sample_weighted(16)
    assert old.weights.unique().numel() > 1
    torch.testing.assert_close(new.weights, old.weights)
    assert resumed.learn(16, reset_num_timesteps=False)._n_updates > model._n_updates
    assert algorithm.load(tmp_path / "model", gamma=0.5).replay_buffer.gamma == 0.5


def test_training_goes_on_from_a_plain_dqns_file(tmp_path):
    plain = build(DQN, n_steps=3, learning_starts=0).learn(16)
    plain.save(tmp_path / "model")
    model = PrioritizedDQN.load(tmp_path / "model", environment(DQN), replay_buffer_class=None)
    torch.testing.assert_close(model.policy.state_dict(), plain.policy.state_dict())
    memory = model.learn(16).replay_buffer.memory
    assert memory.n_step == 3
    assert len(set(memory.get_priorities(memory.handles()))) > 1


def test_a_saved_buffer_of_sb3s_own_is_refused(tmp_path):
    build(DQN).save_replay_buffer(tmp_path / "buffer")
    model = build(PrioritizedDQN, n_steps=3)
    buffer = model.replay_buffer
    with pytest.raises(ValueError, match=r"must be ecore's.*extend_from"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is buffer


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_buffer_class": buffers.ReplayBuffer}, "replay_buffer_class"),
        ({"replay_buffer_kwargs": {"sampler": ecore.Uniform()}}, "sampler"),
        ({"replay_buffer_kwargs": {"gamma": 0.5}}, "gamma"),
        ({"n_steps": 3, "replay_buffer_kwargs": {"n_steps": 2}}, "n_steps"),
        ({"sampler": ecore.Uniform()}, "sampler"),
        ({"sampler": ecore.Prioritized(beta=ecore.LinearSchedule(0, 1, 9))}, "final_beta"),
        ({"final_beta": -1}, "final_beta"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(algorithm, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(algorithm, **options)
