"""The readers in examples/offline_datasets.py, on real files in the layouts that they ship in."""

import runpy
from pathlib import Path

import numpy as np
import pytest

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")

pytestmark = pytest.mark.heavy

READERS = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "offline_datasets.py"))


@pytest.fixture(params=["hdf5", "zarr", "npz"])
def opened(request, tmp_path):
    """Writes arrays to a file, and opens that."""

    def write(arrays):
        path = tmp_path / f"data.{request.param}"
        if request.param == "npz":
            np.savez(path, **arrays)
            file = np.load(path)
        elif request.param == "zarr":
            group = zarr.open_group(str(path), mode="w")
            for name, array in arrays.items():
                group[name] = array
            return zarr.open_group(str(path), mode="r")
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
            file = h5py.File(path)
        request.addfinalizer(file.close)
        return file

    return write


def flat(count, **more):
    obs = np.arange(count, dtype=np.float32)[:, None]
    return {"observations": obs, "actions": -obs, "rewards": 2 * obs[:, 0], **more}


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_d4rl_with_a_terminal_in_the_last_row(opened, dtype):
    data = opened(flat(6, terminals=np.array([0, 0, 1, 0, 0, 1], dtype)))
    assert READERS["from_d4rl"](data).episodes()["length"].tolist() == [3, 3]


@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("part", [1, 7, 100])
def test_d4rl_stores_exactly_the_steps_whose_outcome_is_known(opened, part, has_next):
    terminals, timeouts = np.random.default_rng(0).random((2, 40, 1)) < 0.25
    arrays = flat(40, terminals=terminals * 1.0, timeouts=timeouts * 1)
    if has_next:
        arrays["next_observations"] = arrays["observations"] + 1 - 0.5 * (terminals | timeouts)
    episodes = [[]]
    for t in range(40):
        cut = timeouts[t, 0] or t == 39
        episodes[-1] += [t] if has_next or terminals[t, 0] or not cut else []
        episodes += [[]] if cut or terminals[t, 0] else []

    buffer = READERS["from_d4rl"](opened(arrays), part, n_step=3, gamma=0.5)
    for run, rows in zip(buffer.iter_episodes(), filter(None, episodes), strict=True):
        assert run["obs"][:, 0].tolist() == (-run["action"][:, 0]).tolist() == rows
        assert run["reward"].tolist() == [2 * t for t in rows]
        assert run["terminated"].tolist() == terminals[rows, 0].tolist()
        assert run["truncated"][-1] != run["terminated"][-1]
        known = has_next | ~run["terminated"]
        expected = arrays.get("next_observations", arrays["observations"] + 1)[rows]
        assert np.array_equal(run["next_obs"][known], expected[known])


@pytest.mark.parametrize("has_next", [False, True])
def test_robomimic_in_numeric_order_with_images_and_splits(tmp_path, has_next):
    with h5py.File(tmp_path / "lift.hdf5", "w") as file:
        for number in (2, 10, 1):
            demo, places = file.create_group(f"data/demo_{number}"), 10 * number + np.arange(4)
            for name, at in [("obs", places[:-1]), ("next_obs", places[1:])][: 1 + has_next]:
                demo[f"{name}/place"] = at[:, None] * 1.0
                demo[f"{name}/camera"] = np.tile(np.uint8(at).reshape(3, 1, 1, 1), (1, 8, 8, 3))
            demo["actions"], demo["rewards"] = np.zeros((3, 7)), np.ones(3)
            demo["dones"] = [0, 0, int(number != 2)]
        file["mask/valid"] = np.array(["demo_10"], "S")
        buffer = READERS["from_robomimic"](file, ["place", "camera"])
        assert len(READERS["from_robomimic"](file, ["place"], "valid")) == 3
    runs = [run["obs"]["place"][:, 0].tolist() for run in buffer.iter_episodes()]
    assert runs == [[10, 11, 12], [20, 21, 22][: 2 + has_next], [100, 101, 102]]
    steps = buffer.get(buffer.handles())
    moved = steps["next_obs"]["camera"] == steps["obs"]["camera"] + 1
    assert moved[has_next | ~steps["terminated"]].all()
    assert buffer.obs_spec["camera"].compress


def test_zarr_keeps_every_action_in_its_episode(tmp_path):
    root = zarr.open_group(str(tmp_path / "pusht.zarr"), mode="w")
    root["data/state"], root["data/action"] = np.zeros((7, 2)), np.arange(7.0)
    root["meta/episode_ends"] = np.array([1, 4, 7])
    runs = [run["action"].tolist() for run in READERS["from_zarr"](root, ["state"]).iter_episodes()]
    assert runs == [[0], [1, 2, 3], [4, 5, 6]]


def test_zarr_gives_chunks_of_what_was_seen(tmp_path):
    root = zarr.open_group(str(tmp_path / "pusht.zarr"), mode="w")
    root["data/state"], root["data/action"] = np.arange(7.0), np.zeros((7, 2))
    root["meta/episode_ends"] = np.array([3, 7])
    chunks = READERS["from_zarr"](root, ["state"]).sample_sequences(32, length=4, full=True)
    assert (chunks["extras"]["state"] == [3, 4, 5, 6]).all()
