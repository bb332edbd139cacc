"""Every feature of a replay buffer, as seeded random options for the driver to play on."""

import tempfile

import numpy as np

import ecore

GOAL = ecore.Field((2,))
PICTURES = {
    "plain": ecore.Field((3, 8, 8), "uint8"),
    "frames": ecore.Frames((3, 8, 8), stack=3),
    "compressed": ecore.Frames((3, 8, 8), stack=3, compress=True),
}
EXTRAS = {"cost": ecore.Field(), "more": (ecore.Field((3,), "bool"), ecore.Frames((2, 5), "int16"))}
ANY_LENGTH = {"words": ecore.Text(), "points": ecore.Ragged((2,), "int16")}


def goal_reward(achieved, desired, info):
    return info.get("cost", 0) - np.abs(achieved - desired).sum(axis=1)


def goal_reached(achieved, desired, info):
    return achieved[:, 1] == desired[:, 1]


def score_by_length(episode):
    return float(len(episode["reward"]) % 3)


def admit_odd(episode):
    return episode["action"][-1] % 2 == 1


CALLBACKS = {
    "compute_reward": goal_reward,
    "compute_terminated": goal_reached,
    "score": score_by_length,
    "admit": admit_odd,
}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_prioritized(rng):
    return ecore.Prioritized(
        alpha=pick(rng, 0.0, 0.6, 1.0, 2.0),
        epsilon=pick(rng, 0.0, 0.0, 0.25),
        initial=pick(rng, "max_seen", "max_stored"),
        draw=pick(rng, "stratified", "independent", "distinct"),
        normalize=pick(rng, "buffer", "batch"),
    )


def random_index(rng, options):
    """Extras may be all zeros, which the cosine metric refuses."""
    field = "obs.achieved_goal" if "picture" in options or rng.random() < 0.5 else "obs.picture"
    metric = pick(rng, "euclidean", "cosine")
    if "extras" in options and rng.random() < 0.7:
        field, metric = pick(rng, "extras.cost", "extras.more.0"), "euclidean"
    return ecore.KnnIndex(field, metric=metric, backend=pick(rng, "kdtree", "numpy"))


#: Each feature, as the options that switch it on.
FEATURES = {
    "priorities": lambda rng: {"sampler": random_prioritized(rng)},
    "channels": lambda rng: {
        "sampler": {
            "a": random_prioritized(rng),
            "b": ecore.Uniform(),
            "c": random_prioritized(rng),
        }
    },
    "n-step": lambda rng: {"n_step": pick(rng, 2, 3, 5), "gamma": pick(rng, 0.0, 0.5, 0.9, 1.0)},
    "durations": lambda rng: {"durations": True},
    "extras": lambda rng: {"extras": EXTRAS},
    "frames": lambda rng: {"picture": pick(rng, "frames", "compressed", "compressed")},
    "vector": lambda rng: {
        "num_envs": pick(rng, 1, 2, 3),
        "autoreset": pick(rng, None, "next_step", "same_step", "disabled"),
    },
    "demonstrations": lambda rng: {"demonstrations": ecore.Demonstrations()},
    "hindsight": lambda rng: {
        "hindsight": ecore.Hindsight(
            goal_reward,
            compute_terminated=pick(rng, None, goal_reached),
            strategy=pick(rng, "future", "final", "episode"),
        )
    },
    "episode priorities": lambda rng: {"episodes": ecore.EpisodePrioritized(score_by_length)},
    "whole episodes": lambda rng: {
        "admission": ecore.WholeEpisodes(admit=pick(rng, "all", "positive_reward", admit_odd))
    },
    "eviction": lambda rng: {"eviction": True},
    "snapshots": lambda rng: {"snapshots": True},
    "insert limit": lambda rng: {"insert_limit": ecore.InsertLimit(1.0, head_start=10**9)},
    "vector rewards": lambda rng: {"reward": ecore.Field((pick(rng, 1, 3),))},
    "directory": lambda rng: {"directory": tempfile.gettempdir()},
    "index": lambda rng: {"index": True},
    "any length": lambda rng: {"any length": True},
}
REFUSED = [
    {"hindsight", "whole episodes"},
    {"snapshots", "whole episodes"},
    {"snapshots", "episode priorities"},
    {"vector rewards", "hindsight"},
    {"vector rewards", "whole episodes"},
]


def random_features(rng):
    while True:
        features = {name for name in FEATURES if rng.random() < 0.35}
        if not any(pair <= features for pair in REFUSED):
            return features


def options_for(features, rng):
    """A buffer's options with these features, in some random form."""
    options = {"capacity": pick(rng, 1, 2, 3, 5, 8, 13, 20)}
    for name, choose in FEATURES.items():
        if name in features:
            options |= choose(rng)
    if options.get("eviction"):
        sampler = options.setdefault("sampler", random_prioritized(rng))
        named = isinstance(sampler, dict)
        options["eviction"] = ecore.PrioritizedEviction(channel="c" if named else None)
    if "demonstrations" in options:
        options["capacity"] += 4
        if "sampler" in options:
            options["demonstrations"] = ecore.Demonstrations(bonus=0.5, relative=rng.random() < 0.5)
    if episodes := options.pop("episodes", None):
        others = options.get("sampler")
        if isinstance(others, ecore.Prioritized):
            others = {"a": others}
        options["sampler"] = {**others, "episodes": episodes} if others else episodes
    if "index" in options:
        options["index"] = random_index(rng, options)
    picture = PICTURES[options.pop("picture", "plain")]
    obs = {"achieved_goal": GOAL, "desired_goal": GOAL, "picture": picture}
    if options.pop("any length", False):
        obs |= ANY_LENGTH
        if "extras" in options:
            options["extras"] = EXTRAS | ANY_LENGTH
    return options | {"obs": obs, "action": ecore.Field((), "int64")}
