"""Stable-Baselines3 on ecore: drop-in replay buffers, and DQN and SAC with prioritized replay."""

from ecore.integrations.sb3._buffer import ReplayBuffer, WeightedSamples
from ecore.integrations.sb3._dqn import PrioritizedDQN
from ecore.integrations.sb3._her import HerReplayBuffer
from ecore.integrations.sb3._sac import PrioritizedSAC

__all__ = ["HerReplayBuffer", "PrioritizedDQN", "PrioritizedSAC", "ReplayBuffer", "WeightedSamples"]
