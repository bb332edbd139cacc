"""A state machine of valid and invalid calls, under any options."""

import inspect
import math
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import ecore
from tests.support.replay_driver import Player
from tests.support.replay_options import FEATURES, REFUSED, options_for

pytestmark = pytest.mark.filterwarnings("ignore:.*did not follow the step before")

FEATURE_SETS = st.sets(st.sampled_from(sorted(FEATURES))).filter(
    lambda features: not any(pair <= features for pair in REFUSED)
)
JUNK = st.sampled_from([math.nan, -math.inf, "text", object(), [[1, 2], [3]], np.zeros((7, 7)), 1j])
CALLS = sorted({call.__name__ for call in Player.CALLS} | {"clear"})


def arguments_of(method):
    """All but `info`, which only autoreset reads."""
    return st.sampled_from(sorted(inspect.signature(method).parameters.keys() - {"self", "info"}))


class ReplayMachine(RuleBasedStateMachine):
    @initialize(features=FEATURE_SETS, seed=st.integers(0, 2**32))
    def build(self, features, seed):
        self.player = Player(options_for(features, np.random.default_rng(seed)), seed)

    @rule(name=st.sampled_from(CALLS))
    def call(self, name):
        getattr(self.player, name)()

    @rule(times=st.none() | st.integers(1, 22))
    def write(self, times):
        self.player.write(times)

    @rule()
    def reload(self):
        self.player.buffer = pickle.loads(pickle.dumps(self.player.buffer))

    def refuse(self, call):
        before = pickle.dumps(self.player.buffer)
        with pytest.raises((ValueError, TypeError, IndexError)):
            call()
        assert pickle.dumps(self.player.buffer) == before

    @rule(name=arguments_of(ecore.ReplayBuffer.add), junk=JUNK)
    def add_junk(self, name, junk):
        player, current = self.player, dict(self.player.current)
        arguments = player.arguments([player.new_step()], ())
        arguments |= {"env_ids": 0 if player.num_envs else None, name: junk}
        player.current = current
        self.refuse(lambda: player.buffer.add(**arguments))

    @rule(name=arguments_of(ecore.ReplayBuffer.sample), junk=JUNK)
    def sample_junk(self, name, junk):
        arguments = {"batch_size": 1, "channel": next(iter(self.player.model.channels)), name: junk}
        self.refuse(lambda: self.player.buffer.sample(**arguments))

    @rule(junk=JUNK)
    def update_junk(self, junk):
        buffer, channel = self.player.buffer, next(iter(self.player.model.channels))
        self.refuse(lambda: buffer.update_priorities([0, 1], [1, junk], channel=channel))

    @rule()
    def agrees_with_the_model(self):
        self.player.check_contents()


TestReplayMachine = ReplayMachine.TestCase
