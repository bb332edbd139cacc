"""Finding backends by name, and `python -m ecore`."""

import logging
import subprocess
import sys

import pytest

import ecore
from ecore import backends
from ecore.__main__ import main
from ecore.backends import _registry

SOUND = """
from ecore.backends import KnnBackend

class Backend(KnnBackend):
    def candidates(self, queries, k):
        return [self.slots()] * len(queries)
"""
NEEDS_HARDWARE = """
    install_hint = "plug in the accelerator"

    @classmethod
    def check_usable(cls):
        raise OSError("no accelerator")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a plug-in package down as pip would."""
    monkeypatch.syspath_prepend(tmp_path)
    packages = []

    def install(package, name, source):
        (tmp_path / f"{package}.py").write_text(source)
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ecore.backends]\n{name} = {package}:Backend\n")
        monkeypatch.syspath_prepend(tmp_path)  # Tells the import system to look again.
        packages.append(package)
        return info

    yield install
    for package in packages:
        sys.modules.pop(package, None)


def test_a_plug_in_is_found_by_its_entry_point_and_imported_only_when_asked_for(install):
    install("plug", "mine", SOUND)
    backends.create("numpy", 4, 2)
    assert "plug" not in sys.modules
    assert backends.create("mine", 4, 2).name == "mine"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "plug:Backend .package plug. raised ModuleNotFoundError"),
        ("raise SystemExit(3)", "raised SystemExit"),
        ("def (", "raised SyntaxError"),
        ("Backend = 3", "not a subclass of KnnBackend"),
        (SOUND + "    api_version = 2", "api_version 2, and this ecore supports 1"),
        (SOUND + NEEDS_HARDWARE, "no accelerator. To fix it: plug in the accelerator"),
    ],
)
def test_a_broken_plug_in_affects_only_those_who_ask_for_it(install, source, message):
    install("plug", "broken", source)
    assert backends.create("numpy", 4, 2).name == "numpy"
    with pytest.raises(ecore.BackendUnavailableError, match=f"'broken' is unusable.*{message}"):
        backends.create("broken", 4, 2)


def test_damaged_metadata_hides_no_other_backend(install):
    (install("plug", "mine", SOUND) / "entry_points.txt").write_text("[ecore.backends]\nnonsense\n")
    assert backends.create("numpy", 4, 2).name == "numpy"


def test_two_plug_ins_with_one_name_are_both_named(install):
    install("first", "same", SOUND)
    install("second", "same", SOUND)
    with pytest.raises(
        ecore.BackendUnavailableError, match=r"package first.* and .*package second"
    ):
        backends.create("same", 4, 2)


def test_an_unknown_name_lists_what_is_installed():
    with pytest.raises(ecore.BackendUnavailableError, match=r"'kd'; installed: .*kdtree, numpy"):
        backends.create("kd", 4, 2)
    with pytest.raises(TypeError, match="backend must be a name or a KnnBackend subclass"):
        backends.create(dict, 4, 2)


def test_auto_obeys_the_environment_and_never_falls_back_from_it(monkeypatch, caplog):
    monkeypatch.setenv("ECORE_BACKEND", "numpy")
    with caplog.at_level(logging.INFO, "ecore.backends"):
        assert backends.create("auto", 4, 2).name == "numpy"
    assert "'numpy': ECORE_BACKEND names it" in caplog.text
    monkeypatch.setenv("ECORE_BACKEND", "missing")
    with pytest.raises(ecore.BackendUnavailableError, match="missing"):
        backends.create("auto", 4, 2)


MAKERS = {
    "create": lambda name, options: backends.create(name, 4, 2, **options),
    "memory": lambda name, options: ecore.EpisodicMemory(
        4, 2, backend=name, backend_options=options
    ),
    "buffer": lambda name, options: ecore.ReplayBuffer(
        4,
        obs=ecore.Field((2,)),
        action=ecore.Field(),
        index=ecore.KnnIndex("obs", backend=name, backend_options=options),
    ),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("numpy", "recall", "It takes no options. That option is for the backend 'kdtree'."),
        ("kdtree", "shards", "It takes recall. That option is for the backend 'ray'."),
        ("kdtree", "device", "That option is for the backend 'faiss-gpu' or 'torch'."),
        ("kdtree", "colour", "It takes recall."),
    ],
)
def test_an_option_of_another_backend_is_refused_by_name(maker, name, option, message):
    with pytest.raises(TypeError, match=f"^the backend '{name}' does not take '{option}'") as info:
        MAKERS[maker](name, {option: 1})
    assert str(info.value).endswith(message)


def test_a_refused_option_names_the_choice_of_auto(monkeypatch):
    monkeypatch.setenv("ECORE_BACKEND", "numpy")
    with pytest.raises(TypeError, match="'numpy', which 'auto' chose, does not take 'device'"):
        backends.create("auto", 4, 2, device=0)


def test_a_plug_in_may_take_any_option():
    class Open(backends.KnnBackend):
        def __init__(self, capacity, dim, **options):
            super().__init__(capacity, dim)
            self.options = options

    assert backends.create(Open, 4, 2, colour=1).options == {"colour": 1}


@pytest.mark.parametrize("maker", ["memory", "buffer"])
def test_a_refused_option_of_load_is_not_blamed_on_the_file(maker, tmp_path):
    MAKERS[maker]("kdtree", {}).save(tmp_path / "file")
    with pytest.raises(ValueError, match=r"^backend_options: the backend 'numpy' does not take"):
        ecore.load(tmp_path / "file", backend="numpy", backend_options={"recall": 0.99})


def test_auto_is_kdtree_without_a_gpu(monkeypatch):
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    monkeypatch.setattr("ecore.backends._gpu.cuda.has_driver", lambda: False)
    assert backends.create("auto", 4, 2).name == "kdtree"


@pytest.mark.heavy
def test_available_and_the_overview_tell_the_usable_from_the_broken(install, capsys):
    install("good", "mine", SOUND)
    install("bad", "theirs", SOUND + NEEDS_HARDWARE)
    assert (
        {"mine", "numpy"} <= set(backends.available()) <= set(_registry.registered()) - {"theirs"}
    )
    assert main([]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith(f"ecore {ecore.__version__} SIMD level: ")
    assert f"threads: {ecore.get_num_threads()}" in text
    assert "mine usable" in text
    assert "routing: " in text
    assert "theirs not usable: no accelerator. To fix it: plug in the accelerator" in text


@pytest.mark.heavy
def test_importing_ecore_and_using_auto_load_no_large_library():
    program = (
        "import sys, ecore; assert 'importlib.metadata' not in sys.modules;"
        "ecore.backends.create('auto', 4, 2);"
        "assert not {'faiss', 'torch', 'ray', 'gymnasium'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_check_command_reports_by_its_exit_status(install, capsys):
    install("plug", "lazy", SOUND.replace("self.slots()", "self.slots()[:k]"))
    assert main(["check", "numpy"]) == 0
    assert capsys.readouterr().out == "numpy passed every rule (recall 1.000 under churn)\n"
    assert main(["check", "lazy"]) == 1
    assert "backend 'lazy' breaks the rule" in capsys.readouterr().err
    assert main(["check", "numpy", "-o", "device=1"]) == 1
    assert "device" in capsys.readouterr().err
    assert main(["check", "missing"]) == 1


def test_the_info_command_describes_a_file_or_says_what_is_wrong(tmp_path, capsys):
    ecore.SumSegmentTree(5).save(tmp_path / "tree")
    assert main(["info", str(tmp_path / "tree")]) == 0
    assert capsys.readouterr().out.startswith("SumSegmentTree")
    (tmp_path / "junk").write_text("not a checkpoint")
    for name in ("junk", "absent"):
        assert main(["info", str(tmp_path / name)]) == 1
        assert name in capsys.readouterr().err


@pytest.mark.heavy
def test_listing_the_backends_does_not_start_ray(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    assert "ray" in backends.available()
    assert main([]) == 0
    assert not ray.is_initialized()
