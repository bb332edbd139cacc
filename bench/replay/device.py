"""`DeviceReplayBuffer` beside the buffers that torch users write for themselves, and TorchRL's.

It runs on one CPU thread, uncompiled. It also times a captured draw if there is a CUDA GPU, but it
has never had one. Episodes last about 500 steps.

Every peer keeps both `obs` and `next_obs`. The two rings are a dozen lines of torch. TorchRL's
slices are eight whole steps, left unsummed. Its stored sums are timed as a draw of single steps,
which is what `MultiStepTransform` leaves to do. All but the slices copy the same 62 MB.

Page faults can take most of that time. Where ecore leads, that comes from asking Linux for huge
pages, which torch does not do, and says nothing about a GPU. Every peer's columns are on huge
pages, and its batches may land on them by chance, so a time can halve between runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

import ecore
from bench.harness import Report, timings
from ecore.integrations.torch import DeviceReplayBuffer

OBS, ACTION, N_STEP, GAMMA = 220, 29, 8, 0.99
EPISODE = 500

Step = dict[str, Tensor]
Select = Callable[[Tensor, Tensor], Tensor]


def on_huge_pages(like: Tensor, *shape: int) -> Tensor:
    """An empty tensor. On the CPU it is NumPy's, which asks Linux for huge pages."""
    if not like.is_cpu:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, like.numpy().dtype))


def select(column: Tensor, rows: Tensor) -> Tensor:
    return column.index_select(0, rows)


def select_to_huge_pages(column: Tensor, rows: Tensor) -> Tensor:
    out = on_huge_pages(column, len(rows), *column.shape[1:])
    return torch.index_select(column, 0, rows, out=out)


def steps(envs: int, count: int, device: str) -> Iterator[Step]:
    """Random steps, in episodes of about EPISODE steps. Half terminate, and half are cut short."""
    torch.manual_seed(0)
    obs = torch.rand(envs, OBS, device=device)
    for _ in range(count):
        next_obs, chance = obs.roll(1, 1) + 1, torch.rand(envs, device=device) * EPISODE
        yield {
            "obs": obs,
            "action": obs[:, :ACTION],
            "reward": chance / EPISODE,
            "next_obs": next_obs,
            "terminated": chance < 0.5,
            "truncated": (chance >= 0.5) & (chance < 1),
        }
        obs = next_obs - (chance < 1).float()[:, None] / 2


class Columns:
    """Full (envs, length, ...) columns, which hold both obs and next_obs."""

    def __init__(self, envs: int, length: int, device: str) -> None:
        self.envs, self.length, self.device = envs, length, device
        self.columns: Step = {}
        for time, step in enumerate(steps(envs, length, device)):
            for name, value in step.items():
                if time == 0:
                    self.columns[name] = on_huge_pages(value, envs, length, *value.shape[1:])
                self.columns[name][:, time] = value
        self.flat = {name: column.flatten(0, 1) for name, column in self.columns.items()}

    def gather(self, batch: int, select: Select) -> Step:
        rows = torch.randint(self.envs * self.length, (batch,), device=self.device)
        return {name: select(column, rows) for name, column in self.flat.items()}

    def ring_windows(self, batch: int) -> Step:
        """Equally many windows from each environment, by torch.gather along time."""

        def take(name: str, times: Tensor) -> Tensor:
            column = self.columns[name]
            if column.ndim == 3:
                times = times[..., None].expand(-1, -1, column.shape[2])
            return column.gather(1, times.flatten(1) if column.ndim == 2 else times).view(
                times.shape
            )

        shape = self.envs, batch // self.envs
        return self._windows(take, torch.randint(self.length - N_STEP, shape, device=self.device))

    def tuned_windows(self, batch: int, select: Select) -> Step:
        """The same windows, by index_select on flat rows, which is the fastest copy torch has."""

        def take(name: str, rows: Tensor) -> Tensor:
            column = self.flat[name]
            return select(column, rows.flatten()).view(*rows.shape, *column.shape[1:])

        times = torch.randint(self.length - N_STEP, (batch,), device=self.device)
        return self._windows(take, times + self.length * torch.randint_like(times, self.envs))

    def _windows(self, take: Callable[[str, Tensor], Tensor], starts: Tensor) -> Step:
        ahead = torch.arange(N_STEP, device=self.device)
        places = starts[..., None] + ahead
        ends = (take("terminated", places) | take("truncated", places)).int()
        inside = ends.cumsum(-1) == ends
        count = inside.sum(-1)
        last = {name: take(name, starts + count - 1) for name in ("next_obs", "terminated")}
        return last | {
            "obs": take("obs", starts),
            "action": take("action", starts),
            "reward": (take("reward", places) * inside * GAMMA**ahead).sum(-1),
            "discount": GAMMA**count * ~last["terminated"],
        }

    def torchrl(self, batch: int, length: int) -> Callable[[], object]:
        """Draws slices of this length, and leaves them unsummed.

        Single steps stand for MultiStepTransform, which sums the windows as they are stored.
        """
        from tensordict import TensorDict
        from torchrl.data import SliceSampler, TensorDictReplayBuffer, TensorStorage

        stored, sampler = TensorDict(self.flat, self.envs * self.length), None
        if length > 1:
            ends = self.columns["terminated"] | self.columns["truncated"]
            ends[:, -1] = True
            stored["next", "done"] = ends.view(-1, 1)
            sampler = SliceSampler(slice_len=length, end_key=("next", "done"), cache_values=True)
        storage = TensorStorage(stored, device=self.device)
        buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=batch * length)
        return buffer.sample


def filled(envs: int, length: int, device: str) -> DeviceReplayBuffer:
    fields = {"obs": ecore.Field(OBS), "action": ecore.Field(ACTION)}
    options = {"num_envs": envs, "autoreset": "disabled", "n_step": N_STEP, "gamma": GAMMA}
    buffer = DeviceReplayBuffer(envs * length, **fields, **options, device=device, seed=0)
    for step in steps(envs, length, device):
        buffer.add(**step)
    return buffer


def captured(call: Callable[[], object]) -> Callable[[], None]:
    """The call as a CUDA graph, which is replayed and waited for."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def run(report: Report, quick: bool) -> None:
    envs, length, seconds = (16, 16, 0.02) if quick else (4096, 256, 1.2)
    batch, title = 8 * envs, f"{envs:,} environments of {length} steps, {OBS} + {ACTION} floats"
    buffer, columns = filled(envs, length, "cpu"), Columns(envs, length, "cpu")

    report.section(f"Bytes a step on a torch device: {title}")
    ours = buffer.nbytes / len(buffer)
    theirs = sum(column.nbytes for column in columns.flat.values()) / (envs * length)
    work = f"{ours:,.0f} B, over the {theirs:,.0f} B of columns that hold obs and next_obs"
    report.figure(work, ours / theirs, "×", at_most=0.55)

    report.section(f"Replay on a torch device, the CPU: {title}")
    work = f"Sample {batch:,} at n = "

    def compare_with_each(
        n_step: int, peers: dict[str, Callable[[], object]], target: float
    ) -> None:
        ours = {"ecore": lambda: buffer.sample(batch, n_step=n_step)}
        times = timings({**ours, **peers}, seconds=seconds)
        for name in peers:
            report.speedup(f"{work}{n_step}", times["ecore"], {name: times[name]}, target=target)

    peers: dict[str, Callable[[], object]] = {
        "columns": lambda: columns.gather(batch, select),
        "columns, to huge pages": lambda: columns.gather(batch, select_to_huge_pages),
    }
    compare_with_each(1, peers, target=0.9)
    peers = {
        "a ring with torch.gather": lambda: columns.ring_windows(batch),
        "a ring with index_select": lambda: columns.tuned_windows(batch, select),
        "that ring, to huge pages": lambda: columns.tuned_windows(batch, select_to_huge_pages),
        "TorchRL's slices": columns.torchrl(batch, N_STEP),
        "TorchRL's stored sums": columns.torchrl(batch, 1),
    }
    compare_with_each(N_STEP, peers, target=2)

    if torch.cuda.is_available():
        report.section(f"Replay on {torch.cuda.get_device_name()}, captured: {title}")
        buffer, columns = filled(envs, length, "cuda"), Columns(envs, length, "cuda")
        peers = {"a ring with torch.gather": captured(lambda: columns.ring_windows(batch))}
        sample = captured(lambda: buffer.sample(batch))
        report.compare(f"{work}{N_STEP}", sample, peers, target=2, seconds=seconds)
