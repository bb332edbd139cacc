"""`python -m ecore info` says what a file holds."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore import Field, Frames
from ecore.__main__ import main
from ecore.backends._numpy import NumpyBackend

SAVED = sorted((Path(__file__).parent / "saved").glob("*/*.ecore"))


@pytest.fixture
def contents(tmp_path, capsys):
    """Saves an object, and gives the first section of its description as a dict."""

    def contents(thing):
        thing.save(tmp_path / "file")
        assert main(["info", str(tmp_path / "file")]) == 0
        section = capsys.readouterr().out.split("contents:\n")[1].split("config:\n")[0]
        return dict(re.findall(r"(?m)^  (.+?)  +(.*)", section))

    return contents


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_stored_file_is_described(path, capsys):
    assert main(["info", str(path)]) == 0
    text = capsys.readouterr().out
    with np.load(path) as file:
        header = json.loads(file["header.json"])
        assert re.match(rf"{header['kind']}, .*B, format version {header['version']},", text)
        for name in header["arrays"]:
            assert re.search(
                rf"  {name} +{file[name].dtype} {re.escape(str(file[name].shape))}", text
            )
    assert ("contents:" in text) == (not re.search("Tree|Projection", header["kind"]))


def test_each_field_of_frames_shows_its_codecs(contents):
    rng, times = np.random.default_rng(0), np.arange(5)
    sprite = np.tile(rng.integers(256, size=(32, 32), dtype=np.uint8), (5, 1, 1))
    fading = sprite // 2 + times[:, None, None].astype(np.uint8)
    sprite[:, 0, 0] = times
    noise = rng.integers(256, size=sprite.shape, dtype=np.uint8)
    frames = Frames((32, 32), compress=True)
    obs = {"text": None, "speed": Field(), "eyes": (frames, frames), "noise": frames}
    buffer = ecore.ReplayBuffer(10, obs=obs, action=Field((), "int8"))
    now, after = (
        {"speed": times[part], "eyes": (sprite[part], fading[part]), "noise": noise[part]}
        for part in (slice(4), slice(1, 5))
    )
    buffer.extend(now, 0, np.zeros(4), after, False)

    found = contents(buffer)
    assert found["obs.speed"] == "float32 ()"
    assert found["obs.eyes.0"].endswith("1 whole, 4 as changed bytes, 0 as residuals")
    assert found["obs.eyes.1"].endswith("1 whole, 0 as changed bytes, 4 as residuals")
    assert found["obs.noise"] == (
        "uint8 (32, 32), in 5.1 kB of frames: 5 whole, 0 as changed bytes, 0 as residuals"
    )


def test_vector_rewards_pinned_steps_and_snapshots(contents):
    options = {"reward": Field((3,)), "demonstrations": ecore.Demonstrations(), "snapshots": True}
    buffer = ecore.ReplayBuffer(2000, obs=Field(), action=Field(), **options)
    for pinned in (True, False, False):
        buffer.add(0, 0, [1, 2, 3], 0, False, pinned=pinned, snapshot=b"state")
    assert contents(buffer) == {
        "steps": "3 of 2,000, 1 pinned",
        "obs": "float32 ()",
        "action": "float32 ()",
        "reward": "float32 (3,)",
        "snapshots": "15 B",
    }


def test_waiting_steps_and_the_callbacks_that_load_will_ask_for(contents):
    admission = ecore.WholeEpisodes(admit=lambda episode: True)
    buffer = ecore.ReplayBuffer(10, obs={"function": Field()}, action=Field(), admission=admission)
    for ended in (True, False, False):
        buffer.add({"function": 0}, 0, 0, {"function": 0}, ended)
    found = contents(buffer)
    assert found["steps"] == "1 of 10, and 2 waiting for an episode's end"
    assert found["load needs"] == "admit="


@pytest.mark.parametrize(("backend", "needs"), [("auto", None), (NumpyBackend, "backend=")])
def test_a_buffer_s_index(contents, backend, needs):
    index = ecore.KnnIndex("extras.z", metric="cosine", backend=backend)
    buffer = ecore.ReplayBuffer(
        10, obs=Field(), action=Field(), extras={"z": Field(2)}, index=index
    )
    found = contents(buffer)
    assert found["index"] == "on extras.z, cosine, rebuilt at loading"
    assert found.get("load needs") == needs


def test_a_graph_on_a_backend_that_was_given_as_a_class(contents):
    graph = ecore.GraphMemory(10, 1, 2, backend=NumpyBackend)
    graph.add([[0], [1]], 0, [0, 0], [[1], [2]], ids=[0, 1], next_ids=[1, 2])
    assert contents(graph) == {
        "entries": "3 in 1 table of 10",
        "keys": "width 1, euclidean, with ids",
        "edges": "2",
        "load needs": "backend=",
    }


@pytest.mark.parametrize(
    ("options", "payload", "expected"),
    [
        ({"payload_dtype": "str"}, "né", "str, 9 B"),
        ({"payload_dtype": bytes}, b"state", "bytes, 15 B"),
        ({"payload_dtype": "int16", "payload_shape": (2,)}, [1, 2], "int16 (2,), 12 B"),
    ],
)
def test_a_memory_s_holes_metric_and_payloads(contents, options, payload, expected):
    memory = ecore.EpisodicMemory(10, 5, 2, metric="cosine", **options)
    handles = memory.write(np.eye(5), np.zeros(5), [0, 0, 0, 1, 1], payloads=[payload] * 5)
    memory.remove(handles[[0, 3]])
    assert contents(memory) == {
        "entries": "3 in 2 tables of 10",
        "holes": "2 left by removals, which new entries fill first",
        "keys": "width 5, cosine",
        "payloads": expected,
    }


def test_a_memory_s_extras(contents):
    extras = {"user": Field((), "int16"), "said": (ecore.Text(), ecore.Ragged((2,)))}
    memory = ecore.EpisodicMemory(10, 1, extras=extras)
    memory.write([0], 0, extras={"user": 1, "said": ("né", np.ones((3, 2)))})
    assert {name: text for name, text in contents(memory).items() if "extras" in name} == {
        "extras.user": "int16 (), 2 B",
        "extras.said.0": "text, 3 B",
        "extras.said.1": "rows of float32 (2,), 24 B",
    }


@pytest.mark.parametrize("change", [{"obs": 3}, {"obs": {"Frames": {}}}, {"capacity": "many"}])
def test_an_impossible_header_is_an_error(change, tmp_path, capsys):
    ecore.ReplayBuffer(10, obs=Field(), action=Field()).save(tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        header = json.loads(good.read("header.json"))
        header["config"] |= change
        for name in good.namelist():
            bad.writestr(name, json.dumps(header) if name == "header.json" else good.read(name))
    assert main(["info", str(tmp_path / "bad")]) == 1
    assert "bad: its header is malformed" in capsys.readouterr().err
