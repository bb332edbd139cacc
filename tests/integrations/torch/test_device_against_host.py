"""Under seeded random operations, DeviceReplayBuffer stores, reads and draws what the host does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore
from ecore import Field
from ecore._fields.nesting import map_leaves
from tests.support.frequencies import assert_frequencies

torch = pytest.importorskip("torch")
from ecore.integrations.torch import DeviceReplayBuffer, to_tensors  # noqa: E402

pytestmark = pytest.mark.heavy

ENVS = 3
FIELDS = {
    "obs": {"state": Field(2), "more": (Field((), "int16"), Field((1, 2), "bool")), "out": None},
    "action": Field((), "int64"),
    "extras": {"note": Field(2, "uint16")},
}


def observe(states):
    flags = (states[..., None, None] % [[2, 3]]) == 0
    pairs = np.stack([states, -states], -1).astype("f4")
    return {"state": pairs, "more": ((states % 999).astype("i2"), flags), "out": states}


class Pair:
    """Both buffers, fed by environments whose every state is new. The host's evicts nothing."""

    def __init__(self, seed, share, autoreset, **options):
        options |= {"num_envs": ENVS, "autoreset": autoreset, "n_step": 3, "gamma": 0.9, "seed": 0}
        self.host = ecore.ReplayBuffer(5000, **FIELDS, **options)
        self.device = DeviceReplayBuffer(share * ENVS + 1, **FIELDS, **options)
        self.rng, self.share, self.mode = np.random.default_rng(seed), share, autoreset
        self.unused = iter(range(10**6))
        self.states, self.resetting = self.fresh(ENVS), np.zeros(ENVS, bool)
        #: For each environment, the (device, host) handles of its steps, and None for a final obs.
        self.places = [[] for _ in range(ENVS)]
        self.tips = [None] * ENVS

    def fresh(self, count):
        return np.array([next(self.unused) for _ in range(count)], int)

    def step(self):
        rng = self.rng
        ids = np.arange(ENVS) if rng.random() < 0.7 else rng.permutation(ENVS)[: rng.integers(1, 3)]
        count, real = len(ids), ~self.resetting[ids]
        states, reached = self.states[ids], self.fresh(count)
        terminated, truncated = (rng.random((2, count)) < 0.12) & real
        ends = terminated | truncated
        self.states[ids] = reached
        if self.mode == "next_step":
            self.resetting[ids] = ends
        else:
            self.states[ids[ends]] = self.fresh(ends.sum())
        shown = self.states[ids] if self.mode == "same_step" else reached
        rewards = rng.normal(size=count) * (rng.random(count) < 0.7) * real
        row = observe(states), rng.integers(9, size=count), rewards, observe(shown)
        options = {"extras": {"note": rng.integers(2**16, size=(count, 2))}}
        if self.mode == "same_step":
            options["info"] = {"final_obs": observe(reached * ends), "_final_obs": ends}
        if count < ENVS:
            options["env_ids"] = ids
        if rng.random() < 0.3:
            options["priority"] = 0.3 + 3 * rng.random(count)

        arguments = (*row, terminated, truncated), options
        theirs = self.host.add(*arguments[0], **options)
        row, options = to_tensors(arguments) if rng.random() < 0.8 else arguments
        ours = self.device.add(*row, **options).numpy()
        assert_array_equal(ours < 0, theirs < 0)
        for i in np.flatnonzero(ours >= 0):
            self.places[ids[i]] += [None] * int(self.tips[ids[i]] != states[i]) + [
                (ours[i], theirs[i])
            ]
            self.tips[ids[i]] = None if ends[i] else reached[i]

    def act(self):
        rng, env = self.rng, self.rng.integers(ENVS)
        if (choice := rng.random()) < 0.05:
            self.host.end_episodes(env)
            self.device.end_episodes(env)
            self.states[env], self.resetting[env], self.tips[env] = self.fresh(1)[0], False, None
        elif choice < 0.1 and not self.resetting[env]:  # A reset that nobody announces.
            self.states[env] = self.fresh(1)[0]
        elif choice < 0.3 and len(live := self.live()):
            chosen = live[rng.integers(len(live), size=6)]
            priorities = rng.choice([0, 0.5, 1, 2, 4], 6)
            self.host.update_priorities(chosen[:, 1], priorities)
            assert self.device.update_priorities(chosen[:, 0], priorities) == 6
        else:
            self.step()

    def live(self):
        kept = [pair for places in self.places for pair in places[-self.share :] if pair]
        return np.array(kept, int).reshape(-1, 2)


def assert_same(ours, theirs):
    assert (ours.numpy().dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert_allclose(ours.numpy(), theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("share", [1, 2, 7, 400])
@pytest.mark.parametrize("autoreset", [None, "next_step", "same_step", "disabled"])
def test_windows_and_priorities_equal_the_hosts(autoreset, share):
    pair = Pair(share, share, autoreset, sampler=ecore.Prioritized())
    fields = [key for key in pair.host.batch_keys if key != "handle"]
    extra = ["priority", "env_id", "step_rewards", "one_step", "obs.more.1", "next_obs.state"]
    for _ in range(100):
        pair.act()
        live = pair.live()
        assert len(pair.device) == len(live)
        options = {"n_step": pair.rng.integers(1, 10), "gamma": pair.rng.choice([0, 0.5, 1])}
        for how in {"fields": fields}, {"fields": extra, **options}:
            ours, theirs = pair.device.get(live[:, 0], **how), pair.host.get(live[:, 1], **how)
            assert list(ours) == list(theirs)
            map_leaves(assert_same, ours, theirs)
    gone = [one[0] for places in pair.places for one in places[:-share] if one]
    assert pair.device.update_priorities([*gone, -1, 10**9], np.ones(len(gone) + 2)) == 0
    for handle in (*gone[-3:], -1, 10**9):
        with pytest.raises(IndexError, match="handles"):
            pair.device.get(handle)


@pytest.mark.parametrize("share", [9, 400, 4000])  # Their trees have one, two and three levels.
@pytest.mark.parametrize(
    "sampler",
    [
        ecore.Uniform(),
        ecore.Prioritized(alpha=0.7, epsilon=0.1),
        ecore.Prioritized(alpha=0, epsilon=0, draw="independent", normalize="batch"),
        ecore.Prioritized(alpha=1, epsilon=0, normalize="batch"),
    ],
)
def test_each_slice_of_a_batch_has_the_hosts_distribution(sampler, share):
    pair = Pair(0, share, "next_step", sampler=sampler)
    for _ in range(60):
        pair.act()
    live = pair.live()
    priorities = pair.host.get_priorities(live[:, 1])
    masses = np.where(priorities > 0, priorities ** getattr(sampler, "alpha", 0), 0)
    batch = pair.device.sample(60_000)
    for part in batch["handle"].numpy().reshape(3, -1):
        assert_frequencies(part, dict(zip(live[:, 0].tolist(), masses, strict=True)))
    assert list(batch) == list(pair.host.batch_keys)
    read = pair.device.get(batch["handle"]) | {"weight": batch["weight"]}
    map_leaves(assert_array_equal, batch, read)


@pytest.mark.parametrize("normalize", ["buffer", "batch"])
@pytest.mark.parametrize("initial", ["max_seen", "max_stored"])
def test_weights_equal_the_hosts_under_a_schedule(initial, normalize):
    beta = ecore.LinearSchedule(0.2, 1, 5)
    sampler = ecore.Prioritized(epsilon=0.2, beta=beta, initial=initial, normalize=normalize)
    pair = Pair(1, 400, "same_step", sampler=sampler)
    for options in [{}] * 7 + [{"step": 2}, {"beta": 0.3}]:
        for _ in range(5):
            pair.act()
        weights = []
        for buffer in pair.device, pair.host:
            batch = buffer.sample(4000, **options)
            first = np.unique(batch["obs"]["state"][:, 0], return_index=True)[1]
            weights.append(batch["weight"][first])
        assert_same(*weights)


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("autoreset", [None, "next_step", "same_step", "disabled"])
def test_arbitrary_rows_are_refused_or_dropped_exactly_when_the_host_does_so(autoreset, n_step):
    rng, refusals = np.random.default_rng(0), 0
    options = {"num_envs": 2, "autoreset": autoreset, "n_step": n_step, "gamma": 0.5}
    for _ in range(40):
        host = ecore.ReplayBuffer(99, obs=Field(), action=Field(), **options)
        device = DeviceReplayBuffer(99, obs=Field(), action=Field(), **options)
        last = np.zeros(2)
        for _ in range(12):
            obs = np.where(rng.random(2) < 0.75, last, rng.integers(8, size=2))
            last, flags = 1.0 * rng.integers(8, size=2), rng.random((3, 2)) < 0.15
            row, given = (obs, 0, rng.integers(2, size=2), last, *flags[:2]), {}
            if rng.random() < (0.9 if autoreset == "same_step" else 0.2):
                given["info"] = {"final_obs": last + rng.integers(2)}
            if rng.random() < 0.1:
                given["episode_end"] = flags[2]
            ours = device.add(*row, **given)
            try:
                theirs = host.add(*row, **given)
            except ValueError:
                refusals += 1
                with pytest.raises(ValueError, match="not stored"):
                    len(device)
                assert (ours < 0).any()
                break
            assert len(device) == len(host)
            map_leaves(
                assert_same,
                device.get(ours[ours >= 0], fields=["obs", "next_obs"]),
                host.get(theirs[theirs >= 0], fields=["obs", "next_obs"]),
            )
    assert refusals > 0 or (autoreset, n_step) == ("disabled", 1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_for_env_stores_a_gymnasium_environments_steps_as_the_host_does(mode):
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode}, max_episode_steps=15)
    host, device = (
        cls.for_env(envs, 999, n_step=4, gamma=0.9)
        for cls in (ecore.ReplayBuffer, DeviceReplayBuffer)
    )
    obs, handles, rng = envs.reset(seed=0)[0], [], np.random.default_rng(0)
    for _ in range(60):
        actions = rng.integers(2, size=3)
        next_obs, reward, terminated, truncated, info = envs.step(actions)
        row = obs, actions, reward, next_obs, terminated, truncated
        handles.append(device.add(*row, info=info))
        host.add(*row, info=info)
        obs = next_obs
    handles = torch.cat(handles)
    ours, theirs = device.get(handles[handles >= 0]), host.get(host.handles())
    assert theirs["terminated"].any()
    assert theirs["truncated"].any()
    del ours["handle"]
    map_leaves(assert_same, ours, theirs)
