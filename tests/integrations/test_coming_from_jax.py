"""The manual's `io_callback` recipe does inside `jit` and `scan` what a plain loop does outside."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest

import ecore

PAGE = Path(__file__).parents[2] / "docs/guide/frameworks.md"

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def manual():
    fields = {"obs": ecore.Field((4,)), "action": ecore.Field((), "int64")}
    states = np.random.default_rng(0).random((201, 4))
    names = {"ecore": ecore, "np": np, "fields": fields, "states": states}
    for block in re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text("utf-8").split("## JAX")[1]):
        exec(block, names)
    return names


def test_the_scan_draws_and_updates_as_a_plain_loop_does(manual):
    # Every lap of a ring raises its handles, here until they need more than 32 bits.
    buffer = ecore.ReplayBuffer(2**22, **manual["fields"], sampler=ecore.Prioritized(), seed=0)
    states = manual["states"]
    for _ in range(2**10 + 1):
        buffer.clear()
        handles = buffer.extend(states[:-1], 0, np.ones(200), states[1:], terminated=False)
    assert handles.min() >= 2**32
    manual["buffer"], twin = buffer, copy.deepcopy(buffer)

    weights = manual["weights"]
    trained, drawn = manual["train"](weights)
    manual["jax"].effects_barrier()
    for pairs in np.asarray(drawn):
        batch = twin.sample(32)
        np.testing.assert_array_equal(pairs.view(np.int64)[:, 0], chosen := batch.pop("handle"))
        weights, errors = manual["update"](weights, batch)
        twin.update_priorities(chosen, abs(errors))
    np.testing.assert_allclose(trained, weights, rtol=1e-4)
    priorities = buffer.get_priorities(handles)
    np.testing.assert_allclose(priorities, twin.get_priorities(handles), rtol=1e-4)
    assert len(set(priorities)) > 100


def test_a_plain_call_repeats_one_batch_as_the_page_says(manual):
    def step(carry, _):
        return carry, manual["buffer"].sample(32)["obs"]

    _, batches = manual["jax"].lax.scan(step, 0, length=3)
    assert (batches == batches[0]).all()
