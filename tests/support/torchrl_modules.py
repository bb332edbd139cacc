"""TorchRL's modules, imported so that this process keeps its start method for other tests."""

import multiprocessing

_start_method = multiprocessing.get_start_method(allow_none=True)

from torchrl import checkpoint, collectors, envs, modules, objectives, trainers  # noqa: E402
from torchrl.trainers import algorithms  # noqa: E402

multiprocessing.set_start_method(_start_method, force=True)

__all__ = ["algorithms", "checkpoint", "collectors", "envs", "modules", "objectives", "trainers"]
