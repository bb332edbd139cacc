"""The functions in examples/algorithm_batches.py draw what their docstrings say."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer
from tests.support.frequencies import assert_frequencies
from tests.support.replay_model import same

EXAMPLE = Path(__file__).parents[2] / "examples" / "algorithm_batches.py"
SPACES = {"obs": Field(), "action": Field((), "int64"), "seed": 0}


@pytest.fixture
def recipes():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def episode(number, length):
    """Step t has 100 × number + t as its obs, its action and its reward."""
    names = 100 * number + np.arange(length)
    return names, names, names, names + 1, names == names[-1]


def filled(*lengths, **options):
    buffer = ReplayBuffer(1000, **SPACES, **options)
    for number, length in enumerate(lengths):
        buffer.extend(*episode(number, length))
    return buffer


def test_dreamer_crosses_episodes_without_padding_and_leads_with_the_newest(recipes):
    buffer = filled(7, 3, 9, 5)
    stream = buffer.get(buffer.handles())["obs"]
    batch = recipes.dreamer_batch(buffer, size=3000, length=6, fresh=1000, newest=10)
    starts = stream.searchsorted(batch["obs"][:, 0])
    assert np.array_equal(batch["obs"], stream[starts[:, None] + np.arange(6)])
    assert np.array_equal(batch["first"], batch["obs"] % 100 == 0)
    assert_frequencies(starts[:1000], dict.fromkeys(range(14, 19), 1))
    assert_frequencies(starts[1000:], dict.fromkeys(range(19), 1))


def test_tdmpc2_slices_stay_in_one_episode_and_end_with_its_last_observation(recipes):
    obs, action, reward, terminated = recipes.tdmpc2_batch(filled(5, 2, 3), size=500, horizon=3)
    assert_frequencies(obs[0], dict.fromkeys([0, 1, 2, 200], 1))
    assert np.array_equal(obs, obs[0] + np.arange(4)[:, None])
    assert np.array_equal(action, obs[:-1])
    assert np.array_equal(reward, obs[:-1])
    assert np.array_equal(terminated, np.isin(obs[1:], [5, 203]))


def test_r2d2_starts_overlap_and_come_with_the_state_of_their_first_step(recipes):
    buffer = recipes.r2d2_buffer(19, **SPACES)
    for number, length in (1, 14), (2, 6):  # This evicts step 100.
        for age, step in enumerate(zip(*episode(number, length), strict=True)):
            recipes.r2d2_add(buffer, step, age, np.full(2, step[0], np.float32), period=4)
    batch, states = recipes.r2d2_batch(buffer, size=500, length=8, burn_in=4, state_size=2)
    starts = batch["obs"][:, 4]
    expected = {104: 0, 108: 104, 112: 108, 200: 200, 204: 200}
    assert_frequencies(starts, dict.fromkeys(expected, 1))
    assert states.tolist() == [[expected[start]] * 2 for start in starts]
    assert batch["obs"][starts == 104][0].tolist() == [0, *range(101, 112)]

    buffer.update_priorities(batch["handle"], starts - 100)
    starts = recipes.r2d2_batch(buffer, size=2000, burn_in=4, state_size=2)[0]["obs"][:, 4]
    assert_frequencies(starts, {start: (start - 100) ** 0.9 for start in expected})


def test_muzero_has_a_value_target_at_each_position_and_zero_past_the_end(recipes):
    buffer = ReplayBuffer(100, **SPACES, gamma=1)
    moves = np.arange(20)
    buffer.extend(moves, moves % 4, np.ones(20), moves + 1, moves == 19)
    batch = recipes.muzero_batch(buffer, lambda obs: 120 - obs)  # It overrates every state by 100.
    places = batch["obs"][:, :1] + np.arange(6)
    assert np.array_equal(batch["value_target"], np.maximum(20 - places, 0) + 100 * (places < 10))
    assert not batch["valid"].all()


def test_the_links_of_joined_graphs_lead_to_the_same_nodes(recipes):
    spaces = pytest.importorskip("gymnasium").spaces
    space = spaces.Graph(spaces.Box(0, 1, (5,)), spaces.Discrete(3), seed=0)
    graphs = [space.sample(num_nodes=size) for size in range(3, 20)]
    buffer = ReplayBuffer(100, **SPACES | {"obs": space})
    handles = [buffer.add(graph, 0, 0.0, graph, True) for graph in graphs]
    joined = recipes.as_one_graph(buffer.get(handles)["obs"])
    ends = np.concatenate([graph.nodes[graph.edge_links] for graph in graphs])
    assert np.array_equal(joined["x"][joined["edge_index"].T], ends)
    assert np.bincount(joined["batch"]).tolist() == list(range(3, 20))


def test_action_chunks_repeat_the_edges_of_their_episode(recipes):
    obs, actions, valid = recipes.chunk_batch(filled(5, 5), size=300, chunk=3, history=2)
    now = obs[:, 1:]
    assert len(np.unique(now)) == 10
    assert np.array_equal(obs[:, :1], now - (now % 100 > 0))
    assert np.array_equal(actions, np.minimum(now + np.arange(3), now // 100 * 100 + 4))
    assert np.array_equal(valid, now % 100 + np.arange(3) < 5)


def test_every_rlpd_minibatch_is_half_prior_data(recipes):
    buffer = filled(50, demonstrations=ecore.Demonstrations())
    buffer.extend(*episode(1, 3), pinned=True)
    minibatches = recipes.rlpd_minibatches(buffer, size=8, updates=5)
    assert [(one["obs"] >= 100).tolist() for one in minibatches] == [[True] * 4 + [False] * 4] * 5


def test_goals_lie_at_geometric_offsets_within_the_episode(recipes):
    batch = recipes.goal_batch(filled(4, 4), size=5000, gamma=0.6)
    chances = {(t, k): 0.4 * 0.6 ** (k - 1) for t in range(4) for k in range(1, 4 - t)}
    chances |= {(t, 4 - t): 0.6 ** (3 - t) for t in range(4)}
    drawn = zip(batch["obs"] % 100, batch["goal"] - batch["obs"], strict=True)
    assert_frequencies(list(drawn), chances)


def test_relabelled_rewards_enter_windows(recipes):
    buffer = filled(4, 3, n_step=2, gamma=0.5)
    recipes.relabel(buffer, lambda obs, action: -(obs + action), part=3)
    assert buffer.get(buffer.handles())["reward"].tolist() == [-1, -4, -7, -6, -301, -304, -204]


def test_a_sampler_of_ones_own_balances_actions(recipes):
    buffer, times = ReplayBuffer(10, **SPACES), np.arange(6)
    buffer.extend(times, [0, 0, 3, 0, 1, 1], times, times + 1, False)
    batch = next(recipes.balanced_batches(buffer, size=2000))
    assert_frequencies(batch["obs"], {0: 2, 1: 2, 2: 6, 3: 2, 4: 3, 5: 3})


def recorded(env):
    """Seeds the environment's resets, and returns a random policy and the list of its steps."""
    steps, step, reset, seen = [], env.step, env.reset, {}

    def policy(agent, obs):
        seen[agent] = obs.copy()
        return int(rng.integers(env.action_space(agent).n))

    def recording_step(actions):
        outcome = step(actions)
        steps.append((dict(seen), actions, *outcome[:4]))
        return outcome

    rng = np.random.default_rng(0)
    env.step, env.reset = recording_step, lambda: reset(seed=len(steps))
    return policy, steps


@pytest.mark.heavy
def test_a_pettingzoo_team_is_stored_with_one_reward_for_each_agent(recipes):
    env = pytest.importorskip("mpe2.simple_adversary_v3").parallel_env(max_cycles=5)
    policy, steps = recorded(env)
    buffer = recipes.collect_team(env, 12, policy)
    assert buffer.episodes()["length"].tolist() == [5, 5, 2]
    for handle, (obs, actions, next_obs, *_) in zip(buffer.handles(), steps, strict=True):
        stored = buffer.get(handle, fields=["obs", "action", "next_obs"])
        assert same(stored, {"obs": obs, "action": actions, "next_obs": next_obs})
    rewards = [[step[3][agent] for agent in env.possible_agents] for step in steps]
    window = buffer.get(buffer.handles()[3], n_step=3, gamma=0.5)
    assert np.allclose(window["reward"], np.dot([1, 0.5], rewards[3:5]))
    assert window["discount"] == 0.25


@pytest.mark.heavy
def test_pettingzoo_agents_that_leave_end_only_their_own_streams(recipes):
    pytest.importorskip("pygame")
    pettingzoo = pytest.importorskip("pettingzoo")
    env = pettingzoo.make("parallel", "butterfly/knights_archers_zombies_v11", spawn_delay=2)
    policy, steps = recorded(env)
    buffer = recipes.collect_agents(env, 200, policy)
    assert any(len(step[1]) < len(env.possible_agents) for step in steps)
    assert buffer.num_cuts == 0
    keys = ["obs", "action", "next_obs", "reward", "terminated", "truncated"]
    stored = buffer.get(buffer.handles(), fields=[*keys, "env_id"])
    for number, agent in enumerate(env.possible_agents):
        for index, key in enumerate(keys):
            expected = [step[index][agent] for step in steps if agent in step[1]]
            assert np.array_equal(stored[key][stored["env_id"] == number], expected)
