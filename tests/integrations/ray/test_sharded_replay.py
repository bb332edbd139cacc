"""The sharded replay buffer, on a cluster of three nodes, against the local buffer."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer, ShardError
from ecore.integrations.ray._folder import Manifest
from ecore.replay._nested import map_leaves

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]

SCALARS = {"obs": ecore.Field(), "action": ecore.Field((), "int64")}
EXACT = {"alpha": 1, "epsilon": 0, "beta": 1}
CHANNELS = {
    "stratified": ecore.Prioritized(**EXACT),
    "independent": ecore.Prioritized(**EXACT, draw="independent", normalize="batch"),
    "annealed": ecore.Prioritized(alpha=1, epsilon=0, beta=ecore.LinearSchedule(0, 1, 2)),
    "uniform": ecore.Uniform(),
    "distinct": ecore.Uniform(draw="distinct"),
}


@pytest.fixture(scope="module")
def shared():
    options = {"extras": {"a": ecore.Field(), "b": ecore.Field()}, "sampler": CHANNELS}
    demonstrations = ecore.Demonstrations()
    return ShardedReplayBuffer(
        300, num_envs=3, seed=0, demonstrations=demonstrations, **SCALARS, **options
    )


@pytest.fixture
def buffer(shared):
    """Environments 0 and 2 are on shard 0, and environment 1 is on shard 1."""
    shared.clear()
    return shared


def put(target, values, env_id, **options):
    """Extends one stream by steps whose obs and reward are these values."""
    values = np.asarray(values, float)
    extras = {"a": values, "b": -values}
    return target.extend(values, 0, values, values + 1, 0, extras=extras, env_ids=env_id, **options)


def assert_same(ours, theirs, but=("handle", "step_handle")):
    assert list(ours) == list(theirs)
    for key in set(ours) - set(but):
        map_leaves(
            lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours[key], theirs[key]
        )


def test_episodes_come_out_shard_by_shard(buffer):
    put(buffer, [1, 2], 1)
    put(buffer, [5, 6, 7], 0, pinned=True)
    put(buffer, [9], 2)
    episodes = list(buffer.iter_episodes())
    assert [one["obs"].tolist() for one in episodes] == [[5, 6, 7], [9], [1, 2]]
    assert [one["pinned"] for one in episodes] == [True, False, False]
    assert episodes[2]["extras"]["b"].tolist() == [-1, -2]
    assert episodes[0]["obs"].flags.writeable
    begun = buffer.iter_episodes()
    buffer.clear()
    assert list(begun) == []


def test_shards_with_priorities_1_and_9_are_drawn_and_weighted_globally(buffer):
    put(buffer, [1], 0, priority=1)
    put(buffer, [9], 1, priority=9)
    batch = buffer.sample(1000, channel="stratified")
    assert np.mean(batch["obs"] == 9) == 0.9
    np.testing.assert_allclose(batch["weight"], np.where(batch["obs"] == 9, 1 / 9, 1), rtol=1e-6)
    sequences = buffer.sample_sequences(10, 2, channel="stratified")
    np.testing.assert_allclose(sequences["weight"], 1 / sequences["obs"][:, 0], rtol=1e-6)
    assert ([sequences["handle"], [-1] * 10] == sequences["step_handle"].T).all()


@pytest.mark.parametrize("channel", ["stratified", "independent", "uniform"])
def test_frequencies_pass_a_chi_squared_test_on_uneven_shards(buffer, channel):
    put(buffer, np.arange(1, 9), 0, priority=np.arange(1, 9))
    put(buffer, [9, 10], 1, priority=[9, 10])
    draws = np.concatenate([buffer.sample(101, channel=channel)["obs"] for _ in range(40)])
    shares = np.full(10, 0.1) if channel == "uniform" else np.arange(1, 11) / 55
    expected = shares * len(draws)
    seen = np.bincount(draws.astype(int), minlength=11)[1:]
    assert ((seen - expected) ** 2 / expected).sum() < 27.9  # 9 degrees of freedom, p = 0.001


def test_the_samplers_options_hold_across_shards(buffer):
    put(buffer, [1], 0, priority=1e-9)
    put(buffer, [2, 4], 1, priority=[2, 4])
    batch = buffer.sample(50, channel="independent")
    np.testing.assert_allclose(batch["weight"], 2 / batch["obs"])
    assert sorted(buffer.sample(3, channel="distinct")["obs"]) == [1, 2, 4]
    with pytest.raises(ValueError, match="at most the 3 steps"):
        buffer.sample(4, channel="distinct")
    for beta in (0, 0.5, 1, 1):
        batch = buffer.sample(4, channel="annealed", fields=["weight", "priority"])
        np.testing.assert_allclose(batch["weight"], (1e-9 / batch["priority"]) ** beta, rtol=1e-6)
    put(buffer, [7], 1, pinned=True)
    assert buffer.sample(5, channel="uniform", pinned_only=True)["obs"].tolist() == [7] * 5
    assert (buffer.num_pinned, buffer.sample(0, channel="uniform")["obs"].shape) == (1, (0,))


def test_a_new_step_gets_the_largest_priority_seen_on_any_shard(buffer):
    handles = put(buffer, [1], 0)
    assert buffer.update_priorities(handles, [50], channel="stratified") == 1
    new = put(buffer, [2], 1)[0]
    assert buffer.get_priorities(new, channel="stratified") == 50
    assert buffer.get_priorities(new, channel="independent") == 1
    with buffer.writer() as writer:
        put(writer, [3], 1, priority={"independent": 70})
    assert buffer.get_priorities(put(buffer, [4], 2), channel="independent") == [70]


def test_handles_reach_their_own_steps_and_go_stale(buffer):
    first, second = put(buffer, [1, 2], 0), put(buffer, [3, 4], 1)
    handles = [second[1], first[0], second[0]]
    assert buffer.set_extras([*handles, -1], {"b": [7, 8, 9, 10]}) == 3
    batch = buffer.get(handles)
    assert (batch["obs"].tolist(), batch["handle"].tolist()) == ([4, 1, 3], handles)
    assert (batch["extras"]["a"].tolist(), batch["extras"]["b"].tolist()) == ([4, 1, 3], [7, 8, 9])
    assert buffer.get(first[1])["obs"].shape == ()
    assert buffer.get([])["obs"].shape == (0,)
    assert buffer.episodes()["handle"].tolist() == [first[0], second[0]]

    put(buffer, np.arange(500), 1)  # Its shard has one stream of three, so room for 100 steps.
    assert len(buffer) == len(set(buffer.handles())) == 102
    assert buffer.is_live([*handles, -1]).tolist() == [False, True, False, False]
    assert buffer.update_priorities(handles, [5, 5, 5], channel="stratified") == 1
    with pytest.raises(IndexError, match=f"{second[1]} is stale"):
        buffer.get(handles)


def test_batches_are_fresh_or_the_callers_own(buffer):
    put(buffer, [5], 1)
    batch = buffer.sample(3, channel="uniform")
    batch["obs"][:] = 0
    out = {"obs": np.zeros(3, np.float32), "extras": {"b": np.zeros(3, np.float32)}}
    assert buffer.sample(3, channel="uniform", out=out)["obs"] is out["obs"]
    assert (out["obs"].tolist(), out["extras"]["b"].tolist()) == ([5] * 3, [-5] * 3)
    with pytest.raises(ValueError, match=r"out\['obs'\] must be writable float32 of shape \(2,\)"):
        buffer.sample(2, channel="uniform", out=out)


def test_a_refused_call_changes_no_shard(buffer):
    with pytest.raises(ValueError, match="nothing to draw"):
        buffer.sample(1, channel="uniform")
    ones = np.ones(3)
    step = {"obs": ones, "action": 0, "reward": ones, "next_obs": ones, "terminated": False}
    step["extras"] = {"a": ones, "b": ones}
    handles = buffer.add(**step)
    for bad in ({"reward": [1, np.nan, 1]}, {"priority": [1, -1, 1]}, {"action": [0, 0.5, 0]}):
        for target in (buffer, buffer.writer()):
            with pytest.raises(ValueError, match=next(iter(bad))):
                target.add(**step | bad)
    with pytest.raises(ValueError, match="priorities"):
        buffer.update_priorities(handles, [2, np.nan, 2], channel="stratified")
    with pytest.raises(ValueError, match="channel must be one of"):
        buffer.sample(1)
    with pytest.raises(ValueError, match="fields must be among"):
        buffer.sample(1, channel="uniform", fields=["obz"])
    assert buffer.get_priorities(buffer.handles(), channel="stratified").tolist() == [1, 1, 1]


def test_a_writer_batches_its_calls_and_bounds_its_queue(buffer, monkeypatch):
    sent, submit = [], buffer._shards.submit
    monkeypatch.setattr(buffer._shards, "submit", lambda *a: sent.append(a[1]) or submit(*a))
    stall = submit(1, "__ray_call__", lambda shard: time.sleep(0.5))
    with buffer.writer(batch_size=10, max_pending=2) as writer:
        for value in range(35):
            put(writer, [value], 1)
            assert len(writer._pending[1]) <= 2
        assert ray.wait([stall], timeout=0.05)[0]  # The third message had to wait for the shard.
    assert sent == ["write"] * 4
    assert buffer.get(buffer.handles())["obs"].tolist() == list(range(35))


def test_collectors_in_other_processes_share_the_buffer(buffer):
    @ray.remote(num_cpus=1)
    def collect(buffer, env_id):
        with buffer.writer(batch_size=8) as writer:
            for t in range(30):
                writer.add(t, env_id, 1, t + 1, False, extras={"a": 0, "b": 0}, env_ids=env_id)

    ray.get([collect.remote(buffer, env_id) for env_id in range(3)])
    episodes = buffer.episodes()
    assert episodes["length"].tolist() == [30] * 3
    assert (episodes["handle"] % 2 == buffer.get(episodes["handle"])["action"] % 2).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_it_stores_what_a_local_buffer_stores_from_real_environments(mode):
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    envs.action_space.seed(0)
    options = {"n_step": 3, "gamma": 0.5}
    local = ecore.ReplayBuffer.for_env(envs, 1000, **options)
    sharded = ShardedReplayBuffer.for_env(envs, 1000, **options)
    obs, _ = envs.reset(seed=0)
    steps = []
    for _ in range(80):
        action = envs.action_space.sample()
        *outcome, info = envs.step(action)
        steps.append(((obs, action, outcome[1], outcome[0], *outcome[2:]), info))
        obs = outcome[0]

    theirs = np.array([local.add(*step, info=info) for step, info in steps])
    ours = np.array([sharded.add(*step, info=info) for step, info in steps])
    np.testing.assert_array_equal(ours < 0, theirs < 0)
    expected = local.get(theirs[theirs >= 0])
    assert expected["terminated"].any()
    assert_same(sharded.get(ours[ours >= 0]), expected)
    assert_same(
        *(b.get(h[h >= 0], length=4, burn_in=2) for b, h in [(sharded, ours), (local, theirs)])
    )

    directly = sharded.get(sharded.handles())
    sharded.clear()
    with sharded.writer(batch_size=50) as writer:
        for step, info in steps:
            writer.add(*step, info=info)
    assert_same(sharded.get(sharded.handles()), directly)


def test_nested_frames_and_whole_episodes_work_on_shards(tmp_path):
    def admit(episode):
        return len(episode["reward"]) > 1

    spec = {"image": ecore.Frames((2, 4, 4), stack=2, compress=True), "pair": (ecore.Field(),) * 2}
    options = {"obs": spec, "action": ecore.Field((2,)), "num_envs": 2, "durations": True}
    options["admission"] = ecore.WholeEpisodes(admit=admit)
    local, sharded = ecore.ReplayBuffer(20, **options), ShardedReplayBuffer(20, **options)

    def observe(t):
        return {"image": np.full((2, 2, 4, 4), t), "pair": [[t, t], np.array([[t], [t]])]}

    for buffer in (local, sharded):
        for t in range(4):
            ends = [t == 0, False]
            buffer.add(
                observe(t), np.eye(2), [1, 2], observe(t + 1), ends, duration=2, env_ids=[1, 0]
            )
        assert (len(buffer), buffer.num_waiting) == (0, 7)
        buffer.end_episodes([0], bootstrap=10)
        buffer.end_episodes(bootstrap=[0, 20])
    sharded.save(tmp_path)
    sharded.clear()
    for shard in range(2):
        sharded.restore_shard(shard, tmp_path)
    assert len(sharded) == 7
    assert_same(sharded.get(sharded.handles()), local.get(local.handles()))


def test_end_episodes_discards_waiting_steps_and_refuses_to_where_none_wait(buffer):
    waiting = ShardedReplayBuffer(20, num_envs=2, admission=ecore.WholeEpisodes(), **SCALARS)
    waiting.add([1, 2], 0, [0, 0], [3, 4], False)
    waiting.end_episodes([1], discard=True)
    waiting.end_episodes()
    assert waiting.get(waiting.handles())["obs"].tolist() == [1]
    with pytest.raises(ValueError, match="discard needs"):
        buffer.end_episodes(discard=True)


def test_a_missing_final_obs_is_refused_in_the_collector_unless_a_life_was_lost():
    buffer = ShardedReplayBuffer(20, num_envs=2, autoreset="same_step", **SCALARS)

    def add(target, frames, ended, **info):
        info |= {"episode_frame_number": np.array(frames), "env_id": np.arange(2)}
        target.add([0, 0], 0, [0, 0], [0, 0], [False, ended], info=info)

    with buffer.writer() as writer:
        for target in buffer, writer:
            add(target, [4, 4], False)
            add(target, [8, 8], True, final_obs=np.zeros(0))
            with pytest.raises(ValueError, match=r"info\['final_obs'\]\[1\]"):
                add(target, [12, 2], True)
    assert len(buffer) == 8


def test_a_lost_life_passes_in_a_fresh_collector_and_when_it_is_tried_again(monkeypatch):
    buffer = ShardedReplayBuffer(20, shards=1, autoreset="same_step", **SCALARS)

    def add(target, frame, ended=True):
        info = {"episode_frame_number": frame, "env_id": 0}
        target.add(frame, 0, 0, frame + 4, ended, info=info)

    def out_of_reach(*arguments):
        raise ShardError("shard 0 of 1 is out of reach for now: try again", 0)

    def add_twice(target, frame, failing):
        with monkeypatch.context() as patch:
            patch.setattr(buffer._shards, failing, out_of_reach)
            with pytest.raises(ShardError, match="try again"):
                add(target, frame)
        add(target, frame)

    add(buffer, 4, ended=False)
    add(ray.get(ray.put(buffer)), 8)
    add_twice(buffer, 12, "submit")
    with buffer.writer(batch_size=1, max_pending=1) as writer:
        add(writer, 16)
        add_twice(writer, 20, "result")
    assert buffer.get(buffer.handles())["obs"].tolist() == [4, 8, 12, 16, 20]


def test_a_writer_ends_episodes_in_order_with_its_steps():
    buffer = ShardedReplayBuffer(20, num_envs=2, admission=ecore.WholeEpisodes(), **SCALARS)
    with buffer.writer() as writer:
        writer.add([1, 2], 0, [0, 0], [3, 4], False)
        writer.end_episodes([1, 0], bootstrap=[200, 100])
        writer.add([3, 4], 0, [0, 0], [5, 6], False)
    assert buffer.get(buffer.handles())["return"].tolist() == pytest.approx([99, 198])
    assert buffer.num_waiting == 2


def test_a_writers_reset_rows_take_no_room_from_pinned_steps():
    options = {"autoreset": "next_step", "demonstrations": ecore.Demonstrations()}
    buffer = ShardedReplayBuffer(20, num_envs=2, **options, **SCALARS)
    with buffer.writer() as writer:
        for t in range(12):
            writer.add([t % 3] * 2, 0, [0, 0], [(t + 1) % 3] * 2, t % 3 == 1, pinned=True)
    assert buffer.num_pinned == 16


def test_a_loaded_buffer_goes_on_as_one_that_never_stopped(buffer, tmp_path):
    def go_on(buffer, seed):
        put(buffer, np.arange(90) + seed, seed % 3)
        batch = buffer.sample(16, channel="annealed")
        buffer.update_priorities(batch["handle"], batch["obs"] + 1, channel="annealed")
        return batch

    for seed in range(5):
        go_on(buffer, seed)
        buffer.save(tmp_path)
        if seed == 2:
            buffer.restore_shard(1, tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    twin = ShardedReplayBuffer.load(tmp_path)
    assert (twin.capacity, twin.shards, twin.num_envs, twin.sampler) == (300, 2, 3, CHANNELS)
    for seed in range(5, 10):
        assert_same(go_on(twin, seed), go_on(buffer, seed), but=())
    twin.close()
    with pytest.raises(ShardError):
        len(twin)


@pytest.mark.parametrize("from_file", [True, False])
def test_a_restored_shard_never_gives_out_an_earlier_handle(buffer, tmp_path, from_file):
    untouched = put(buffer, [1], 0)
    earlier = put(buffer, [2], 1).tolist()
    buffer.save(tmp_path)
    for _ in range(3):
        earlier += put(buffer, [3, 4], 1).tolist()
        buffer.restore_shard(1, tmp_path if from_file else None)
    new = put(buffer, [5, 6], 1)
    assert buffer.update_priorities(earlier, np.full(7, 9), channel="stratified") == 0
    assert buffer.set_extras(earlier, {"a": np.zeros(7)}) == 0
    assert buffer.is_live([*untouched, *new, *earlier]).tolist() == [True] * 3 + [False] * 7

    assert buffer.update_priorities(new, [7, 8], channel="stratified") == 2
    assert buffer.get_priorities(new, channel="stratified").tolist() == [7, 8]
    assert buffer.get(new[0], length=3)["step_handle"].tolist() == [*new, -1]
    assert buffer.episodes()["handle"][-1] == new[0]
    assert set(buffer.sample(200, channel="uniform")["handle"]) == set(buffer.handles())


def test_one_shard_draws_in_one_round_trip(monkeypatch):
    buffer = ShardedReplayBuffer(10, shards=1, sampler=CHANNELS, **SCALARS)
    buffer.extend([1, 9], 0, [0, 0], [9, 2], False, priority=[1, 9])
    sent, submit = [], buffer._shards.submit
    monkeypatch.setattr(buffer._shards, "submit", lambda *a: sent.append(a[1]) or submit(*a))
    for beta in (0, 0.5, 1):
        batch = buffer.sample(10, channel="annealed")
        assert batch["obs"].tolist() == [1] + [9] * 9
        np.testing.assert_allclose(batch["weight"], batch["obs"] ** -beta, rtol=1e-6)
    assert len(sent) == 3


def test_a_failed_save_leaves_the_old_one_and_nothing_else(buffer, tmp_path, monkeypatch):
    put(buffer, [1, 2], 1)
    buffer.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / f"shard-0-{'a' * 16}.ecore").write_bytes(b"from a save that was killed")
    path = Manifest.path
    monkeypatch.setattr(
        Manifest,
        "path",
        lambda self, folder, shard: path(
            self, folder if shard or self.masks else folder / "x", shard
        ),
    )
    with pytest.raises(FileNotFoundError):
        buffer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saves_to_one_folder_take_turns(buffer, tmp_path):
    put(buffer, [1, 2], 1)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(buffer.save, [tmp_path] * 6))
    assert len(list(tmp_path.iterdir())) == 3
    buffer.restore_shard(1, tmp_path)
    assert len(buffer) == 2


def test_a_writer_dropped_with_unsent_steps_warns(buffer):
    with pytest.warns(RuntimeWarning, match="2 steps unsent"):
        put(buffer.writer(), [1, 2], 1)


def test_a_damaged_save_raises_and_leaves_the_shard_as_it_was(buffer, tmp_path):
    put(buffer, [1, 2], 1)
    buffer.save(tmp_path)
    (first,), (second,) = (list(tmp_path.glob(f"shard-{shard}-*")) for shard in range(2))
    for content, problem in [(first.read_bytes(), "other options"), (b"junk", second.name)]:
        second.write_bytes(content)
        with pytest.raises(ecore.CheckpointError, match=problem):
            buffer.restore_shard(1, tmp_path)
    assert len(buffer) == 2


def test_a_shard_on_a_lost_node_is_named_and_restored_from_its_file(cluster, tmp_path):
    doomed = cluster.add_node(resources={"TPU": 0, "memory_node": 1})
    placed = {"resources": {"memory_node": 0.6}}  # One shard on each of the three such nodes.
    options = {"sampler": ecore.Prioritized(**EXACT), "num_envs": 3, **SCALARS}
    buffer = ShardedReplayBuffer(30, shards=3, actor_options=placed, **options)
    handles = buffer.add([1, 2, 3], 0, [0, 0, 0], [2, 3, 4], False)
    buffer.save(tmp_path)
    collectors_copy = ray.get(ray.put(buffer))
    nodes = buffer._shards.call_all(
        "__ray_call__", lambda _: ray.get_runtime_context().get_node_id()
    )
    lost = nodes.index(doomed.node_id)
    other = (lost + 1) % 3

    cluster.remove_node(doomed)
    with pytest.raises(ShardError, match=f"shard {lost} of 3 is dead.*restore_shard") as caught:
        buffer.sample(4)
    assert caught.value.shard == lost
    with pytest.raises(ShardError, match=f"shard {lost} "), buffer.writer() as writer:
        writer.add(0, 0, 0, 0, False, env_ids=lost)
    assert buffer.update_priorities([handles[other]], [8]) == 1

    cluster.add_node(resources={"TPU": 0, "memory_node": 1})
    buffer.restore_shard(lost, tmp_path)
    assert collectors_copy.get(collectors_copy.handles())["obs"].tolist() == [1, 2, 3]
    assert collectors_copy.is_live(handles).tolist() == [shard != lost for shard in range(3)]
    assert buffer.get_priorities(collectors_copy.add(9, 0, 0, 9, False, env_ids=lost)) == 8
    buffer.restore_shard(lost)
    assert len(buffer) == 2
    buffer.close()  # It holds the nodes' resources.
