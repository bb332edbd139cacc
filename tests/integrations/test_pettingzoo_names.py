"""PettingZoo lets agents have any hashable name, and tutorials number them."""

import copy

import numpy as np
import pytest

import ecore
from tests.support.replay_model import same, stack

pettingzoo = pytest.importorskip("pettingzoo")
pytestmark = pytest.mark.heavy


class Numbered(pettingzoo.ParallelEnv):
    """A particle world whose agents are called 0, 1 and 2. The first has a space of its own."""

    def __init__(self, number):
        self.env = pytest.importorskip("mpe2.simple_adversary_v3").parallel_env(max_cycles=5)
        self.names = {number(i): name for i, name in enumerate(self.env.possible_agents)}
        self.possible_agents = list(self.names)

    def observation_space(self, agent):
        return self.env.observation_space(self.names[agent])

    def action_space(self, agent):
        return self.env.action_space(self.names[agent])

    def renamed(self, results):
        self.agents = [agent for agent, name in self.names.items() if name in self.env.agents]
        return [{agent: part[name] for agent, name in self.names.items()} for part in results]

    def reset(self, seed=None, options=None):
        return self.renamed(self.env.reset(seed, options))

    def step(self, actions):
        return self.renamed(self.env.step({self.names[k]: v for k, v in actions.items()}))


@pytest.mark.parametrize("number", [int, np.int64])
def test_agents_that_are_numbered_keep_their_numbers_in_batches_and_files(number, tmp_path):
    env = Numbered(number)
    pytest.importorskip("pettingzoo.test").parallel_api_test(env, num_cycles=6)
    agents, steps = env.possible_agents, []
    buffer = ecore.ReplayBuffer(
        12,
        obs={agent: env.observation_space(agent) for agent in agents},
        action={agent: env.action_space(agent) for agent in agents},
        reward=ecore.Field((len(agents),)),
    )
    obs, _ = env.reset(seed=0)
    for time in range(12):
        actions = {agent: np.int64((time + agent) % 5) for agent in agents}
        next_obs, rewards, terminated, truncated, _ = env.step(actions)
        ends = all(terminated.values()), all(truncated.values())
        buffer.add(obs, actions, list(rewards.values()), next_obs, *ends)
        steps.append({"obs": obs, "action": actions, "next_obs": next_obs})
        obs = next_obs if env.agents else env.reset(seed=time)[0]

    buffer.save(tmp_path / "team")
    for one in (buffer, copy.deepcopy(buffer), ecore.load(tmp_path / "team")):
        assert one.episodes()["length"].tolist() == [5, 5, 2]
        assert same(one.get(one.handles(), fields=["obs", "action", "next_obs"]), stack(steps))
        assert list(one.sample(2, fields=["obs.1"])["obs"]) == [1]
