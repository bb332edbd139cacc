"""Small device buffers, and steps to put in them. Importing this skips a test without torch."""

import pytest

import ecore
from ecore import Field

torch = pytest.importorskip("torch")
from ecore.integrations.torch import DeviceReplayBuffer  # noqa: E402

ENVS = 4
PRIORITIZED = ecore.Prioritized(beta=ecore.LinearSchedule(0.4, 1, 10))
#: Between them, these reach every path of the hot calls.
VARIANTS = pytest.mark.parametrize(
    "options",
    [
        {"autoreset": "next_step"},
        {"autoreset": "same_step", "n_step": 3, "gamma": 0.9, "sampler": PRIORITIZED},
    ],
    ids=["uniform", "prioritized"],
)


def new_buffer(capacity=40, **options):
    fields = {"obs": {"x": Field(2, torch.bfloat16)}, "action": Field(1), "num_envs": ENVS}
    return DeviceReplayBuffer(capacity, **fields | {"seed": 0} | options)


def scalars(**options):
    return DeviceReplayBuffer(100, **{"obs": Field(), "action": Field()} | options)


def arguments(time, device="cpu"):
    """A step in which each state is the time. Environment e ends an episode every e + 3 steps."""
    now = torch.full((ENVS, 2), float(time), device=device)
    ends = time % (torch.arange(ENVS, device=device) + 3) == 2
    return {
        "obs": {"x": now},
        "action": now[:, :1] / 2,
        "reward": now[:, 0].double(),
        "next_obs": {"x": now + 1},
        "terminated": ends,
        "truncated": False,
        "info": {"final_obs": {"x": now + 1}},
    }


def turn(buffer, step):
    buffer.add(**step)
    batch = buffer.sample(16)
    return batch, buffer.update_priorities(batch["handle"], batch["reward"].abs())


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
