"""Functions that draw or store steps as particular algorithms need them. Copy one and change it."""

import numpy as np

import ecore
from ecore import Field, ReplayBuffer

rng = np.random.default_rng(0)


def dreamer_batch(buffer, size=16, length=64, fresh=4, newest=1024):
    """DreamerV3: unpadded sequences that run across episodes, with a few from the newest steps.

    The model resets its state where "first" is true. `newest` counts the steps of all environments,
    so keep it above `length` × `num_envs`. A position's reward and "terminated" are the outcome of
    its action. Add "next_obs" to see each episode's final observation. Stored latents go back with
    `set_extras(batch["step_handle"], ...)`.
    """
    fields = ["obs", "action", "reward", "terminated", "first", "step_handle"]
    options = {"cross_episodes": True, "full": True, "fields": fields}
    recent = buffer.sample_sequences(fresh, length, newest=newest, **options)
    others = buffer.sample_sequences(size - fresh, length, **options)
    return {key: np.concatenate([recent[key], others[key]]) for key in fields}


def tdmpc2_batch(buffer, size=256, horizon=3):
    """TD-MPC2: unpadded slices of one episode, time first, with one more obs than actions."""
    fields = ["all_obs", "action", "reward", "terminated"]
    batch = buffer.sample_sequences(size, horizon, full=True, fields=fields)
    return [batch[key].swapaxes(0, 1) for key in fields]


def r2d2_buffer(capacity, **spaces):
    """R2D2: a sequence starts at every 40th step of an episode, so neighbours overlap by half.

    The other steps get priority 0, which under `epsilon=0` is never drawn. Only the starts keep a
    recurrent state, as a snapshot.
    """
    sampler = ecore.Prioritized(alpha=0.9, beta=0.6, epsilon=0)
    return ReplayBuffer(capacity, **spaces, sampler=sampler, snapshots=True)


def r2d2_add(buffer, step, age, state, period=40):
    """`age` counts the episode's earlier steps, and `state` is the float32 one before this step."""
    if age % period == 0:
        buffer.add(*step, snapshot=state.tobytes())
    else:
        buffer.add(*step, priority=0)


def r2d2_batch(buffer, size=64, length=80, burn_in=40, state_size=512):
    """Returns sequences, and the recurrent state at each one's first valid position.

    Keep `burn_in` a multiple of `period`, and hold the state still where "valid" is false. A
    burn-in whose first steps were evicted starts from zeros. Update `batch["handle"]` with
    priorities above 0.
    """
    batch = buffer.sample_sequences(size, length, burn_in=burn_in)
    firsts = batch["step_handle"][np.arange(size), batch["valid"].argmax(axis=1)]
    states = [data or bytes(4 * state_size) for data in buffer.get_snapshots(firsts)]
    return batch, np.stack([np.frombuffer(data, np.float32) for data in states])


def muzero_batch(buffer, value_of, size=256, unroll=5, n_step=10):
    """MuZero: a sequence to unroll the model over, with an n-step value target at each position.

    Keep the search's policy and value as extras. `value_of` is the target network. Positions past
    the episode's end are not valid, and their targets are 0.
    """
    batch = buffer.sample_sequences(size, unroll + 1)
    valid = batch["valid"]
    handles = np.where(valid, batch["step_handle"], batch["handle"][:, None])  # `get` refuses -1.
    windows = buffer.get(handles, n_step=n_step, fields=["reward", "discount", "next_obs"])
    targets = windows["reward"] + windows["discount"] * value_of(windows["next_obs"])
    batch["value_target"] = valid * targets
    return batch


def chunk_batch(buffer, size=256, chunk=16, history=2):
    """Action chunks: the observations that led to a step, its next actions, and which are real.

    At an episode's edges the nearest step is repeated. For a critic over chunks,
    `buffer.get(ahead["handle"], n_step=chunk)` gives the target.
    """
    ahead = buffer.sample_sequences(size, chunk, pad="edge", fields=["action", "valid", "handle"])
    behind = buffer.get(ahead["handle"], length=1, burn_in=history - 1, pad="edge", fields="obs")
    return behind["obs"], ahead["action"], ahead["valid"]


def rlpd_minibatches(buffer, size=256, updates=20):
    """RLPD: half of each minibatch is prior data, which was added with `pinned=True`.

    One draw serves all of an environment step's updates. Its pinned rows come first, so it is dealt
    out in turn and not cut into blocks.
    """
    batch = buffer.sample(size * updates, pinned_fraction=0.5)
    return [{key: rows[i::updates] for key, rows in batch.items()} for i in range(updates)]


def goal_batch(buffer, size=256, gamma=0.99):
    """Pairs each step with the state k steps later, with probability (1 - γ) γ**(k - 1).

    An offset beyond the episode's end gives its last state. Finding a goal takes time in proportion
    to its offset.
    """
    batch = buffer.sample(size)
    offsets = rng.geometric(1 - gamma, size)
    batch["goal"] = buffer.get(batch["handle"], n_step=offsets, fields="next_obs")["next_obs"]
    return batch


def relabel(buffer, reward_model, part=10_000):
    """Computes every stored reward anew, after a learnt reward model has changed."""
    handles = buffer.handles()
    for some in np.split(handles, range(part, len(handles), part)):
        steps = buffer.get(some, fields=["obs", "action"])
        buffer.set_rewards(some, reward_model(steps["obs"], steps["action"]))


def collect_team(env, steps, policy):
    """PettingZoo, for a centralised critic: a row holds all the agents, with one reward each.

    `env` is a parallel environment. Its agents may have different spaces, but must all act until
    the episode ends.
    """
    agents = env.possible_agents
    buffer = ReplayBuffer(
        steps,
        obs={agent: env.observation_space(agent) for agent in agents},
        action={agent: env.action_space(agent) for agent in agents},
        reward=Field((len(agents),)),
    )
    obs, _ = env.reset()
    for _ in range(steps):
        actions = {agent: policy(agent, obs[agent]) for agent in agents}
        next_obs, rewards, terminated, truncated, _ = env.step(actions)
        ends = all(terminated.values()), all(truncated.values())
        buffer.add(obs, actions, [rewards[agent] for agent in agents], next_obs, *ends)
        obs = next_obs if env.agents else env.reset()[0]
    return buffer


def collect_agents(env, steps, policy):
    """PettingZoo, for agents that share their spaces and a policy: each is a stream of its own.

    An agent may leave at any time. The field "env_id" tells whose step a row is.
    """
    agents = env.possible_agents
    spaces = {"obs": env.observation_space(agents[0]), "action": env.action_space(agents[0])}
    buffer = ReplayBuffer(steps * len(agents), **spaces, num_envs=len(agents))
    obs, _ = env.reset()
    for _ in range(steps):
        actions = {agent: policy(agent, obs[agent]) for agent in env.agents}
        next_obs, rewards, terminated, truncated, _ = env.step(actions)
        for agent in actions:
            step = (
                part[agent] for part in (obs, actions, rewards, next_obs, terminated, truncated)
            )
            buffer.add(*step, env_ids=agents.index(agent))
        obs = next_obs if env.agents else env.reset()[0]
    return buffer


def as_one_graph(graphs):
    """Joins a batch of a Gymnasium Graph space into the one large graph that a GNN takes.

    The nodes are joined already, so only the links need shifting.
    """
    nodes, links = graphs["nodes"], graphs["edge_links"]
    first_nodes = nodes.lengths.cumsum() - nodes.lengths
    return {
        "x": nodes.values,
        "edge_index": (links.values + first_nodes.repeat(links.lengths)[:, None]).T,
        "edge_attr": graphs["edges"].values,
        "batch": np.arange(len(nodes.lengths)).repeat(nodes.lengths),
    }


def balanced_batches(buffer, size=256):
    """A sampler of your own. This one draws each discrete action equally often, however rare.

    It lists the steps once. If the buffer goes on evicting, list them anew from time to time, and
    drop the handles that fail `is_live` in between.
    """
    handles = buffer.handles()
    actions = buffer.get(handles, fields="action")["action"]
    groups = np.bincount(actions)
    bounds = np.cumsum(1 / groups[actions])
    while True:
        yield buffer.get(handles[bounds.searchsorted(rng.random(size) * bounds[-1])])
