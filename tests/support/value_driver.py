"""Runs one of ecore's value memories and the slow model side by side, on random calls."""

import copy
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore
from tests.support.specimens import assert_identical
from tests.support.value_model import ValueModel, unit

DIM = 3
EXTRAS = {
    "user": ecore.Field((), "int64"),
    "note": ecore.Text(),
    "seen": (ecore.Field((3,), "uint8"), {"points": ecore.Ragged((2,), "int16")}),
}


def extras_by_entry(extras):
    """What `get` gives for EXTRAS, as a dict of plain values for each entry."""
    pixels, (values, lengths) = extras["seen"][0], extras["seen"][1]["points"]
    clouds = np.split(values, lengths.cumsum())[:-1]
    return [
        {"user": user, "note": note, "seen": (row.tolist(), {"points": cloud.tolist()})}
        for user, note, row, cloud in zip(
            extras["user"], extras["note"], pixels, clouds, strict=True
        )
    ]


def extras_batch(rows):
    """The inverse of `extras_by_entry`."""
    points = [row["seen"][1]["points"] for row in rows]
    return {
        "user": [row["user"] for row in rows],
        "note": [row["note"] for row in rows],
        "seen": ([row["seen"][0] for row in rows], {"points": points}),
    }


def assert_close(actual, expected):
    assert_allclose(actual, np.reshape(expected, np.shape(actual)), rtol=1e-10, atol=1e-10)


class Twins:
    """Keys lie on a small grid, so that repeats, ties and near misses are all common."""

    calls = ("write", "write", "lookup", "estimate", "query", "set_values", "find", "remove")
    calls += ("set_keys", "set_payloads", "set_extras", "get_fields")
    cosine, payload_dtype, has_extras = False, None, False

    def __init__(self, memory, model, seed, use_ids):
        self.memory, self.model, self.use_ids = memory, model, use_ids
        self.rng = np.random.default_rng(seed)
        self.entry_of = {}

    def for_the_model(self, options):
        """Takes out the options that are the driver's business."""
        self.cosine = options.pop("metric", None) == "cosine"
        self.payload_dtype = options.pop("payload_dtype", None)
        self.has_extras = options.pop("extras", None) is not None
        return options

    def run(self, steps):
        for _ in range(steps):
            rare = self.rng.random() < 0.04
            self.call(self.rng.choice(["clear", "reload", "reload"] if rare else self.calls))

    def call(self, name):
        getattr(self, name)()
        self.check_contents()

    def batch(self, *, writing=False):
        count = self.rng.choice([0, 1, 2, 5, 3 * self.memory.capacity if writing else 4])
        keys = (self.rng.integers(-2, 3, (count, DIM)) * self.rng.choice([-0.5, 0.5])).astype("f4")
        if self.cosine:
            keys[~keys.any(axis=1)] = 1
        seen = unit(keys) if self.cosine else keys
        actions = self.rng.integers(self.memory.num_actions, size=count)
        with_ids = self.use_ids and (writing or self.rng.random() < 0.7)
        ids = self.rng.integers(-8, 8, count) if with_ids else None
        return (
            keys,
            actions,
            ids,
            list(zip(seen, actions, ids if with_ids else [None] * count, strict=True)),
        )

    def numbers(self, *shape):
        return self.rng.integers(-8, 9, shape) / 4

    def payloads(self, count):
        numbers = self.rng.integers(1, 999, count).tolist()
        texts = [f"{number}\0é\ud800" * (number % 4) for number in numbers]
        blobs = [text.encode("utf-16", "surrogatepass")[2:] for text in texts]
        return {None: None, "int16": numbers, str: texts, bytes: blobs}[self.payload_dtype]

    def extras(self, count):
        """Each row's extras, and the argument that gives them all."""
        if not self.has_extras:
            return [None] * count, None
        rows = []
        for number in self.rng.integers(1, 250, count).tolist():
            points = self.rng.integers(99, size=(number % 5 * 3, 2)).tolist()
            note = f"{number % 3}\0é\ud800" * (number % 7)
            rows.append({"user": number, "note": note, "seen": ([number] * 3, {"points": points})})
        return rows, extras_batch(rows)

    def coin(self):
        return bool(self.rng.random() < 0.75)

    def some_handles(self, *shape):
        recent = [-1, *list(self.entry_of)[-3 * self.memory.capacity :]]
        return self.rng.choice(recent, shape)

    def live_entries(self, handles):
        """(position, entry) for the handles that are live."""
        entries = enumerate(self.entry_of.get(handle) for handle in handles.flat)
        return [(i, entry) for i, entry in entries if entry and entry.live]

    def note(self, handles, entries):
        """A handle names one entry for ever."""
        for handle, entry in zip(handles, entries, strict=True):
            assert handle >= 0
            assert self.entry_of.setdefault(handle, entry) is entry

    def check_contents(self):
        handles, entries = self.memory.handles(), self.model.entries()
        assert [self.entry_of[handle] for handle in handles] == entries
        assert len(self.memory) == len(entries)
        stored = self.memory.get(handles)
        assert ("payload" in stored) == (self.payload_dtype is not None)
        if "payload" in stored:
            assert stored["payload"].tolist() == [entry.payload for entry in entries]
        assert ("extras" in stored) == self.has_extras
        if self.has_extras:
            assert extras_by_entry(stored["extras"]) == [entry.extras for entry in entries]
        for name in stored.keys() - {"best_actions", "payload", "extras"}:
            assert stored[name].tolist() == [np.asarray(getattr(e, name)).tolist() for e in entries]
        for row, entry in zip(stored.get("best_actions", []), entries, strict=False):
            assert set(np.flatnonzero(row)) == entry.flags

    def query(self):
        keys, actions, _, rows = self.batch()
        k, touch = int(self.rng.integers(1, self.memory.capacity + 3)), self.coin()
        radius = None if self.coin() else self.rng.choice([0, 0.5, 1, math.sqrt(0.75), math.inf])
        shape = [len(keys)] * self.rng.integers(2) + [self.rng.choice([0, 2, 12, 99])]
        among = None if self.coin() else self.some_handles(*shape)
        found = self.memory.query(keys, actions, k, touch=touch, radius=radius, among=among)
        assert found.keys.shape == (len(keys), k, DIM)
        for i, (key, action, _) in enumerate(rows):
            own = among[i] if np.ndim(among) == 2 else among
            allowed = None if own is None else [entry for _, entry in self.live_entries(own)]
            pairs = self.model.nearest(
                key, action, k, touch, math.inf if radius is None else radius, allowed
            )
            entries, padding = [entry for _, entry in pairs], k - len(pairs)
            assert_close(found.distances[i], [d for d, _ in pairs] + [math.inf] * padding)
            assert [self.entry_of.get(h, h) for h in found.handles[i]] == entries + [-1] * padding
            assert found.values[i].tolist() == [e.total for e in entries] + [0] * padding
            assert_array_equal(found.keys[i], [e.key for e in entries] + [[0] * DIM] * padding)
            if found.payloads is not None:
                blank = {str: "", bytes: b""}.get(self.payload_dtype, 0)
                assert (
                    found.payloads[i].tolist() == [e.payload for e in entries] + [blank] * padding
                )

    def maybe(self, keys, ids):
        """Ids need no keys."""
        return keys if ids is None or self.coin() else None

    def find(self):
        keys, actions, ids, rows = self.batch()
        found = [
            self.entry_of.get(h, h) for h in self.memory.find(self.maybe(keys, ids), actions, ids)
        ]
        assert found == [self.model.match(*row) or -1 for row in rows]

    def remove(self):
        handles = self.some_handles(2, self.rng.choice([0, 2, 3 * self.memory.capacity]))
        entries = list(dict.fromkeys(entry for _, entry in self.live_entries(handles)))
        assert self.memory.remove(handles) == len(entries)
        for entry in entries:
            self.model.remove(entry)

    def lookup(self):
        keys, actions, ids, rows = self.batch()
        touch = self.coin()
        matches = [self.model.match(*row, touch) for row in rows]
        found = self.memory.lookup(self.maybe(keys, ids), actions, ids, touch=touch)
        self.check_lookup(found, matches)

    def check_lookup(self, values, matches):
        assert_array_equal(values, [entry.total if entry else math.nan for entry in matches])

    def sources(self, rows, touch):
        actions = range(self.memory.num_actions)
        return [self.model.sources(key, a, id, touch) for key, _, id in rows for a in actions]

    def set_values(self):
        handles, values = self.some_handles(4), self.numbers(4)
        live = self.live_entries(handles)
        assert self.memory.set_values(handles, values) == len(live)
        for i, entry in live:
            entry.value = values[i]

    def set_keys(self):
        keys, _, _, rows = self.batch()
        handles = self.some_handles(len(keys))
        live = self.live_entries(handles)
        assert self.memory.set_keys(handles, keys) == len(live)
        for i, entry in live:
            entry.key = rows[i][0].copy()

    def set_payloads(self):
        if self.payload_dtype is not None:
            handles, payloads = self.some_handles(2, 2), self.payloads(4)
            live = self.live_entries(handles)
            assert self.memory.set_payloads(handles, [payloads[:2], payloads[2:]]) == len(live)
            for i, entry in live:
                entry.payload = payloads[i]

    def set_extras(self):
        if self.has_extras:
            handles, (rows, batch) = self.some_handles(4), self.extras(4)
            names = self.rng.choice(list(EXTRAS), self.rng.integers(4), replace=False).tolist()
            live = self.live_entries(handles)
            assert self.memory.set_extras(handles, {n: batch[n] for n in names}) == len(live)
            for i, entry in live:
                entry.extras = entry.extras | {name: rows[i][name] for name in names}

    def get_fields(self):
        whole = self.memory.get(self.memory.handles())
        names = self.rng.choice(list(whole), 2, replace=False).tolist()
        part = self.memory.get(self.memory.handles(), fields=names)
        assert list(part) == sorted(names, key=lambda name: name == "extras")
        assert_identical(part, {name: whole[name] for name in names})

    def clear(self):
        self.memory.clear()
        self.model.clear()

    def reload(self):
        clone = copy.deepcopy if self.coin() else lambda memory: pickle.loads(pickle.dumps(memory))
        self.memory = clone(self.memory)

    def refused_call(self):
        """The fault is in the last row, after good ones that must not be written either."""
        keys, actions = np.ones((3, DIM)), np.zeros(3, int)
        values, ids = np.zeros(3), np.arange(3) if self.use_ids else None
        fault = self.rng.integers(5)
        if fault == 0 and self.cosine:
            keys[-1] = 0
        elif fault == 0:
            keys[-1, 0] = self.rng.choice([math.nan, math.inf, 2e17])
        elif fault == 1:
            values[-1] = self.rng.choice([math.nan, -math.inf])
        elif fault == 2:
            actions[-1] = self.rng.choice([-1, 99])
        elif fault == 3:
            keys = np.ones((3, DIM + 1))
        else:
            values = values[:2]
        with pytest.raises(IndexError if fault == 2 else ValueError):
            self.write_plainly(keys, values, actions, ids)

    def write_plainly(self, keys, values, actions, ids):
        kept = {"payloads": self.payloads(3), "extras": self.extras(3)[1]}
        self.memory.write(keys, values, actions, ids, **kept)


class EpisodicTwins(Twins):
    def __init__(self, capacity, num_actions, backend, seed, use_ids, best_actions=None, **options):
        memory = ecore.EpisodicMemory(
            capacity, DIM, num_actions, best_actions=best_actions, backend=backend, **options
        )
        model = ValueModel(capacity, num_actions, **self.for_the_model(options))
        super().__init__(memory, model, seed, use_ids)
        self.num_flags = best_actions

    def write(self):
        keys, actions, ids, rows = self.batch(writing=True)
        values, merge = self.numbers(len(keys)), self.rng.random() < 0.9
        if self.num_flags:
            actions = self.rng.integers(self.num_flags, size=len(keys))
        payloads, (extras, batch) = self.payloads(len(keys)), self.extras(len(keys))
        columns = zip(rows, values, actions, payloads or [None] * len(keys), extras, strict=True)
        entries = [
            self.model.write(key, value, table, id, merge=merge, flag=flag, payload=one, extras=own)
            for (key, table, id), value, flag, one, own in columns
        ]
        kept = {"payloads": payloads, "extras": batch}
        handles = self.memory.write(keys, values, actions, ids, merge=merge, **kept)
        self.note(handles, entries)

    def estimate(self):
        keys, _, ids, rows = self.batch()
        touch = self.coin()
        sources = self.sources(rows, touch)
        reading = self.memory.read(keys, ids, touch=False)
        assert_array_equal(self.memory.estimate(keys, ids, touch=touch), reading.values)
        assert_close(reading.values, [self.model.value(s) for s, _ in sources])
        assert_close(reading.counts, [sum(w * e.count for w, e in s) for s, _ in sources])
        assert reading.matched.ravel().tolist() == [matched for _, matched in sources]
        for flag in range(self.num_flags or 0):
            expected = [sum(w for w, e in s if flag in e.flags) for s, _ in sources]
            assert_close(reading.best_actions[:, flag], expected)


class CountTwins(Twins):
    calls = (*Twins.calls, "write_episode")
    BETA, R_MAX = 0.25, 7.0

    def __init__(self, capacity, num_actions, backend, seed, use_ids, **options):
        options = {"alpha": 0.25, "kernel": "softmax", **options}
        memory = ecore.CountBasedMemory(
            capacity, DIM, num_actions, beta=self.BETA, r_max=self.R_MAX, backend=backend, **options
        )
        model = ValueModel(capacity, num_actions, default=self.BETA, **self.for_the_model(options))
        super().__init__(memory, model, seed, use_ids)

    def bonus(self, match):
        return self.BETA / math.sqrt(match.count) if match else self.R_MAX

    def write_model(self, rows, external, internal):
        return [
            self.model.write(key, value, action, id, internal=inner)
            for (key, action, id), value, inner in zip(rows, external, internal, strict=True)
        ]

    def write(self):
        keys, actions, ids, rows = self.batch(writing=True)
        external, internal = self.numbers(2, len(keys))
        handles = self.memory.write(keys, external, internal, actions, ids)
        self.note(handles, self.write_model(rows, external, internal))

    def write_plainly(self, keys, values, actions, ids):
        self.memory.write(keys, np.zeros(3), values, actions, ids)

    def write_episode(self):
        keys, actions, ids, rows = self.batch(writing=True)
        rewards, gamma = self.numbers(len(keys)), 0.9
        bonuses = [self.bonus(self.model.match(*row)) for row in rows]
        returns, internal = list(rewards), [0.0] * len(keys)
        for t in reversed(range(len(keys) - 1)):
            returns[t] = rewards[t] + gamma * returns[t + 1]
            internal[t] = bonuses[t + 1] + gamma * internal[t + 1]
        handles = self.memory.write_episode(keys, rewards, actions, ids, gamma=gamma)
        self.note(handles, self.write_model(rows, returns, internal))

    def check_lookup(self, found, matches):
        super().check_lookup(found.values, matches)
        assert_close(found.bonuses, [self.bonus(match) for match in matches])

    def estimate(self):
        keys, _, ids, rows = self.batch()
        touch = self.coin()
        sources = self.sources(rows, touch)
        values, bonuses = self.memory.estimate(keys, ids, touch=touch)
        assert_close(values, [self.model.value(s) for s, _ in sources])
        assert_close(bonuses, [self.bonus(s[0][1]) if hit else self.BETA for s, hit in sources])


class DictionaryTwins(Twins):
    calls = (*Twins.calls, "forward", "apply_gradients", "sample_keys")

    def __init__(self, capacity, num_actions, backend, seed, use_ids, **options):
        options = {"update": 0.25, "payload_dtype": "int16", **options}
        memory = ecore.DifferentiableDictionary(
            capacity, DIM, num_actions, seed=0, backend=backend, **options
        )
        model = ValueModel(capacity, num_actions, kernel="inverse", **self.for_the_model(options))
        super().__init__(memory, model, seed, use_ids)

    def write(self):
        keys, actions, ids, rows = self.batch(writing=True)
        values, payloads = self.numbers(len(keys)), self.payloads(len(keys))
        merge, entries, (extras, batch) = self.coin(), [], self.extras(len(keys))
        for (key, action, id), value, *own in zip(rows, values, payloads, extras, strict=True):
            entries.append(self.model.write(key, value, action, id, merge=merge))
            entries[-1].payload, entries[-1].extras = own
        kept = {"payloads": payloads, "extras": batch}
        handles = self.memory.write(keys, values, actions, ids, merge=merge, **kept)
        self.note(handles, entries)

    def estimate(self):
        (keys, _, _, rows), touch = self.batch(), self.coin()
        actions = range(self.memory.num_actions)
        sources = [self.model.weighted(key, a, touch) for key, _, _ in rows for a in actions]
        assert_close(self.memory.estimate(keys, touch=touch), list(map(self.model.value, sources)))

    def forward(self):
        keys, actions, _, rows = self.batch()
        touch = self.coin()
        expected = [self.model.value(self.model.weighted(key, a, touch)) for key, a, _ in rows]
        assert_close(self.memory.forward(keys, actions, touch=touch).values, expected)

    def apply_gradients(self):
        handles = self.some_handles(2, 3)
        on_keys, on_values = self.rng.integers(-1, 2, (2, 3, DIM)), self.numbers(2, 3)
        live = self.live_entries(handles)
        assert self.memory.apply_gradients(handles, on_keys, on_values, learning_rate=0.5) == len(
            live
        )
        for entry in {entry for _, entry in live}:
            uses = [i for i, other in live if other is entry]
            gradient = on_keys.reshape(-1, DIM)[uses].sum(axis=0)
            entry.value -= 0.5 * on_values.ravel()[uses].sum()
            if not self.cosine:
                entry.key = (entry.key - 0.5 * gradient).astype("f4")
                continue
            turned = unit(entry.key - 0.5 * (gradient - (gradient @ entry.key) * entry.key))
            entry.key = self.memory.get(handles.flat[uses[0]])["key"]  # Its last bit may differ.
            assert_allclose(entry.key, turned, atol=1e-6)

    def sample_keys(self):
        if stored := {tuple(entry.key) for entry in self.model.entries()}:
            assert set(map(tuple, self.memory.sample_keys(5, balanced=self.coin()))) <= stored
