"""A sharded buffer's saves, and the return of shards that were lost."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer, ShardError
from ecore.integrations.ray._folder import Manifest
from tests.persistence.test_saved_shards import FOLDERS, used_buffer
from tests.support.sharding import CHANNELS, EXACT, SCALARS, assert_same, await_death, put

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]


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
    await_death(twin._shards, 0)
    with pytest.raises(ShardError):
        len(twin)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_a_folder_from_any_release_holds_its_steps_and_goes_on(folder):
    loaded, twin = ShardedReplayBuffer.load(folder), used_buffer(folder.name == "reseeded")
    fields = [*twin.batch_keys, "priority"]
    assert_same(*(one.get(one.handles(), fields=fields) for one in (loaded, twin)), but=())
    # Earlier releases drew without shuffling, which left their streams elsewhere than a twin's.
    same_stream = twin if folder.parts[-3] > "v2" else ShardedReplayBuffer.load(folder)
    assert_same(loaded.sample(8), same_stream.sample(8), but=())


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
    await_death(buffer._shards, lost)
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


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_checkpoints_are_whole_and_write_only_what_changed(tmp_path):
    def add(target, count, env):
        obs = np.random.default_rng(count).random((count + 1, 1, 400), np.float32)
        zeros = np.zeros((count, 1))
        target.extend(obs[:-1], zeros, zeros, obs[1:], False, env_ids=[env])
        target.end_episodes()

    def bytes_written(target):
        before = contents_of(folder)
        target.checkpoint(folder, wait=False).result()
        return sum(len(data) for path, data in contents_of(folder).items() if path not in before)

    fields = {"obs": ecore.Field((400,)), "action": ecore.Field(), "autoreset": "disabled"}
    buffer = ShardedReplayBuffer(2000, **fields, num_envs=2, shards=2, seed=0)
    folder = tmp_path / "folder"
    add(buffer, 1000, 0)
    add(buffer, 1000, 1)
    buffer.save(folder)
    whole = bytes_written(buffer)
    add(buffer, 20, 1)
    assert bytes_written(buffer) < whole / 20
    assert sum(map(len, contents_of(folder).values())) < 1.1 * whole

    before = contents_of(folder)
    (folder / "shard-1" / "notes").touch()  # So one shard fails, and the other does not.
    add(buffer, 21, 0)
    with pytest.raises(ValueError, match="holds 'notes'"):
        buffer.checkpoint(folder)
    (folder / "shard-1" / "notes").unlink()
    assert contents_of(folder) == before

    buffer.checkpoint(folder)
    twin = ecore.load(folder)
    assert_same(twin.sample(16), buffer.sample(16), but=())
    with pytest.raises(ValueError, match="another live object"):
        twin.checkpoint(folder)
    twin.close()
    buffer.restore_shard(1, folder)
    assert len(buffer) == 2000
    assert bytes_written(buffer) < whole / 20
    with pytest.raises(ValueError, match="holds 'folder'"):
        buffer.checkpoint(tmp_path)
    buffer.save(folder)
    assert len(list(folder.iterdir())) == 3
    done = buffer.checkpoint(folder, wait=False)
    buffer.close()
    assert done.result(0) is None
