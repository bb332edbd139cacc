import math
import threading

import numpy as np
import pytest

import ecore
from ecore._persistent import _restore
from ecore._persistent.state import MemorySource, whole_copy
from tests.support.interrupts import assert_ctrl_c_ends

NAN = math.nan


def column(states):
    return np.asarray(states, float).reshape(-1, 1)


def walk(memory, states, *, action=0, reward=0.0, final_reward=None):
    """Adds the steps between these states. A `final_reward` makes the last step terminal."""
    rewards = np.full(len(states) - 1, reward)
    terminated = np.zeros(len(rewards), bool)
    if final_reward is not None:
        rewards[-1], terminated[-1] = final_reward, True
    return memory.add(column(states[:-1]), action, rewards, column(states[1:]), terminated)


def random_steps(rng, count, states, actions):
    sources, targets = rng.integers(states, size=(2, count))
    return (
        column(sources),
        rng.integers(actions, size=count),
        rng.normal(size=count),
        column(targets),
        rng.random(count) < 0.05,
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("gamma", "tolerance"), [(0.9, 1e-2), (0.95, 1e-10)])
def test_drained_sweeping_equals_value_iteration(seed, gamma, tolerance):
    rng = np.random.default_rng(seed)
    states, actions, count = 80, 3, 6000
    successors = rng.integers(states, size=(states, actions, 4))
    keys, action, reward, _, terminated = random_steps(rng, count, states, actions)
    source = keys[:, 0].astype(int)
    target = successors[source, action, rng.integers(4, size=count)]
    memory = ecore.GraphMemory(
        states, 1, actions, backup="expected", gamma=gamma, tolerance=tolerance, budget=50
    )
    for part in np.array_split(np.arange(count), 100):
        memory.add(keys[part], action[part], reward[part], column(target[part]), terminated[part])
    memory.sweep(10**8)
    assert memory.pending == 0

    pair = source * actions + action
    q = np.zeros((states, actions))
    for _ in range(800):
        returns = reward + gamma * ~terminated * q.max(axis=1)[target]
        q = (np.bincount(pair, returns) / np.bincount(pair)).reshape(states, actions)
    error = np.abs(memory.lookup(column(range(states))) - q).max()
    assert error <= gamma * tolerance / (1 - gamma)


@pytest.mark.parametrize("num_actions", range(1, 7))
def test_a_state_is_worth_its_best_action_whichever_that_is(num_actions):
    for rewards in np.eye(num_actions):
        memory = ecore.GraphMemory(4, 1, num_actions, backup="expected", gamma=1)
        keys = np.ones((num_actions, 1))
        memory.add(keys, range(num_actions), rewards, keys, terminated=True)
        memory.add([0], 0, 0, [1])
        assert memory.lookup([0])[0] == 1


def test_a_backup_takes_the_largest_change_first():
    memory = ecore.GraphMemory(9, 1, 1, backup="expected", gamma=1, budget=0)
    for start, reward in [(0, 1.0), (10, -3.0), (20, 2.0)]:
        walk(memory, [start, start + 1, -1], final_reward=reward)
    assert memory.pending == 3
    assert memory.sweep(1) == 1
    assert memory.lookup(column([0, 10, 20])).ravel().tolist() == [0, -3, 0]
    assert memory.sweep(100) == 5


@pytest.mark.parametrize("winner_first", [False, True])
def test_maximum_backup_finds_a_route_that_no_episode_took(backend, winner_first):
    memory = ecore.GraphMemory(20, 1, 2, gamma=0.5, backend=backend)
    episodes = [([0, 1, 5, 2, -1], 0, 0.0), ([10, 11, 5, 12, -1], 1, 8.0)]
    for states, action, reward in episodes[:: -1 if winner_first else 1]:
        walk(memory, states, action=action, final_reward=reward)
    np.testing.assert_array_equal(memory.lookup(column([0, 1, 5])), [[1, NAN], [2, NAN], [0, 4]])


def test_an_episode_is_backed_up_whole_whatever_the_budget():
    memory = ecore.GraphMemory(50_000, 1, 1, gamma=1, budget=0)
    walk(memory, range(40_001), reward=-1.0, final_reward=-1.0)
    assert memory.lookup([0]) == [-40_000]


def test_an_unfinished_episode_is_not_taken_for_a_finished_one():
    memory = ecore.GraphMemory(9, 1, 1, gamma=1)
    walk(memory, [0, 1, 2], reward=-1.0)
    assert np.isnan(memory.lookup([0]))
    walk(memory, [2, -1], final_reward=-5.0)
    assert memory.lookup([0]) == [-7]


def endless_cycle(backup, budget):
    memory = ecore.GraphMemory(9, 1, 2, backup=backup, gamma=1, tolerance=0, budget=budget)
    walk(memory, [0, -1], action=1, final_reward=0.0)
    walk(memory, [0, 1, 2, 0], reward=1.0)
    return memory


@pytest.mark.parametrize("backup", ["max", "expected"])
def test_a_rewarding_cycle_ends_within_its_budget(backup):
    memory = endless_cycle(backup, 300)
    assert 100 <= memory.lookup([0])[0] <= 1000
    assert memory.sweep(5000) == 5000
    assert memory.pending > 0


def test_ctrl_c_ends_a_sweep_and_other_threads_run_meanwhile():
    memory = endless_cycle("expected", 0)
    assert_ctrl_c_ends(lambda: memory.sweep(2**32), once=lambda: memory.lookup([0])[0] > 1000)
    assert 1000 < memory.lookup([0])[0] < 2**30
    assert memory.sweep(10) == 10


@pytest.mark.parametrize("backup", ["max", "expected"])
def test_eviction_folds_edges_and_keeps_predecessors_values(backup):
    memory = ecore.GraphMemory(3, 1, 1, backup=backup, gamma=0.5)
    walk(memory, [0, 1, -1], reward=1.0, final_reward=4.0)
    walk(memory, [0, 2, -1], reward=1.0, final_reward=8.0)
    before = memory.lookup([0])
    walk(memory, [7, 8, -1], final_reward=100.0)
    assert memory.lookup([0]) == before == {"max": 5, "expected": 4}[backup]
    edges = memory.edges(memory.read([0]).handles)
    assert [edges[name].tolist() for name in ("target", "count", "reward")] == [[-1], [2], [4]]


@pytest.mark.parametrize("backup", ["max", "expected"])
def test_no_edge_points_at_a_reused_slot_and_size_stays_flat(backup):
    """Every step goes from n to a little above n, or to the hub 0, so a false edge shows."""
    rng = np.random.default_rng(0)
    memory = ecore.GraphMemory(200, 1, 3, backup=backup, gamma=0.9, budget=100)
    sizes = []
    for start in range(1, 20_000, 100):
        sources = start + rng.integers(150, size=300)
        actions = rng.integers(3, size=300)
        targets = np.where(actions == 0, 0, sources + actions)
        memory.add(column(sources), actions, rng.random(300), column(targets), actions == 9)
        edges = memory.edges()
        onward = edges["target"] >= 0
        source, target = (memory.get(edges[end][onward])["key"] for end in ("source", "target"))
        action = edges["action"][onward, None]
        np.testing.assert_array_equal(target, np.where(action == 0, 0, source + action))
        sizes.append(memory.nbytes)
    assert sizes[-1] <= min(1.01 * sizes[100], 1.25 * sizes[20])


def test_each_way_of_exhausting_an_action():
    memory = ecore.GraphMemory(9, 1, 4)

    def open_at(state):
        return memory.read([state]).open.tolist()

    assert open_at(0) == [True] * 4
    walk(memory, [0, -1], action=0, final_reward=0.0)
    walk(memory, [0, 0], action=1)
    walk(memory, [0, 1], action=2)
    walk(memory, [0, 1], action=3)
    assert open_at(0) == [False, False, True, False]
    for action in range(4):
        assert open_at(0)[2]
        walk(memory, [1, 0], action=action)
    assert open_at(0) == [False] * 4
    walk(memory, [1, 2], action=0)  # A new outcome reopens the way to it.
    assert open_at(0) == [False, False, True, False]


def test_following_open_actions_tries_everything():
    successors = np.random.default_rng(0).integers(30, size=(30, 3))
    successors[:, 0] = np.roll(np.arange(30), -1)
    memory = ecore.GraphMemory(30, 1, 3)
    state = 0
    for _ in range(90 * 31):
        choices = np.flatnonzero(memory.read([state]).open)
        if len(choices) == 0 and state == 0:
            break
        if len(choices) == 0:
            state = 0
            continue
        following = successors[state, choices[-1]]
        walk(memory, [state, following], action=choices[-1])
        state = following
    assert memory.num_edges == 90
    assert not memory.get(memory.handles())["open"].any()


def test_unknown_actions_come_from_the_neighbours_that_know_them():
    memory = ecore.GraphMemory(9, 1, 3, bandwidth=2, default=-1, bonus=5, bonus_tries=2)
    memory.add(column([0, 0, 1, 3]), [0, 0, 1, 1], [7, 7, 10, 20], column([0] * 4), True)
    reading = memory.read([0])
    assert reading.values == pytest.approx([7, (10 + 20 / math.e) / (1 + 1 / math.e), -1])
    assert reading.counts.tolist() == [2, 0, 0]
    assert reading.bonuses.tolist() == [0, 5, 5]
    assert reading.matched
    assert memory.estimate([-1e6]) == pytest.approx(reading.values)  # Far weights do not vanish.


def test_pseudo_counts_share_experience_and_leave_the_model_alone():
    memory = ecore.GraphMemory(9, 1, 1, backup="expected", pseudo_counts=True, bonus_tries=2)
    memory.add(column([0, 1, 1, 1]), 0, [0, 6, 6, 6], column([0] * 4), True)
    reading = memory.read([0])
    assert reading.counts == pytest.approx([1 + 3 / math.e])
    assert reading.values == pytest.approx([6 * (3 / math.e) / (1 + 3 / math.e)])
    assert reading.bonuses == [0]
    assert memory.lookup([0]) == [0]
    assert memory.get(reading.handles)["count"] == [1]


def test_replaced_keys_keep_their_edges(backend):
    memory = ecore.GraphMemory(2, 1, 1, gamma=1, k=1, backend=backend)
    (stale,) = walk(memory, [50, -1], final_reward=0.0)
    handles = walk(memory, [0, 1, -1], reward=1.0, final_reward=2.0)
    assert memory.set_keys([stale, *handles], column([99, 10, -10])) == 2
    np.testing.assert_array_equal(memory.lookup(column([0, 10, -10, 99])).T, [[NAN, 3, 2, NAN]])
    assert memory.estimate([2]) == [3]
    walk(memory, [-10, -1], final_reward=5.0)
    assert memory.lookup([10]) == [6]


def test_shapes_depend_on_the_arguments_alone():
    memory = ecore.GraphMemory(9, 2, 3)
    for _ in range(2):
        for batch in [(), (0,), (1,), (4,)]:
            keys = np.zeros((*batch, 2))
            reading = memory.read(keys)
            assert [part.shape for part in reading] == [(*batch, 3)] * 4 + [batch]
            assert memory.lookup(keys).shape == memory.estimate(keys).shape == (*batch, 3)
            handles = memory.add(keys, 0, np.zeros(batch), keys + 1)
            assert handles.shape == batch
            assert memory.get(handles)["value"].shape == (*batch, 3)
    assert repr(memory).endswith(": 2 states, 1 edges>")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 1}, "capacity"),
        ({"num_actions": 0}, "num_actions"),
        ({"capacity": 10**9, "num_actions": 1000}, "GB"),
        ({"backup": "mean"}, "backup"),
        ({"gamma": 1.5}, "gamma"),
        ({"tolerance": -1}, "tolerance"),
        ({"bandwidth": 0}, "bandwidth"),
        ({"default": NAN}, "default"),
        ({"pseudo_counts": True}, "pseudo_counts needs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ecore.GraphMemory(**{"capacity": 9, "dim": 1, "num_actions": 2, **options})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"keys": [[0, 0], [1, 1]]}, ValueError, "keys must have shape"),
        ({"next_keys": [[1], [NAN]]}, ValueError, "next_keys must be finite"),
        ({"next_keys": [[1]] * 3}, ValueError, "next_keys must have 2 rows"),
        ({"actions": [0, 2]}, IndexError, "actions must be in"),
        ({"actions": [0]}, ValueError, "actions must be one action or 2"),
        ({"rewards": [0, math.inf]}, ValueError, "rewards must be finite"),
        ({"rewards": [0, 1e308]}, ValueError, "rewards must be finite and within"),
        ({"terminated": [0, 2]}, ValueError, "terminated"),
        ({"next_ids": [1, 2]}, ValueError, "ids and next_ids"),
        ({"ids": [1, 2], "next_ids": [2, 3]}, ValueError, "without ids"),
    ],
)
def test_a_bad_batch_changes_nothing(change, error, message):
    memory = ecore.GraphMemory(9, 1, 2)
    walk(memory, [5, 6])
    steps = {"keys": [[0], [1]], "actions": 0, "rewards": [0, 0], "next_keys": [[1], [2]]}
    with pytest.raises(error, match=message):
        memory.add(**steps | change)
    assert (len(memory), memory.num_edges) == (2, 1)


def test_threads_share_one_memory():
    memory = ecore.GraphMemory(50, 1, 2, backup="expected", gamma=0.5)

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(100):
            memory.add(*random_steps(rng, 20, 50, 2))
            memory.read(column(range(60)))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert memory.edges()["count"].sum() == 3 * 100 * 20


def test_a_graph_of_many_chunks_is_saved_whole(tmp_path):
    memory = ecore.GraphMemory(40_000, 1, 4, backup="expected", gamma=0.5)
    memory.add(*random_steps(np.random.default_rng(0), 120_000, 45_000, 4))
    memory.save(tmp_path / "graph")
    twin = ecore.load(tmp_path / "graph")
    assert twin.pending == memory.pending > 0
    assert twin.sweep(50_000) == memory.sweep(50_000)
    np.testing.assert_equal(twin.edges(), memory.edges())
    np.testing.assert_equal(twin.get(twin.handles()), memory.get(memory.handles()))


@pytest.mark.parametrize(
    ("name", "where", "value", "message"),
    [
        ("edge_links", (0, 0), 3, "does not exist"),
        ("edge_links", (0, 0), -1, "does not exist"),
        ("edge_links", (0, 2), 3, "does not exist"),
        ("edge_links", (0, 2), -2, "does not exist"),
        ("edge_links", (0, 1), 2, "action is out of range"),
        ("edge_links", (0, 2), 0, "first to find"),
        ("edge_links", (0, 2), 2, "first to find"),
        ("edge_links", (2, 3), 1, "first to find"),
        ("edge_links", (1,), [0, 0, 1, 0], "twice"),
        ("edge_tallies", (0, 0), 0, "count"),
        ("edge_tallies", (0, 0), 1.5, "count"),
        ("edge_tallies", (0, 1), NAN, "reward"),
        ("values", (0, 0), NAN, "does not fit its edges"),
        ("values", (0, 0), math.inf, "does not fit its edges"),
        ("values", (0, 1), 1.0, "does not fit its edges"),
        ("passed_values", (0,), NAN, "passed value"),
    ],
)
def test_impossible_contents_are_refused(name, where, value, message):
    memory = ecore.GraphMemory(9, 1, 2, backup="expected")
    walk(memory, [0, 1, 2, -1], final_reward=1.0)
    state = memory._state()
    arrays = {key: whole_copy(array) for key, array in state.arrays.items()}
    arrays[name][where] = value
    with pytest.raises(ecore.CheckpointError, match=message):
        _restore("GraphMemory", MemorySource(state.config, arrays), {})
