"""Each value memory agrees with a slow model, under random calls and heavy eviction."""

import math

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.support.value_driver import EXTRAS, CountTwins, DictionaryTwins, EpisodicTwins

SETUPS = {
    "max": (EpisodicTwins, 7, 3, False, {"k": 3}),
    "one entry": (EpisodicTwins, 1, 2, False, {"k": 2, "threshold": 0.5, "default": math.inf}),
    "mean by threshold": (
        EpisodicTwins,
        6,
        2,
        False,
        {"k": 4, "update": "mean", "kernel": "inverse", "threshold": 0.75},
    ),
    "rate by id": (EpisodicTwins, 6, 2, True, {"k": 2, "update": 0.3, "kernel": "softmax"}),
    "replace by id, read by threshold": (
        EpisodicTwins,
        5,
        1,
        True,
        {"k": 9, "update": "replace", "threshold": 0.5},
    ),
    "best actions": (
        EpisodicTwins,
        9,
        1,
        False,
        {"k": 3, "best_actions": 4, "kernel": "softmax", "bandwidth": 0.5, "threshold": 0.5},
    ),
    "best actions by mean": (
        EpisodicTwins,
        9,
        1,
        True,
        {"k": 3, "best_actions": 3, "update": "mean"},
    ),
    "counts": (CountTwins, 6, 2, False, {"k": 3, "threshold": 0.5}),
    "counts by id": (CountTwins, 6, 2, True, {"k": 3, "threshold": 0.01}),
    "dictionary": (DictionaryTwins, 7, 2, False, {"k": 3, "default": -1.0}),
    "dictionary by id": (DictionaryTwins, 7, 2, True, {"k": 4, "delta": 0.5}),
    "max with bytes": (EpisodicTwins, 7, 2, False, {"k": 3, "payload_dtype": bytes}),
    "max with numbers by id": (EpisodicTwins, 5, 2, True, {"k": 3, "payload_dtype": "int16"}),
    "max with extras": (EpisodicTwins, 7, 2, False, {"k": 3, "extras": EXTRAS}),
    "dictionary by id with text and extras": (
        DictionaryTwins,
        6,
        2,
        True,
        {"k": 3, "update": "max", "payload_dtype": str, "extras": EXTRAS},
    ),
    "cosine mean with text": (
        EpisodicTwins,
        9,
        2,
        False,
        {"k": 3, "update": "mean", "metric": "cosine", "payload_dtype": str},
    ),
    "cosine counts": (CountTwins, 6, 2, False, {"k": 3, "threshold": 0.4, "metric": "cosine"}),
    "cosine dictionary by id with bytes": (
        DictionaryTwins,
        7,
        2,
        True,
        {"k": 4, "update": "max", "metric": "cosine", "payload_dtype": bytes},
    ),
}


def make_twins(setup, backend, seed):
    kind, capacity, num_actions, use_ids, options = SETUPS[setup]
    return kind(capacity, num_actions, backend, seed, use_ids, **options)


@pytest.mark.parametrize("setup", SETUPS)
def test_agrees_with_the_slow_model(setup, backend):
    twins = make_twins(setup, backend, seed=1)
    twins.run(150)
    evicted = [entry for entry in twins.entry_of.values() if not entry.live]
    assert len(evicted) > 3 * twins.memory.capacity


def test_a_threshold_write_longer_than_a_chunk_agrees_with_the_model(backend):
    twins = EpisodicTwins(100, 1, backend, 3, False, k=2, update="mean", threshold=0.2)
    keys, values = twins.rng.random((700, 3), "f4") * 1.5, twins.numbers(700)
    entries = [twins.model.write(key, value, 0) for key, value in zip(keys, values, strict=True)]
    twins.note(twins.memory.write(keys, values), entries)
    twins.check_contents()
    assert 200 < len(twins.entry_of) < 600


class ValueMemoryMachine(RuleBasedStateMachine):
    @initialize(setup=st.sampled_from(list(SETUPS)), seed=st.integers(0, 2**32))
    def start(self, setup, seed):
        self.twins = make_twins(setup, "auto", seed)

    @rule(data=st.data())
    def valid_call(self, data):
        self.twins.call(data.draw(st.sampled_from([*self.twins.calls, "clear", "reload"])))

    @rule()
    def refused_call(self):
        self.twins.call("refused_call")


TestValueMemoryMachine = ValueMemoryMachine.TestCase
