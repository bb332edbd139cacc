"""A slow graph memory that derives all it can from one dict of edges."""

import math
from dataclasses import dataclass, field

import numpy as np

END = -1


@dataclass
class StateModel:
    key: np.ndarray
    id: int | None
    passed: float
    best: dict = field(default_factory=dict)  # By action, for the maximum backup only.
    finder: tuple | None = None


class GraphModel:
    def __init__(
        self,
        capacity,
        num_actions,
        *,
        backup="max",
        gamma=0.99,
        tolerance=1e-6,
        budget=1000,
        k=11,
        bandwidth=1.0,
        pseudo_counts=False,
        threshold=0.0,
        default=0.0,
    ):
        self.capacity, self.actions = capacity, range(num_actions)
        self.maximum, self.gamma = backup == "max", gamma
        self.tolerance, self.budget, self.threshold = tolerance, budget, threshold
        self.k, self.bandwidth, self.pseudo_counts = k, bandwidth, pseudo_counts
        self.default = default
        self.clear()

    def clear(self):
        self.states = []  # By slot, since slots break ties.
        self.holes = []  # The last is filled first. A hole keeps a state with no edges.
        self.order = []  # Slots, least recently used first.
        self.edges = {}  # (source, action, target) -> the rewards that it paid.

    def outcomes(self, slot, action):
        return {t: paid for (s, a, t), paid in self.edges.items() if (s, a) == (slot, action)}

    def count(self, slot, action):
        return sum(map(len, self.outcomes(slot, action).values()))

    def future(self, target):
        return 0.0 if target == END else self.gamma * self.states[target].passed

    def q(self, slot, action):
        if self.maximum:
            return self.states[slot].best.get(action, math.nan)
        returns = [
            reward + self.future(target)
            for target, paid in self.outcomes(slot, action).items()
            for reward in paid
        ]
        return sum(returns) / len(returns) if returns else math.nan

    def value(self, slot):
        values = (self.q(slot, action) for action in self.actions)
        return max((q for q in values if not math.isnan(q)), default=math.nan)

    def is_open(self, slot, action):
        found = [t for t, state in enumerate(self.states) if state.finder == (slot, action)]
        return self.count(slot, action) == 0 or any(
            self.is_open(target, onward) for target in found for onward in self.actions
        )

    def queue(self):
        """Slots by falling priority, which is compared to 21 significant bits."""
        entries = []
        for slot in self.order:
            state = self.states[slot]
            value = self.value(slot)
            gap = math.inf if math.isnan(state.passed) else abs(value - state.passed)
            if not math.isnan(value) and gap > self.tolerance:
                entries.append((-int(np.float64(gap).view(np.int64) >> 32), slot))
        return [slot for _, slot in sorted(entries)]

    def sweep(self, budget):
        for done in range(budget):
            if not (queue := self.queue()):
                return done
            slot = queue[0]
            self.states[slot].passed = self.value(slot)
            for (source, action, target), paid in self.edges.items():
                if self.maximum and target == slot:
                    self.offer(source, action, sum(paid) / len(paid) + self.future(slot))
        return budget

    def offer(self, slot, action, value):
        best = self.states[slot].best
        if not math.isnan(value):
            best[action] = max(value, best.get(action, -math.inf))

    def back_up_step(self, source, action, reward, target):
        future = 0.0 if target == END else self.gamma * self.value(target)
        self.offer(source, action, reward + future)

    def nearest(self, key):
        return sorted((math.dist(key, self.states[slot].key), slot) for slot in self.order)

    def match(self, key, state_id):
        if state_id is not None:
            return next((slot for slot in self.order if self.states[slot].id == state_id), None)
        return next((i for d, i in self.nearest(key) if d <= self.threshold), None)

    def touch(self, slot):
        self.order = [other for other in self.order if other != slot] + [slot]

    def evict(self, slot):
        future = 0.0 if math.isnan(self.future(slot)) else self.future(slot)
        for source, action, target in [e for e in self.edges if slot in (e[0], e[2])]:
            paid = self.edges.pop((source, action, target))
            if source != slot:
                ending = self.edges.setdefault((source, action, END), [])
                ending.extend(reward + future for reward in paid)
        for state in self.states:
            if state.finder and state.finder[0] == slot:
                state.finder = None

    def remove(self, slot):
        self.evict(slot)
        self.states[slot].finder = None
        self.order.remove(slot)
        self.holes.append(slot)

    def visit(self, key, state_id, finder=None):
        slot = self.match(key, state_id)
        if slot is None:
            if self.holes:
                slot = self.holes.pop()
            elif len(self.states) < self.capacity:
                slot = len(self.states)
                self.states.append(None)
            else:
                slot = self.order[0]
                self.evict(slot)
            passed = math.nan if self.maximum else 0.0
            self.states[slot] = StateModel(key, state_id, passed, finder=finder)
        elif state_id is not None:
            self.states[slot].key = key
        self.touch(slot)
        return slot

    def add(self, keys, actions, rewards, next_keys, terminated, ids=None, next_ids=None):
        if ids is None:
            ids = next_ids = [None] * len(keys)
        steps = []
        for i, (action, reward) in enumerate(zip(actions, rewards, strict=True)):
            source = self.visit(keys[i], ids[i])
            target = (
                END if terminated[i] else self.visit(next_keys[i], next_ids[i], (source, action))
            )
            self.edges.setdefault((source, action, target), []).append(reward)
            ends = {slot: self.states[slot] for slot in (source, target) if slot != END}
            steps.append((ends, (source, action, reward, target)))
            if self.maximum:
                self.back_up_step(*steps[-1][1])
        for ends, step in reversed(steps if self.maximum else []):
            if all(self.states[slot] is state for slot, state in ends.items()):
                self.back_up_step(*step)
        self.sweep(self.budget)

    def own(self, slot):
        """(values, counts, open) of one state, or of none."""
        if slot is None:
            return [[blank] * len(self.actions) for blank in (math.nan, 0, True)]
        return [[of(slot, a) for a in self.actions] for of in (self.q, self.count, self.is_open)]

    def pooled(self, neighbors, action):
        """(Q, count) from the pseudo-counts of each outcome."""
        weight = total = 0.0
        for distance, slot in neighbors:
            closeness = math.exp(-distance / self.bandwidth)
            for target, paid in self.outcomes(slot, action).items():
                weight += closeness * len(paid)
                total += closeness * (sum(paid) + len(paid) * self.future(target))
        return (total / weight if weight else math.nan), weight

    def smoothed(self, neighbors, action):
        known = [(d, q) for d, slot in neighbors if not math.isnan(q := self.q(slot, action))]
        weights = [math.exp(-distance / self.bandwidth) for distance, _ in known]
        return np.average([q for _, q in known], weights=weights) if known else math.nan

    def lookup(self, key, state_id, touch):
        slot = self.match(key, state_id)
        if touch and slot is not None:
            self.touch(slot)
        return self.own(slot)[0]

    def read(self, key, state_id, touch):
        slot = self.match(key, state_id)
        values, counts, is_open = self.own(slot)
        needs_neighbors = self.pseudo_counts or np.isnan(values).any()
        neighbors = self.nearest(key)[: self.k] if needs_neighbors else []
        for action in self.actions:
            if self.pseudo_counts:
                shared, count = self.pooled(neighbors, action)
                counts[action] = max(counts[action], count)
                choices = [shared, values[action], self.default]
            else:
                choices = [values[action], self.smoothed(neighbors, action), self.default]
            values[action] = next(choice for choice in choices if not math.isnan(choice))
        for used in [other for _, other in reversed(neighbors)] + [slot]:
            if touch and used is not None:
                self.touch(used)
        return values, counts, is_open, slot is not None


def assert_agrees(memory, model):
    """The two hold the same states in the same order, with the same edges and values."""
    handles = memory.handles()
    assert len(memory) == len(handles) == len(model.order)
    assert memory.pending == len(model.queue())
    stored = memory.get(handles)
    for row, slot in enumerate(model.order):
        values, counts, is_open = model.own(slot)
        assert stored["key"][row].tolist() == list(model.states[slot].key)
        np.testing.assert_allclose(stored["value"][row], values, rtol=1e-9, atol=1e-9)
        assert stored["count"][row].tolist() == counts
        assert stored["open"][row].tolist() == is_open
        assert (stored["id"][row] if "id" in stored else None) == model.states[slot].id

    slot_of = {-1: END, **dict(zip(handles.tolist(), model.order, strict=True))}
    edges = memory.edges()
    assert memory.num_edges == len(edges["source"]) == len(model.edges)
    for source, action, target, count, reward in zip(*edges.values(), strict=True):
        paid = model.edges[slot_of[source], action, slot_of[target]]
        assert count == len(paid)
        assert math.isclose(reward, sum(paid) / len(paid), rel_tol=1e-9, abs_tol=1e-9)
