"""Whatever happens during a save, the path holds the old file or the new one, whole."""

import copy
import errno
import json
import os
import pickle
import resource
import signal
import stat
import time
import timeit
import zipfile

import numpy as np
import pytest

import ecore
from ecore._persistent.atomic_file import replacing

LEAVES = np.arange(300_000)


def tree_of(value):
    tree = ecore.SumSegmentTree(len(LEAVES))
    tree[LEAVES] = value
    return tree


def value_in(path):
    (value,) = set(np.unique(ecore.load(path)[LEAVES]))
    return value


def in_child(work):
    """Forks, and returns the child's id. It exits with what `work` returns."""
    if (child := os.fork()) == 0:
        code = 255
        try:
            code = work()
        finally:
            os._exit(code)
    return child


@pytest.fixture
def path(tmp_path):
    tree_of(1).save(tmp_path / "tree.ecore")
    return tmp_path / "tree.ecore"


@pytest.mark.heavy
def test_kill_9_leaves_a_whole_file_and_no_pile_of_leftovers(path):
    trees = {1: tree_of(1), 2: tree_of(2)}
    # One stalled save must not lengthen every sleep below.
    seconds = np.median(timeit.repeat(lambda: trees[1].save(path), number=1, repeat=5))

    listen, announce = os.pipe()

    def save_for_ever(first):
        os.write(announce, b"!")
        while True:
            trees[first].save(path)
            first = 3 - first

    rng, held, survivors, interrupted = np.random.default_rng(0), 1, set(), 0
    while interrupted < 100 or len(survivors) < 2:
        before = set(os.listdir(path.parent))
        child = in_child(lambda first=3 - held: save_for_ever(first))
        os.read(listen, 1)
        time.sleep(rng.uniform(0, 2 * seconds + 0.02))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        held = value_in(path)
        survivors.add(held)
        after = set(os.listdir(path.parent))
        interrupted += bool(after - before)
        assert len(after) <= 2
    os.close(listen)
    os.close(announce)
    trees[1].save(path.with_name("other.ecore"))
    assert sorted(os.listdir(path.parent)) == ["other.ecore", "tree.ecore"]


@pytest.mark.parametrize("room", [0, 100, 1_000_000, 2_400_500])
def test_running_out_of_room_loses_nothing(path, room):
    tree = tree_of(2)

    def save_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match="too large") as caught:
            tree.save(path)
        assert tree.sum() == 2 * len(LEAVES)
        return caught.value.errno

    assert os.waitstatus_to_exitcode(os.waitpid(in_child(save_without_room), 0)[1]) == errno.EFBIG
    assert (value_in(path), os.listdir(path.parent)) == (1, [path.name])


def test_an_unwritable_folder_loses_nothing(path):
    tree = tree_of(2)
    path.parent.chmod(0o555)

    def save_as_an_ordinary_user():
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(PermissionError):
            tree.save(path)
        return int(tree[0])

    assert os.waitstatus_to_exitcode(os.waitpid(in_child(save_as_an_ordinary_user), 0)[1]) == 2
    path.parent.chmod(0o755)
    assert (value_in(path), os.listdir(path.parent)) == (1, [path.name])


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path, tmp_path / "pipe", tmp_path / "missing" / "file"):
        with pytest.raises(OSError, match=r"Not a regular file|No such file"):
            tree_of(1).save(target)
    assert os.listdir(tmp_path) == ["pipe"]


def test_links_and_permissions_survive(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    tree_of(2).save(link)
    assert (link.is_symlink(), value_in(path), stat.S_IMODE(path.stat().st_mode)) == (
        True,
        2,
        0o600,
    )


def test_a_save_in_progress_is_not_swept_away(path):
    with replacing(path.with_name("slow")) as file:
        file.write(b"slow")
        tree_of(2).save(path)
    assert path.with_name("slow").read_bytes() == b"slow"


def test_another_machines_partial_file_stays_until_it_is_old(path):
    partial = path.with_name(".00000000-1234.ecore-partial")
    partial.touch()
    tree_of(2).save(path)
    assert partial.exists()
    os.utime(partial, (0, 0))
    tree_of(2).save(path)
    assert not partial.exists()


def test_numpy_opens_the_file_and_it_holds_only_the_filled_part(tmp_path):
    tree = ecore.MaxSegmentTree(10_000_000)
    tree[[0, 7]] = [4, 5]
    tree.save(tmp_path / "tree")
    with np.load(tmp_path / "tree", allow_pickle=False) as file:
        assert file["leaves"].tolist() == [4, *[-np.inf] * 6, 5]
        assert json.loads(file["header.json"])["config"] == {"capacity": 10_000_000}


def test_the_header_is_strict_json(tmp_path):
    ecore.EpisodicMemory(4, 2, default=np.inf).save(tmp_path / "memory")
    with zipfile.ZipFile(tmp_path / "memory") as file:
        header = json.loads(file.read("header.json"), parse_constant=pytest.fail)
    assert header["config"]["default"] == np.inf


def test_progress_is_shown_only_on_request(path, capsys):
    ecore.load(path).save(path)
    assert capsys.readouterr().err == ""
    ecore.load(path, progress=True).save(path, progress=True)
    lines = [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n")]
    assert lines == [f"{verb} SumSegmentTree: 100% of 2.4 MB" for verb in ("loading", "saving")] + [
        ""
    ]


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ({"backend": "kdtree"}, r" That option is for these kinds: .*EpisodicMemory.*"),
        ({"capacity": 5}, r" That option is for these kinds: .*, ReplayBuffer.*"),
        ({"seed": 5}, r" That option is for these kinds: .*compat\.ReplayBuffer.*"),
        ({"colour": 5}, ""),
    ],
)
def test_an_unknown_override_is_named_with_the_kinds_that_take_it(path, override, advice):
    (name,) = override
    refusal = rf"^loading a SumSegmentTree does not take '{name}'\. It takes progress, cls\."
    with pytest.raises(TypeError, match=f"{refusal}{advice}$"):
        ecore.load(path, **override)


def test_an_npy_header_with_other_padding_is_read(path, tmp_path):
    with zipfile.ZipFile(path) as saved, zipfile.ZipFile(tmp_path / "padded", "w") as padded:
        for name in saved.namelist():
            data = saved.read(name)
            if name.endswith(".npy"):
                text, elements = data[10:].split(b"\n", 1)
                text += b" " * 64 + b"\n"
                data = data[:8] + len(text).to_bytes(2, "little") + text + elements
            padded.writestr(name, data)
    assert pickle.dumps(ecore.load(tmp_path / "padded")) == pickle.dumps(ecore.load(path))


class NamedTree(ecore.SumSegmentTree):
    def __init__(self, name):
        super().__init__(4)
        self.name = name


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_subclass_keeps_its_class_and_attributes(duplicate):
    tree = NamedTree("critic")
    tree[1] = 3.0
    twin = duplicate(tree)
    tree[1] = 0.0
    assert (type(twin), twin.name, twin.sum()) == (NamedTree, "critic", 3)


def test_flags_that_are_any_nonzero_byte_load_as_true(tmp_path):
    mask = np.array([255, 0, 2], np.uint8).view(bool)  # Pillow's 1-bit images come so.
    buffer = ecore.ReplayBuffer(4, obs=ecore.Field(3, "bool"), action=ecore.Field())
    handle = buffer.add(mask, 0, 0, mask, False)
    buffer.save(tmp_path / "file")
    assert ecore.load(tmp_path / "file").get(handle)["obs"].tolist() == [True, False, True]


def test_a_write_protected_file_is_not_replaced(path):
    path.chmod(0o444)
    link = path.with_name("latest")
    link.symlink_to(path)
    for name in (path, link):
        with pytest.raises(PermissionError, match="write-protected"):
            tree_of(2).save(name)
    assert (value_in(path), len(os.listdir(path.parent))) == (1, 2)
