"""DQN with prioritized replay."""

from __future__ import annotations

import torch
from stable_baselines3 import DQN

from ecore.integrations.sb3._prioritized import PrioritizedAlgorithm


class PrioritizedDQN(PrioritizedAlgorithm, DQN):
    """SB3's DQN, whose Huber loss is importance-weighted and whose |TD errors| become priorities.

    Args:
        policy: The policy's name or class, as for DQN.
        env: The environment or its id, as for DQN.
        *args: DQN's further positional arguments.
        sampler: An ecore.Prioritized. None means its defaults.
        final_beta: Over a call of `learn`, beta goes linearly from the sampler's to this. With None
            it stays the sampler's: a number, or a LinearSchedule over environment steps.
        **kwargs: DQN's other arguments. `n_steps` and `gamma` reach the buffer too.
    """

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Takes this many gradient steps, and after each updates its batch's priorities."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._record_means([self._gradient_step(batch_size) for _ in range(gradient_steps)])

    def _gradient_step(self, batch_size: int) -> dict[str, torch.Tensor]:
        samples, weights, handles = self._draw(batch_size)
        with torch.no_grad():
            best = self.q_net_target(samples.next_observations).amax(dim=1, keepdim=True)
            target = self._target(samples, best)
        value = self.q_net(samples.observations).take_along_dim(samples.actions.long(), dim=1)
        loss = (weights * torch.nn.functional.huber_loss(value, target, reduction="none")).mean()
        self.replay_buffer.update_priorities(handles, (value.detach() - target).abs())

        self.policy.optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.q_net.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        self._n_updates += 1
        return {"loss": loss.detach()}
