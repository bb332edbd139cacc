"""A slow and obvious replay buffer: a list of step objects, oldest first.

It takes one row at a time. Its prioritized eviction considers every step a candidate, which makes
the victim certain.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ecore


def tree_map(function, tree, *others):
    if isinstance(tree, dict):
        assert all(other.keys() == tree.keys() for other in others)
        return {k: tree_map(function, v, *(o[k] for o in others)) for k, v in tree.items()}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def stack(trees):
    return tree_map(lambda *leaves: np.stack(leaves), *trees)


def boxed(value):
    """A text, or a tuple of rows, as one item that stacks like a number."""
    box = np.empty((), object)
    box[()] = value
    return box


def unjoined(batch):
    """The batch with each Ragged's rows as an object array of tuples, as the model holds them."""
    if isinstance(batch, ecore.Ragged.Rows):
        parts = np.split(batch.values, batch.lengths.cumsum())[:-1]
        tuples = (tuple(map(tuple, part.tolist())) for part in parts)
        return np.fromiter(tuples, object).reshape(batch.lengths.shape)
    if isinstance(batch, dict):
        return {key: unjoined(part) for key, part in batch.items()}
    return tuple(map(unjoined, batch)) if isinstance(batch, tuple) else batch


def zeros_like(leaf):
    return boxed(leaf.item()[:0]) if np.asarray(leaf).dtype == object else np.zeros_like(leaf)


def same(a, b):
    verdicts = []
    tree_map(lambda x, y: verdicts.append(np.array_equal(x, y)), a, b)
    return all(verdicts)


@dataclass(eq=False)
class Step:
    obs: Any
    action: int
    reward: float
    next_obs: Any
    terminated: bool
    truncated: bool
    extras: Any = None
    duration: float = 1.0
    bootstrap: float = 0.0
    snapshot: bytes = b""
    pinned: bool = False
    env: int = 0
    first: bool = True
    previous: Any = None
    next: Any = None
    episode: list = field(default_factory=list)
    priority: dict = field(default_factory=dict)
    total_return: float = 0.0
    score: float = 0.0
    handle: int | None = None

    @property
    def successor(self):
        return self.next if self.next is not None and not self.next.first else None


@dataclass
class Stream:
    last: Step | None = None
    open: bool = False
    final_obs: Any = None  # It is set while a reset row is expected.
    waiting: list = field(default_factory=list)


class Model:
    def __init__(self, capacity, **options):
        self.capacity, self.options = capacity, options
        self.gamma = options.get("gamma", 0.99)
        sampler = options.get("sampler", ecore.Uniform())
        self.channels = sampler if isinstance(sampler, dict) else {None: sampler}
        self.prioritized = {
            name: one for name, one in self.channels.items() if isinstance(one, ecore.Prioritized)
        }
        scores = [one.score for one in self.channels.values() if hasattr(one, "score")]
        self.score = scores[0] if scores else None
        self.waits = self.score is not None or "admission" in options
        envs = range(options.get("num_envs") or 1)
        self.streams = {(env, pinned): Stream() for env in envs for pinned in (False, True)}
        self.clear()

    def clear(self):
        self.steps, self.cuts = [], 0
        self.max_seen = dict.fromkeys(self.prioritized, 1.0)
        for key, stream in self.streams.items():
            self.streams[key] = Stream(final_obs=stream.final_obs)

    @property
    def num_pinned(self):
        return sum(step.pinned for step in self.steps)

    @property
    def num_waiting(self):
        return sum(len(stream.waiting) for stream in self.streams.values())

    def key(self, step):
        value = vars(step)
        for name in self.options["index"].field.split("."):
            value = value[int(name) if name.isdigit() else name]
        return value

    def distance(self, first, second):
        """The squared distance between two steps' keys, in float64."""
        a, b = (np.ravel(self.key(step)).astype(float) for step in (first, second))
        if self.options["index"].metric == "cosine":
            return 2 - 2 * a @ b / np.sqrt((a @ a) * (b @ b))
        return (a - b) @ (a - b)

    def bonus(self, priorities):
        policy = self.options.get("demonstrations", ecore.Demonstrations())
        return policy.bonus * (max(priorities, default=0) if policy.relative else 1)

    def add(self, env, step, *, autoreset, priority=None, bonus=0.0, evict=None):
        """Returns False for a reset row. `priority` is by channel."""
        step.env, stream = env, self.streams[env, step.pinned]
        ended = step.terminated or step.truncated
        if autoreset and self.options.get("autoreset") == "next_step":
            environment = self.streams[env, False]
            final_obs, environment.final_obs = (
                environment.final_obs,
                step.next_obs if ended else None,
            )
            if final_obs is not None and not ended and same(final_obs, step.obs):
                return False
        before = stream.waiting[-1] if stream.waiting else None if self.waits else stream.last
        if stream.open and before is not None:
            step.first = not same(before.next_obs, step.obs)
            self.cuts += step.first
        stream.open = not ended
        if self.waits:
            stream.waiting.append(step)
        else:
            self._insert(stream, step, priority or {}, bonus, evict)
        return True

    def end_episodes(self, envs, bootstrap=None):
        for i, env in enumerate(envs):
            for pinned in (False, True):
                stream = self.streams[env, pinned]
                stream.open, stream.final_obs = False, None
                if stream.waiting and bootstrap is not None:
                    stream.waiting[-1].bootstrap = bootstrap[i]

    def settle(self):
        """Stores the episodes that have finished. Actions count up, so they tell the order."""
        finished = []
        for stream in self.streams.values():
            episodes = []
            for step in stream.waiting:
                if step.first:
                    episodes.append([])
                episodes[-1].append(step)
            stream.waiting = episodes.pop() if stream.open and episodes else []
            if len(stream.waiting) == 1:  # Runs that were cut wait for the next one's second step.
                while episodes and not (episodes[-1][-1].terminated or episodes[-1][-1].truncated):
                    stream.waiting = episodes.pop() + stream.waiting
            finished += [(stream, episode) for episode in episodes]
        for stream, episode in sorted(finished, key=lambda pair: pair[1][-1].action):
            self._admit(stream, episode)

    def _admit(self, stream, episode):
        keys = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        arrays = {key: stack([getattr(step, key) for step in episode]) for key in keys}
        rule = self.options.get("admission", ecore.WholeEpisodes()).admit
        named = {"all": True, "positive_reward": (arrays["reward"] > 0).any()}
        if not episode[0].pinned and not (rule(arrays) if callable(rule) else named[rule]):
            return
        value = 0.0 if episode[-1].terminated else episode[-1].bootstrap
        for step in reversed(episode):
            value = step.total_return = step.reward + self.gamma**step.duration * value
            step.score = self.score(arrays) if self.score else 0.0
        kept = episode[-(self.capacity - self.num_pinned) :]
        if len(kept) < len(episode):
            stream.last = None
        for step in kept:
            self._insert(stream, step, {}, 0.0, None)

    def _insert(self, stream, step, priority, bonus, evict):
        self._first_priorities(step, priority, bonus)
        if evict in self.steps:
            self._remove(evict)
        elif len(self.steps) == self.capacity:
            self._remove(self._victim())
        if stream.last is not None:
            stream.last.next, step.previous = step, stream.last
            if not step.first:
                step.episode = stream.last.episode
        step.episode.append(step)
        stream.last = step
        self.steps.append(step)

    def _first_priorities(self, step, given, bonus):
        for name, sampler in self.prioritized.items():
            if name in given:
                value = given[name] + sampler.epsilon + bonus * step.pinned
            elif sampler.initial == "max_stored":
                value = max((other.priority[name] for other in self.steps), default=0) or 1.0
            else:
                value = self.max_seen[name]
            self._set_priority(step, name, value)

    def _set_priority(self, step, name, value):
        step.priority[name] = value
        self.max_seen[name] = max(self.max_seen[name], value)

    def _victim(self):
        unpinned = [step for step in self.steps if not step.pinned]
        if "eviction" not in self.options:
            return unpinned[0]
        name = self.options["eviction"].channel or next(iter(self.prioritized))
        return next((step for step in unpinned if step.priority[name] == 0), unpinned[0])

    def _remove(self, step):
        self.steps.remove(step)
        step.episode.remove(step)
        if step.previous is not None:
            step.previous.next = None
        if step.next is not None:
            step.next.previous = None
        for stream in self.streams.values():
            if stream.last is step:
                stream.last = None

    def replace(self, old, new, priority):
        new.obs, new.snapshot, new.extras, new.env = old.obs, old.snapshot, old.extras, old.env
        self._insert(Stream(), new, priority, 0.0, old)

    def update_priorities(self, steps, priorities, name):
        live = [(s, p) for s, p in zip(steps, priorities, strict=True) if s in self.steps]
        for step, value in live if name in self.prioritized else ():
            value += self.prioritized[name].epsilon
            self._set_priority(step, name, value + self.bonus(priorities) * step.pinned)
        return len(live)

    def weights(self, drawn, name, beta, pinned_only):
        if name not in self.prioritized:
            return [1.0] * len(drawn)
        sampler = self.prioritized[name]
        among = [step for step in self.steps if step.pinned or not pinned_only]
        among = drawn if sampler.normalize == "batch" else among
        least = min(step.priority[name] for step in among if step.priority[name] > 0)
        return [(least / step.priority[name]) ** (sampler.alpha * beta) for step in drawn]

    def _declared(self, step):
        row = {"env_id": step.env}
        if "extras" in self.options:
            row["extras"] = step.extras
        if self.options.get("durations"):
            row["duration"] = step.duration
        if "demonstrations" in self.options:
            row["pinned"] = step.pinned
        if "admission" in self.options:
            row["return"] = step.total_return
        return row

    def window(self, start, n_step, gamma, goal=None):
        """One row of a batch, but for its weight. With `goal`, as hindsight gives it."""
        hindsight = self.options.get("hindsight")
        step, rewards, total, discount = start, [], 0.0, 1.0
        while True:
            reward, terminated = step.reward, step.terminated
            if goal is not None:
                info = stack([step.extras]) if step.extras else {}
                arguments = (step.next_obs["achieved_goal"][None], goal[None], info)
                reward = hindsight.compute_reward(*arguments)[0]
                if hindsight.compute_terminated:
                    terminated = hindsight.compute_terminated(*arguments)[0]
            rewards.append(reward)
            total += discount * reward
            discount *= gamma**step.duration
            if len(rewards) == n_step or terminated or step.successor is None:
                break
            step = step.successor
        obs, next_obs = start.obs, step.next_obs
        if goal is not None:
            obs, next_obs = ({**one, "desired_goal": goal} for one in (obs, next_obs))
        return {
            "obs": obs,
            "action": start.action,
            "reward": total,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": step.truncated,
            "steps": len(rewards),
            "discount": 0.0 if terminated else discount,
            "handle": start.handle,
            "step_rewards": np.array(rewards + [0 * reward] * (n_step - len(rewards))),
            **({"relabeled": goal is not None} if hindsight else {}),
            **self._declared(start),
        }

    def run_around(self, start, length, burn_in, cross_episodes):
        """A sequence's steps, with None for its padding."""
        steps = [start]
        for _ in range(length - 1):
            last = steps[-1]
            steps.append(last and (last.next if cross_episodes else last.successor))
        for _ in range(burn_in):
            first = steps[0]
            steps.insert(
                0, first.previous if first and (cross_episodes or not first.first) else None
            )
        return steps

    def sequence(self, start, pad="zero", **shape):
        steps = self.run_around(start, **shape)
        places = [place for place, step in enumerate(steps) if step]

        def row(step):
            keys = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first")
            found = {key: getattr(step, key) for key in keys} | self._declared(step)
            return found | {"valid": True, "step_handle": step.handle}

        def padding(nearest):
            return nearest if pad == "edge" else tree_map(zeros_like, nearest)

        marks = {"valid": False, "step_handle": -1}
        first, last = steps[places[0]], steps[places[-1]]
        rows = [padding(row(first)) | marks] * places[0] + [row(steps[place]) for place in places]
        all_obs = [one["obs"] for one in rows] + [last.next_obs]
        missing = len(steps) - len(rows)
        rows += [padding(row(last)) | marks] * missing
        all_obs += [padding(last.next_obs)] * missing
        return stack(rows) | {"handle": start.handle, "all_obs": stack(all_obs)}

    def episodes(self):
        rows = []
        for start in self.steps:
            if start.first or start.previous is None:
                run = [start]
                while run[-1].successor:
                    run.append(run[-1].successor)
                going = any(s.open and s.last is run[-1] for s in self.streams.values())
                rows.append(
                    {
                        "handle": start.handle,
                        "length": len(run),
                        "total_reward": sum(step.reward for step in run),
                        "finished": self.waits or not going,
                        **({"score": start.score} if self.score else {}),
                    }
                )
        return rows
