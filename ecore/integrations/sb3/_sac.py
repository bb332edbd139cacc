"""Soft actor-critic with prioritized replay."""

from __future__ import annotations

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.utils import polyak_update

from ecore.integrations.sb3._buffer import WeightedSamples
from ecore.integrations.sb3._prioritized import PrioritizedAlgorithm


class PrioritizedSAC(PrioritizedAlgorithm, SAC):
    """SB3's SAC, whose critics' loss is importance-weighted.

    A step's priority is its |TD error|, averaged over the critics. The actor's and the entropy
    coefficient's losses are not weighted. `target_update_interval` counts gradient steps across
    calls of `train`.

    Args:
        policy: The policy's name or class, as for SAC.
        env: The environment or its id, as for SAC.
        *args: SAC's further positional arguments.
        sampler: An ecore.Prioritized. None means its defaults.
        final_beta: Over a call of `learn`, beta goes linearly from the sampler's to this. With None
            it stays the sampler's: a number, or a LinearSchedule over environment steps.
        **kwargs: SAC's other arguments. `n_steps` and `gamma` reach the buffer too.
    """

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Takes this many gradient steps, and after each updates its batch's priorities."""
        self.policy.set_training_mode(True)
        optimizers = (self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer)
        self._update_learning_rate([each for each in optimizers if each is not None])
        self._record_means([self._gradient_step(batch_size) for _ in range(gradient_steps)])

    def _gradient_step(self, batch_size: int) -> dict[str, torch.Tensor]:
        drawn = self._draw(batch_size)
        obs = drawn.samples.observations
        if self.use_sde:
            self.actor.reset_noise()  # The exploration matrix depends on the actor's parameters.
        action, log_prob = self.actor.action_log_prob(obs)
        temperature = self._temperature()
        figures = {"ent_coef": temperature}

        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:
            surplus = -log_prob.detach().mean() - float(self.target_entropy)
            loss = (self.log_ent_coef * surplus).sum()
            figures["ent_coef_loss"] = _descend(self.ent_coef_optimizer, loss)
        figures["critic_loss"] = self._update_critics(drawn, temperature)
        soft_value = _soft_value(self.critic(obs, action), log_prob, temperature)
        figures["actor_loss"] = _descend(self.actor.optimizer, -soft_value.mean())

        if self._n_updates % self.target_update_interval == 0:
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, tau=1.0)
        self._n_updates += 1
        return figures

    def _temperature(self) -> torch.Tensor:
        if self.log_ent_coef is None:
            return self.ent_coef_tensor
        return self.log_ent_coef.detach().exp()

    def _update_critics(self, drawn: WeightedSamples, temperature: torch.Tensor) -> torch.Tensor:
        samples, weights, handles = drawn
        with torch.no_grad():
            action, log_prob = self.actor.action_log_prob(samples.next_observations)
            values = self.critic_target(samples.next_observations, action)
            target = self._target(samples, _soft_value(values, log_prob, temperature))
        errors = torch.hstack(self.critic(samples.observations, samples.actions)) - target
        self.replay_buffer.update_priorities(handles, errors.detach().abs().mean(dim=1))
        loss = (weights * errors.square()).sum(dim=1).mean() / 2
        return _descend(self.critic.optimizer, loss)


def _soft_value(
    values: tuple[torch.Tensor, ...], log_prob: torch.Tensor, temperature: torch.Tensor
) -> torch.Tensor:
    """The most cautious critic's value plus the entropy bonus, as (B, 1)."""
    return torch.hstack(values).amin(dim=1, keepdim=True) - temperature * log_prob[:, None]


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    return loss.detach()
