"""The calls of the TorchRL adapter, beside TorchRL's own uniform buffer.

Its prioritized one needs an extension that is built for one version of torch. So the baseline of
an update is an assignment to a tensor.
"""

from __future__ import annotations

import io
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import ecore
from bench.calls.replay import Steps
from bench.calls.table import Rows, Size, both
from ecore.integrations.torchrl import ReplayBuffer


def assign(s: Any) -> None:
    s.masses[s.places] = s.errors**0.6


def through_bytes(buffer: Any) -> None:
    """TorchRL's state dict only refers to its live storage. Saving it makes it a snapshot."""
    torch.save(buffer.state_dict(), file := io.BytesIO())
    file.seek(0)
    buffer.load_state_dict(torch.load(file, weights_only=False))


class TorchRl(Steps):
    of = "torchrl.ReplayBuffer"
    rows: ClassVar[Rows] = {
        "__len__": both(lambda s, x: len(x)),
        "sample": both(lambda s, x: x.sample(s.batch)),
        "__getitem__": (lambda s: s.ours[s.handles], lambda s: s.plain[s.places]),
        "update_priority": (lambda s: s.ours.update_priority(s.drawn["index"], s.errors), assign),
        "update_tensordict_priority": (
            lambda s: s.ours.update_tensordict_priority(s.drawn),
            assign,
        ),
        "state_dict load_state_dict": both(lambda s, x: through_bytes(x)),
        "dumps loads": both(lambda s, x: (x.dumps(to := s.folder / str(id(x))), x.loads(to))),
        "add": both(lambda s, x: x.add(s.data[0])),
        "extend": both(lambda s, x: x.extend(s.data[: s.batch])),
        "empty extend": both(lambda s, x: (x.empty(), x.extend(s.data))),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        obs, action, reward, next_obs, ended = map(torch.from_numpy, self.all)
        outcome = {"observation": next_obs, "reward": reward[:, None]}
        outcome |= {"terminated": ended[:, None], "done": ended[:, None]}
        self.data = TensorDict({"observation": obs, "action": action, "next": outcome}, len(obs))
        self.ours = ReplayBuffer(size.stored, sampler=ecore.Prioritized())
        self.plain = TensorDictReplayBuffer(storage=LazyTensorStorage(size.stored))
        self.handles = self.ours.extend(self.data)[self.places]
        self.plain.extend(self.data)
        self.errors, self.places = torch.from_numpy(self.numbers), torch.from_numpy(self.places)
        self.drawn = self.ours.sample(self.batch).set("td_error", self.errors)
        self.masses = torch.ones(size.stored)
