"""Plays seeded random calls on a buffer and on the slow model, and compares what they hold."""

from functools import partial

import numpy as np
import pytest

import ecore
from tests.support.replay_model import Model, Step, boxed, stack, tree_map, unjoined
from tests.support.replay_options import pick


def assert_matches(got, expected):
    def check(mine, theirs):
        assert np.shape(mine) == np.shape(theirs)
        if np.asarray(mine).dtype.kind == "f":
            assert np.allclose(mine, theirs, rtol=2e-6, atol=1e-5), (mine, theirs)
        else:
            assert np.array_equal(mine, theirs), (mine, theirs)

    tree_map(check, unjoined(got), {key: expected[key] for key in got})


def check_nearest(buffer, model, queries, k, pinned_only):
    """Searches for the keys of these steps, and returns the result once it is seen to be right."""
    found = buffer.nearest([model.key(step) for step in queries], k, pinned_only=pinned_only)
    steps = [step for step in model.steps if step.pinned or not pinned_only]
    for query, distances, handles in zip(queries, *found, strict=True):
        truth = {step.handle: model.distance(query, step) for step in steps}
        expected = [*sorted(truth.values()), *[np.inf] * k][:k]
        assert np.allclose(distances, expected, rtol=0, atol=1e-6)
        assert np.allclose(
            [truth.pop(h) if h != -1 else np.inf for h in handles], expected, 0, 1e-6
        )
    return found


class Player:
    """`log` keeps every result that the buffer gave, so that two runs can be compared."""

    def __init__(self, options, seed):
        self.options, self.rng = options, np.random.default_rng(seed)
        self.buffer, self.model = ecore.ReplayBuffer(**options, seed=seed), Model(**options)
        self.count, self.seen, self.log = 0, [], []
        self.current = {key: self.new_obs() for key in self.model.streams}
        self.final_obs = {}
        self.num_envs = options.get("num_envs")
        self.shapes = [
            {
                "length": pick(self.rng, 1, 2, 3, 5),
                "burn_in": pick(self.rng, 0, 0, 1, 3),
                "cross_episodes": self.chance(0.5),
            }
            for _ in range(pick(self.rng, 2, 6))
        ]

    def chance(self, probability):
        return self.rng.random() < probability

    def new_obs(self, before=None):
        self.count += 1
        frame = np.full((1, 8, 8), 7, np.uint8)
        frame[0, self.count % 8, self.count // 8 % 8] = self.count % 251
        padding = pick(self.rng, frame, 0 * frame).repeat(2, axis=0)
        return {
            "achieved_goal": np.float32([self.count, self.count % 3]),
            "desired_goal": np.float32([-1, -1]),
            "picture": np.concatenate([before["picture"][1:] if before else padding, frame]),
        } | self.new_values_of_any_length(before)

    def new_values_of_any_length(self, before=None):
        """Each is often the one before, and sometimes empty."""
        if "words" not in self.options["obs"]:
            return {}
        rows = self.rng.integers(9, size=(pick(self.rng, 0, 1, 2, 7, 40), 2))
        words = pick(self.rng, "a", "é\0", "\ud800") * pick(self.rng, 0, 1, 5, 90)
        new = {"words": boxed(words), "points": boxed(tuple(map(tuple, rows.tolist())))}
        return {key: before[key] if before and self.chance(0.5) else new[key] for key in new}

    def new_extras(self):
        more = (self.rng.random(3) < 0.5, self.rng.integers(-3, 3, (2, 5), np.int16))
        return {
            "cost": np.float32(self.rng.integers(4)),
            "more": more,
        } | self.new_values_of_any_length()

    def new_reward(self):
        shape = self.options["reward"].shape if "reward" in self.options else None
        return 1.0 * self.rng.integers(-3, 2, shape)

    def new_step(self, env=0, pinned=False, is_raw=False):
        obs = self.new_obs() if self.chance(0.05) else self.current[env, pinned]
        next_obs, ending = self.new_obs(obs), 0.3 if pinned else 0.1
        step = Step(obs, self.count, self.new_reward(), next_obs, False, False)
        step.terminated, step.truncated = self.chance(ending), self.chance(ending)
        final_obs = self.final_obs.pop(env, None) if is_raw else None
        if final_obs is not None and self.chance(0.8):
            step.obs = final_obs
        elif final_obs is not None:  # After a manual reset, a reward shows that the step is real.
            step.reward += 5
        resets_next = is_raw and self.options.get("autoreset") == "next_step"
        if resets_next and (step.terminated or step.truncated):
            self.final_obs[env] = next_obs
        step.pinned, step.snapshot = pinned, b""
        if "extras" in self.options:
            step.extras = self.new_extras()
        if self.options.get("durations"):
            step.duration = pick(self.rng, 0.5, 1.0, 3.0)
        if self.options.get("snapshots"):
            step.snapshot = self.rng.bytes(self.rng.integers(0, 40))
        if "admission" in self.options:
            step.bootstrap = float(self.rng.integers(5))
        self.current[env, pinned] = (
            self.new_obs() if step.terminated or step.truncated else next_obs
        )
        return step

    def some_envs(self):
        """The environments, their `env_ids`, and whether arguments have their axis."""
        if self.num_envs is None or self.chance(0.6):
            return list(range(self.num_envs or 1)), None, self.num_envs is not None
        envs = self.rng.permutation(self.num_envs)[: self.rng.integers(1, self.num_envs + 1)]
        return (list(envs), envs, True) if self.chance(0.7) else ([envs[0]], envs[0], False)

    def some_steps(self):
        """Live and stale ones, with duplicates."""
        recent = self.seen[-2 * self.options["capacity"] :]
        return [pick(self.rng, *recent) for _ in range(self.rng.integers(5) if recent else 0)]

    def some_priorities(self, shape):
        return self.rng.choice([0, 0, 0.5, 1, 2, 7], shape)

    def may_pin(self, count):
        waiting = sum(len(s.waiting) for key, s in self.model.streams.items() if key[1])
        room = self.model.capacity - self.model.num_pinned - waiting
        return "demonstrations" in self.options and count < room and self.chance(0.25)

    def arguments(self, steps, lead):
        keys = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
        keys += ["extras"] * ("extras" in self.options)
        keys += ["duration"] * ("durations" in self.options)
        keys += ["bootstrap"] * ("admission" in self.options)
        rows = stack([{key: getattr(step, key) for key in keys} for step in steps])
        arguments = tree_map(lambda array: array.reshape(lead + array.shape[1:])[()], rows)
        if self.options.get("snapshots"):
            snapshots = np.array([step.snapshot for step in steps], object)
            arguments["snapshot"] = snapshots.reshape(lead).tolist()
        return arguments

    def write(self, times=None):
        """One call to add, or with `times` to extend."""
        envs, env_ids, has_axis = self.some_envs()
        lead = (() if times is None else (times,)) + ((len(envs),) if has_axis else ())
        envs = envs * (times or 1)
        pinned = self.may_pin(len(envs))
        steps = [self.new_step(env, pinned, times is None or has_axis) for env in envs]
        arguments = self.arguments(steps, lead) | {"env_ids": env_ids, "pinned": pinned}
        values, channels = self.some_priorities(len(steps)), []
        if not self.model.waits and self.chance(0.4):
            channels, arguments["priority"] = list(self.model.channels), values.reshape(lead)
            if "c" in channels and self.chance(0.5):
                channels, arguments["priority"] = ["c"], {"c": values.reshape(lead)}
        victims = [None] * len(steps)
        unpinned = [step for step in self.seen[-9:] if not step.pinned]
        if times is None and self.recycles and unpinned and self.chance(0.3):
            victims = [pick(self.rng, *unpinned) for _ in steps]
            arguments["evict"] = np.reshape([step.handle for step in victims], lead)
        if times is None and self.options.get("autoreset") == "same_step":
            self.hide_final_observations(arguments, steps, envs, lead)

        handles = (self.buffer.add if times is None else self.buffer.extend)(**arguments)
        for env, step, value, victim in zip(envs, steps, values, victims, strict=True):
            priority, bonus = dict.fromkeys(channels, value), self.model.bonus(values)
            self.model.add(
                env,
                step,
                autoreset=times is None or has_axis,
                priority=priority,
                bonus=bonus,
                evict=victim,
            )
        self.settle()
        assert np.shape(handles) == lead
        for step, handle in zip(steps, np.ravel(handles), strict=True):
            assert (
                handle == step.handle
                if step in self.model.steps
                else not self.buffer.is_live(handle)
            )
        self.log.append(handles)

    def hide_final_observations(self, arguments, steps, envs, lead):
        finals = np.full(len(steps), None)
        shown = [self.current[env, step.pinned] for env, step in zip(envs, steps, strict=True)]
        for i, step in enumerate(steps):
            if step.terminated or step.truncated:
                finals[i] = step.next_obs
        arguments["next_obs"] = stack(shown) if lead else shown[0]
        arguments["info"] = {"final_obs": finals if lead else finals[0]}

    @property
    def recycles(self):
        return "eviction" in self.options and not self.model.waits

    def settle(self):
        """Learns the new steps' handles, and sees that the others keep theirs."""
        self.model.settle()
        for step, handle in zip(self.model.steps, self.buffer.handles().tolist(), strict=True):
            if step.handle is None:
                assert all(handle != other.handle for other in self.seen)
                step.handle = handle
                self.seen.append(step)
            assert step.handle == handle

    def add(self):
        self.write()

    def extend(self):
        self.write(int(self.rng.integers(1, 7)))

    def end_episodes(self):
        envs, env_ids, _ = self.some_envs()
        values = self.rng.integers(5, size=len(envs))
        bootstrap = values if "admission" in self.options and self.chance(0.5) else None
        self.buffer.end_episodes(env_ids, bootstrap=bootstrap)
        self.model.end_episodes(envs, bootstrap)
        self.final_obs = {env: obs for env, obs in self.final_obs.items() if env not in envs}
        self.settle()

    def update_priorities(self):
        steps, name = self.some_steps(), pick(self.rng, *self.model.channels)
        values = self.some_priorities(len(steps))
        live = self.buffer.update_priorities([s.handle for s in steps], values, channel=name)
        assert live == self.model.update_priorities(steps, values, name)

    def set_extras(self):
        if "extras" not in self.options or not (steps := self.some_steps()):
            return
        key = pick(self.rng, *self.options["extras"])
        extras = [{key: self.new_extras()[key]} for _ in steps]
        live = self.buffer.set_extras([step.handle for step in steps], stack(extras))
        assert live == sum(step in self.model.steps for step in steps)
        for step, new in zip(steps, extras, strict=True):
            step.extras = step.extras | new

    def set_rewards(self):
        if self.model.waits or not (steps := self.some_steps()):
            return
        rewards = [self.new_reward() for _ in steps]
        live = self.buffer.set_rewards([step.handle for step in steps], rewards)
        assert live == sum(step in self.model.steps for step in steps)
        for step, reward in zip(steps, rewards, strict=True):
            step.reward = reward

    def replace(self):
        olds = [step for step in self.some_steps() if not step.pinned]
        if not self.recycles or not olds:
            return
        current = dict(self.current)
        news, values = [self.new_step() for _ in olds], self.some_priorities(len(olds))
        self.current = current
        arguments = self.arguments(news, (len(olds),))
        for key in ("obs", "extras", "snapshot"):
            arguments.pop(key, None)
        handles = self.buffer.replace([step.handle for step in olds], **arguments, priority=values)
        for old, new, value in zip(olds, news, values, strict=True):
            if old in self.model.steps:
                self.model.replace(old, new, dict.fromkeys(self.model.channels, value))
        self.settle()
        assert handles.tolist() == [-1 if new.handle is None else new.handle for new in news]

    def clear(self):
        self.buffer.clear()
        self.model.clear()

    def draw_options(self):
        name = pick(self.rng, *self.model.channels)
        options = {"channel": name, "beta": pick(self.rng, 0, 0.4, 1), "pinned_only": False}
        if not isinstance(self.model.channels[name], ecore.EpisodePrioritized):
            options["pinned_only"] = self.chance(0.25 if "demonstrations" in self.options else 0.02)
            if "demonstrations" in self.options and not options["pinned_only"] and self.chance(0.4):
                options["pinned_fraction"] = pick(self.rng, 0, 0.3, 0.5, 1)
        if self.chance(0.3):
            options["newest"] = int(self.rng.integers(1, self.model.capacity + 2))
        return options

    def draw(self, call, qualifies=lambda step: True):
        """A checked batch and its steps, or None if the draw had to be refused and was."""
        options, count = self.draw_options(), int(self.rng.integers(1, 7))
        name, pinned_only = options["channel"], options["pinned_only"]
        allowed = self.model.steps[-options.get("newest", self.model.capacity) :]
        allowed = [step for step in allowed if qualifies(step) and step.priority.get(name, 1) > 0]
        pinned = [step for step in allowed if step.pinned]
        parts = [(count, pinned if pinned_only else allowed)]
        if "pinned_fraction" in options:
            rows = round(count * options["pinned_fraction"])
            parts = [(rows, pinned), (count - rows, [s for s in allowed if not s.pinned])]
        distinct = getattr(self.model.channels[name], "draw", "") == "distinct"
        if any(len(steps) < (rows if distinct else min(rows, 1)) for rows, steps in parts):
            with pytest.raises(ValueError, match=r"cannot sample|batch_size must be at most"):
                call(count, **options)
            return None
        batch = call(count, **options)
        self.log.append(dict(batch))
        by_handle = {step.handle: step for step in self.model.steps}
        drawn = [by_handle[handle] for handle in batch["handle"]]
        sources = [steps for rows, steps in parts for _ in range(rows)]
        assert all(step in steps for step, steps in zip(drawn, sources, strict=True))
        assert len(set(drawn)) == len(drawn) or not distinct
        weights = self.model.weights(drawn, name, options["beta"], pinned_only)
        assert np.allclose(batch.pop("weight"), weights, rtol=1e-6, atol=0)
        return batch, drawn

    def goal_of(self, step, batch, i):
        if "relabeled" not in batch or not batch["relabeled"][i]:
            return None
        sources = {
            "future": step.episode[step.episode.index(step) :],
            "final": step.episode[-1:],
            "episode": step.episode,
        }[self.options["hindsight"].strategy]
        goal = batch["obs"]["desired_goal"][i]
        assert any((goal == source.next_obs["achieved_goal"]).all() for source in sources)
        return goal

    def sample(self):
        n_step, gamma = pick(self.rng, None, None, 1, 4), pick(self.rng, None, None, 0.7)
        fields = (*self.buffer.batch_keys, "one_step", "step_rewards", "env_id")
        found = self.draw(partial(self.buffer.sample, n_step=n_step, gamma=gamma, fields=fields))
        if not found:
            return
        batch, drawn = found
        n_step, gamma = n_step or self.buffer.n_step, gamma or self.buffer.gamma
        goals = [self.goal_of(step, batch, i) for i, step in enumerate(drawn)]
        for got, n in ((batch.pop("one_step"), 1), (batch, n_step)):
            rows = [self.model.window(s, n, gamma, g) for s, g in zip(drawn, goals, strict=True)]
            assert_matches(got, stack(rows))

    def sample_sequences(self):
        # Each run keeps to a few shapes, so that the index of full starts lives through its writes.
        shape, full = pick(self.rng, *self.shapes), self.chance(0.5)
        fields = (*self.buffer._layout.sequence_keys, "all_obs", "env_id")
        read = shape | {"pad": pick(self.rng, "zero", "edge")}
        if "hindsight" not in self.options:
            found = self.draw(
                partial(self.buffer.sample_sequences, **read, full=full, fields=fields),
                lambda step: not full or all(self.model.run_around(step, **shape)),
            )
        elif found := self.model.steps[:6]:
            found = self.buffer.get([step.handle for step in found], **read, fields=fields), found
            assert (found[0].pop("weight") == 1).all()
        if found:
            assert_matches(found[0], stack([self.model.sequence(s, **read) for s in found[1]]))

    def get_windows(self):
        if not (steps := self.model.steps[-6:]):
            return
        lengths, fields = self.rng.integers(1, 6, len(steps)), ["reward", "next_obs", "discount"]
        batch = self.buffer.get([step.handle for step in steps], n_step=lengths, fields=fields)
        rows = [
            self.model.window(*row, self.buffer.gamma) for row in zip(steps, lengths, strict=True)
        ]
        assert_matches(batch, stack([{key: row[key] for key in fields} for row in rows]))

    def nearest(self):
        if "index" in self.options and (steps := self.some_steps()):
            pinned_only = "demonstrations" in self.options and self.chance(0.3)
            k = pick(self.rng, 1, 2, 4, 30)
            self.log.append(check_nearest(self.buffer, self.model, steps, k, pinned_only))

    def check_contents(self):
        buffer, model = self.buffer, self.model
        counts = (len(model.steps), model.num_pinned, model.num_waiting, model.cuts)
        assert (len(buffer), buffer.num_pinned, buffer.num_waiting, buffer.num_cuts) == counts
        live = buffer.is_live([step.handle for step in self.seen])
        assert live.tolist() == [step in model.steps for step in self.seen]
        if not model.steps:
            return
        handles = [step.handle for step in model.steps]
        rows = [model.window(step, buffer.n_step, buffer.gamma) for step in model.steps]
        assert_matches(buffer.get(handles), stack(rows) | {"weight": np.ones(len(rows))})
        for newest in {0, 1, len(handles) // 2, len(handles) - 1, len(handles) + 1}:
            assert buffer.handles(newest=newest).tolist() == handles[::-1][:newest][::-1]
        assert_matches(buffer.episodes(), stack(model.episodes()))
        for name in model.prioritized:
            expected = [step.priority[name] for step in model.steps]
            assert buffer.get_priorities(handles, channel=name).tolist() == expected
        if buffer.index:
            check_nearest(buffer, model, self.seen[-3:], len(handles), False)
        if buffer.snapshots:
            assert buffer.get_snapshots(handles) == [step.snapshot for step in model.steps]

    CALLS = (
        *[add] * 12,
        *[extend, update_priorities, sample, sample_sequences, nearest] * 4,
        *[check_contents, replace] * 2,
        end_episodes,
        set_extras,
        set_rewards,
        get_windows,
    )

    def play(self):
        (Player.clear if self.chance(0.01) else pick(self.rng, *self.CALLS))(self)
