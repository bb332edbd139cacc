"""The TorchRL adapter beside TorchRL's own buffers, on the same CartPole TensorDicts.

The peer is `TensorDictPrioritizedReplayBuffer`. Its C++ trees are built for the installed torch, if
its wheel's do not load.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

import ecore
from bench.harness import Report
from ecore.integrations.torchrl import ReplayBuffer

ENVS, BATCH = 8, 256
SAMPLE = f"Sample {BATCH}"


def provide_torchrl_s_trees() -> None:
    """TorchRL's priorities need its C++ module, whose wheel loads under one version of torch only.

    Under another, this builds the sources that the wheel ships, once. Call it before the import.
    """
    from torch.utils import cpp_extension

    folder = Path(importlib.util.find_spec("torchrl").origin).parent
    spec = importlib.machinery.PathFinder.find_spec("torchrl._torchrl", [str(folder)])
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError:
        sources = [str(path) for path in (folder / "csrc").glob("*.cpp")]
        module = cpp_extension.load("_torchrl", sources, extra_cflags=["-O3"])
    sys.modules["torchrl._torchrl"] = module


def collected(count: int) -> list[TensorDict]:
    """Batches of random play, flattened as TorchRL's trainers flatten them."""
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv, SerialEnv

    torch.manual_seed(0)
    env = SerialEnv(ENVS, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))
    env.set_seed(0)
    collector = Collector(env, frames_per_batch=BATCH, total_frames=count * BATCH)
    return [batch.reshape(-1) for batch in collector]


def calls(buffer: Any, batches: list[TensorDict], capacity: int) -> dict[str, Callable[[], object]]:
    """Fills the buffer, and gives its steps unequal priorities."""
    steps = torch.cat(batches * (capacity // (len(batches) * BATCH)))
    buffer.update_priority(buffer.extend(steps), torch.rand(capacity))
    following = itertools.cycle([batch.clone() for batch in batches]).__next__
    drawn = buffer.sample().set("td_error", torch.rand(BATCH))
    return {
        SAMPLE: buffer.sample,
        f"Update {BATCH} priorities": lambda: buffer.update_tensordict_priority(drawn),
        f"Extend by {BATCH} steps of {ENVS} environments": lambda: buffer.extend(following()),
    }


def run(report: Report, quick: bool) -> None:
    if not quick:  # The build takes a minute, so a quick run has only TorchRL's uniform buffer.
        provide_torchrl_s_trees()
    from torchrl import data

    capacity, count, seconds = (1024, 2, 0.02) if quick else (2**20, 8, 0.5)
    report.section(f"TorchRL: {capacity:,} prioritized CartPole steps, as TensorDicts")
    batches = collected(count)

    def filled(cls: Any, **options: Any) -> dict[str, Callable[[], object]]:
        return calls(cls(batch_size=BATCH, **options), batches, capacity)

    ours = filled(ReplayBuffer, capacity=capacity, sampler=ecore.Prioritized())
    if not quick:
        options = {"alpha": 0.6, "beta": 0.4, "storage": data.LazyTensorStorage(capacity)}
        for work, call in filled(data.TensorDictPrioritizedReplayBuffer, **options).items():
            target = 3 if work == SAMPLE else None
            report.compare(work, ours[work], {"TorchRL": call}, target=target, seconds=seconds)
    uniform = filled(data.TensorDictReplayBuffer, storage=data.LazyTensorStorage(capacity))
    work = f"{SAMPLE}, against a buffer without priorities"
    report.compare(work, ours[SAMPLE], {"TorchRL": uniform[SAMPLE]}, seconds=seconds)
