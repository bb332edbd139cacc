"""A user's subclass and attributes survive every kind of copy, or are asked for by name."""

import collections
import copy
import pickle
import threading

import numpy as np
import pytest

import ecore
from ecore import backends
from ecore._core.attributes import added_attributes
from ecore._info import describe
from tests.support.specimens import SPECIMENS, assert_identical, contents

SCALARS = {"obs": ecore.Field(), "action": ecore.Field()}
COPIES = [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


class Counting(ecore.ReplayBuffer):
    def __init__(self, **options):
        self._early = "set before"
        super().__init__(10, **SCALARS, **options)
        self.scale, self._seen, self.__secret = 1.0, 0, [1]


class Slotted(ecore.ReplayBuffer):
    __slots__ = ("_seen", "never_set")


class MoreSlotted(Slotted):
    __slots__ = ("__limit",)

    def __init__(self):
        super().__init__(10, **SCALARS)
        self._seen, self.__limit = 7, 3

    def __len__(self):
        return min(super().__len__(), self.__limit)


class SlottedMemory(ecore.EpisodicMemory):
    __slots__ = ("_hidden",)

    def __len__(self):
        return super().__len__() - self._hidden


class Guarded(ecore.SumSegmentTree):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "_mutex"}

    def __setstate__(self, state):
        vars(self).update(state, _mutex="remade")


@pytest.fixture
def ways(tmp_path):
    """Every way to copy an object, given what a file of it asks for."""

    def all_twins(thing, **asked):
        thing.save(tmp_path / "file")
        return [*(way(thing) for way in COPIES), ecore.load(tmp_path / "file", **asked)]

    return all_twins


@pytest.mark.parametrize("name", SPECIMENS)
def test_every_kind_keeps_attributes_that_are_set_on_it_and_none_of_its_own(name, ways):
    specimen = SPECIMENS[name]
    thing = specimen.used(10)
    assert added_attributes(thing) == {}
    thing.note, thing._step = "run 3", 7
    for twin in ways(thing, **specimen.callbacks):
        assert_identical(contents(twin), contents(thing))
        specimen.step(twin, np.random.default_rng(0))
        assert added_attributes(twin) == {"note": "run 3", "_step": 7}


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_subclass_keeps_its_private_attributes(on_disk, ways, tmp_path):
    buffer = Counting(directory=tmp_path if on_disk else None)
    buffer.scale, buffer._seen = 3.0, 7
    expected = {"_early": "set before", "scale": 3.0, "_seen": 7, "_Counting__secret": [1]}
    for twin in ways(buffer, cls=Counting):
        assert (type(twin), added_attributes(twin)) == (Counting, expected)


def test_slots_are_kept_and_overrides_do_not_disturb_loading(ways):
    buffer, memory = MoreSlotted(), SlottedMemory(8, 4)
    buffer.extend(np.arange(5), np.zeros(5), np.zeros(5), np.arange(1, 6), False)
    for twin in ways(buffer, cls=MoreSlotted):
        assert (type(twin), twin._seen, len(twin), len(twin.handles())) == (MoreSlotted, 7, 3, 5)
        assert not hasattr(twin, "never_set")
    memory._hidden = 0
    memory.write(np.eye(4), np.arange(4))
    for twin in ways(memory, cls=SlottedMemory):
        assert (len(twin), twin.lookup(np.eye(4)[3])) == (4, 3)


@pytest.mark.parametrize("way", COPIES)
def test_getstate_and_setstate_are_honoured(way):
    tree = Guarded(4)
    tree._mutex, tree.count = threading.Lock(), 2
    assert vars(way(tree)) == {"_mutex": "remade", "count": 2}


@pytest.mark.parametrize("way", COPIES[1:])
def test_an_attribute_may_lead_back_to_the_object(way):
    buffer = Counting()
    buffer._owner = {"buffer": buffer}
    twin = way(buffer)
    assert twin._owner["buffer"] is twin


def test_plain_data_comes_back_from_a_file_with_its_types(tmp_path):
    tree = ecore.SumSegmentTree(4)
    tree.data = {
        "numbers": [None, True, 2**70, float("inf"), float("nan"), np.float32(0.1), np.int8(3)],
        (1, "key"): {"tuple": (1, [2]), "array": "\udc80"},
        "arrays": [
            np.arange(6.0).reshape(2, 3).T,
            np.array(3),
            np.empty((10**9, 0)),
            np.array(["é", "text"]),
            np.array([1j], ">c8"),
            np.array(["2020-01-01"], "datetime64[D]"),
            np.ones(2, [("a", "i2"), ("b", "f4", (2,))]),
        ],
    }
    tree.save(tmp_path / "tree")
    data = ecore.load(tmp_path / "tree").data
    assert repr(data) == repr(tree.data)
    assert data["arrays"][0].flags.writeable


def test_load_asks_for_the_class_and_all_else_at_once(tmp_path):
    buffer, path = Counting(), tmp_path / "buffer"
    buffer.recent, buffer._log, buffer.progress = (
        collections.deque(),
        print,
        np.random.default_rng(),
    )
    buffer.loop = [[]]
    buffer.loop[0].append(buffer.loop)
    buffer.save(path)
    with pytest.raises(
        TypeError, match=r"Counting.*cls=\.+, recent=\.+, _log=\.+, progress_=.*loop="
    ):
        ecore.load(path)
    assert "recent=, _log=, progress_=, loop=" in describe(path)
    given = {"recent": None, "_log": len, "progress_": 5, "loop": 6}
    with pytest.raises(TypeError, match="cls must be ReplayBuffer or a subclass"):
        ecore.load(path, cls=Guarded, **given)
    twin = ecore.load(path, cls=Counting, seed=1, capacity=4, **given)
    assert (twin.recent, twin._log, twin.progress, twin.capacity, twin.scale) == (
        None,
        len,
        5,
        4,
        1,
    )
    assert type(ecore.load(path, cls=ecore.ReplayBuffer, **given)) is ecore.ReplayBuffer


def test_a_header_of_any_length_loads(tmp_path):
    obs = {str(i) + "x" * 2**20: ecore.Field() for i in range(17)}
    ecore.ReplayBuffer(2, obs=obs, action=ecore.Field()).save(tmp_path / "buffer")
    assert list(ecore.load(tmp_path / "buffer").obs_spec) == list(obs)


class Listing(backends.KnnBackend):
    def __init__(self, capacity, dim):
        super().__init__(capacity, dim)
        self._listed, self._searches, self._mutex = [], 0, threading.Lock()

    def on_set(self, slots, keys):
        self._listed += slots.tolist()

    def on_clear(self):
        self._listed = []

    def candidates(self, queries, k):
        self._searches += 1
        return np.tile(self._listed, (len(queries), 1))


@pytest.mark.parametrize("way", COPIES[1:])
@pytest.mark.parametrize("name", ["numpy", "kdtree", Listing])
def test_a_backend_keeps_attributes_too(name, way):
    index = backends.create(name, 8, 4)
    index.set(np.arange(4), np.eye(4))
    index.search(np.eye(4), 1)
    index._label = "states"
    twin = way(index)
    assert twin.search(np.eye(4)[2], 1)[1].item() == 2
    if name is Listing:
        assert (twin._label, twin._searches, twin._listed) == ("states", 2, [0, 1, 2, 3])
    else:
        assert added_attributes(twin) == {"_label": "states"}
