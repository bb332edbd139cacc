"""Stable-Baselines3 on ecore: a drop-in replay buffer, and DQN and SAC with prioritized replay."""

from ecore.integrations.sb3._buffer import ReplayBuffer, WeightedSamples
from ecore.integrations.sb3._dqn import PrioritizedDQN
from ecore.integrations.sb3._sac import PrioritizedSAC

__all__ = ["PrioritizedDQN", "PrioritizedSAC", "ReplayBuffer", "WeightedSamples"]
