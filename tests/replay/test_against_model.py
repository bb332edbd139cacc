"""The engine agrees with the slow model, under random options and random calls."""

import copy
import itertools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import ecore
from tests.support.replay_driver import Player
from tests.support.replay_model import same
from tests.support.replay_options import CALLBACKS, FEATURES, REFUSED, options_for, random_features

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*did not follow the step before", "ignore:.*looks like a real step"
)

RECIPES = Path(__file__).parents[2] / "docs/guide/recipes.md"


def play(features, seed, calls):
    player = Player(options_for(features, np.random.default_rng(seed)), seed)
    for _ in range(calls):
        player.play()
    player.check_contents()


@pytest.mark.parametrize("seed", range(60))
def test_random_options_agree_with_the_model(seed):
    play(random_features(np.random.default_rng(seed)), seed, 100)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "variant",
    [{"extras"}, {"demonstrations"}, {"eviction", "snapshots"}, {"hindsight"}, {"whole episodes"}],
    ids=min,
)
def test_each_variant_works_with_priorities_n_step_frames_and_vector_envs(variant, seed):
    play({*variant, "priorities", "n-step", "frames", "vector"}, seed, 100)


def test_the_manual_lists_the_pairs_that_are_refused():
    section = RECIPES.read_text("utf-8").split("## What combines with what")[1]
    _, *rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \|", section.lower())
    assert set(map(frozenset, rows)) == set(map(frozenset, REFUSED))


@pytest.mark.parametrize(("seed", "pair"), list(enumerate(itertools.combinations(FEATURES, 2))))
def test_each_pair_of_options_works_or_is_refused(seed, pair):
    if set(pair) in REFUSED:
        with pytest.raises(ValueError, match="not combine"):
            play(set(pair), seed, 0)
    else:
        play(set(pair), seed, 25)


def through_a_file(buffer, path):
    buffer.save(path)
    needed = buffer._state().unsaved
    return ecore.load(
        path, directory=buffer.directory, **{name: CALLBACKS[name] for name in needed}
    )


@pytest.mark.parametrize("seed", range(100, 130))
def test_a_run_that_is_saved_and_loaded_equals_one_that_never_stopped(seed, tmp_path):
    rng = np.random.default_rng(seed)
    options = options_for(random_features(rng), rng)
    steady, stopped = Player(options, seed), Player(options, seed)
    copiers = itertools.cycle(
        [
            lambda buffer: through_a_file(buffer, tmp_path / "buffer.npz"),
            lambda buffer: pickle.loads(pickle.dumps(buffer)),
            copy.deepcopy,
        ]
    )
    for _ in range(60):
        steady.play()
        stopped.play()
        if rng.random() < 0.1:
            stopped.buffer = next(copiers)(stopped.buffer)
    assert same(tuple(steady.log), tuple(stopped.log))
    assert pickle.dumps(steady.buffer) == pickle.dumps(stopped.buffer)
