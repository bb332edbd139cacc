"""The options and steps that the tests of the sharded buffer have in common."""

import numpy as np

import ecore
from ecore._fields.nesting import map_leaves
from ecore.integrations.ray._shards import is_death
from tests.support.collectors import eventually

SCALARS = {"obs": ecore.Field(), "action": ecore.Field((), "int64")}
EXACT = {"alpha": 1, "epsilon": 0, "beta": 1}
CHANNELS = {
    "stratified": ecore.Prioritized(**EXACT),
    "independent": ecore.Prioritized(**EXACT, draw="independent", normalize="batch"),
    "annealed": ecore.Prioritized(alpha=1, epsilon=0, beta=ecore.LinearSchedule(0, 1, 2)),
    "uniform": ecore.Uniform(),
    "distinct": ecore.Uniform(draw="distinct"),
}


def put(target, values, env_id, **options):
    """Extends one stream by steps whose obs and reward are these values."""
    values = np.asarray(values, float)
    extras = {"a": values, "b": -values}
    return target.extend(values, 0, values, values + 1, 0, extras=extras, env_ids=env_id, **options)


def await_death(shards, shard):
    """A killed actor answers for a moment, and is then out of reach until Ray knows better."""
    eventually(lambda: any(map(is_death, shards.call_reachable("__ray_ready__", {shard: ()})[1])))


def assert_same(ours, theirs, but=("handle", "step_handle")):
    assert list(ours) == list(theirs)
    for key in set(ours) - set(but):
        map_leaves(
            lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours[key], theirs[key]
        )
