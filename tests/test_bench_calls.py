"""Every public call has a row in the benchmark of calls, or a stated reason to have none."""

import itertools

import pytest

for library in "minari", "ray", "stable_baselines3", "torch", "torchrl":
    pytest.importorskip(library)

from bench.calls.coverage import UNTIMED, public_calls, timed_calls  # noqa: E402


def test_every_public_call_has_a_row():
    excused = set(itertools.chain(*UNTIMED.values()))
    missing = sorted(public_calls() - timed_calls() - excused)
    assert missing == [], "add a row for each: bench/calls/table.py says how"


def test_no_call_is_excused_without_need():
    excused = set(itertools.chain(*UNTIMED.values()))
    assert sorted(excused - (public_calls() - timed_calls())) == []
