"""TorchRL on ecore: a replay buffer for its collectors, losses and trainers."""

from ecore.integrations.torchrl._buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
