"""Fixtures and settings for the whole suite."""

import contextlib
import os
import random
import sys
import textwrap
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import ecore
from ecore._core import runtime, streams
from ecore.backends._registry import why_unusable

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=20, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1000, stateful_step_count=100, **_COMMON)
settings.load_profile("long" if os.environ.get("ECORE_LONG_TESTS") else "quick")

if not os.environ.get("ECORE_LONG_TESTS"):
    # Hypothesis also draws the constants in whatever modules of ours are loaded, so its examples
    # would depend on the earlier tests. It has no setting for that, so they are left empty.
    with contextlib.suppress(ImportError):
        from hypothesis.internal.conjecture import providers
        from hypothesis.internal.constants_ast import Constants

        providers._get_local_constants = Constants

if os.environ.get("ECORE_SANITIZE"):
    assert "sanitized" in runtime.__file__, "the tests found the ordinary build"
    # These import large libraries as they are collected, before their marker can leave them out.
    collect_ignore_glob = ["integrations/sb3/*", "integrations/torch*/*", "integrations/minari/*"]


def pytest_runtest_setup(item):
    """Ray contacts outside addresses as it starts, so it may start only where it cannot."""
    if item.get_closest_marker("ray"):
        namespace = "/proc/self/ns/net"
        here = os.readlink(namespace) if os.path.islink(namespace) else None
        if os.environ.get("ECORE_LOOPBACK_ONLY", "") != here:
            pytest.skip("starts Ray: run it under scripts/loopback-only, as `make test-ray` does")


def pytest_terminal_summary(terminalreporter):
    """Counts the skipped tests by their reasons. `-rs` lists them."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(one.longrepr[2].removeprefix("Skipped: ") for one in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {textwrap.shorten(reason, 85)}")
    reports = terminalreporter.stats.get("passed", [])
    if points := sum(dict(one.user_properties).get("failure points", 0) for one in reports):
        terminalreporter.write_line(f"{points:,} allocation failures were tried")


@pytest.fixture(autouse=True)
def _ray_needs_its_marker(request, monkeypatch):
    def refuse():
        pytest.fail("this test would start Ray, so it needs the `ray` marker")

    if not request.node.get_closest_marker("ray"):
        monkeypatch.setattr("ecore.integrations.ray._shards.connect", refuse)


@pytest.fixture(autouse=True)
def _seed_whatever_has_no_seed(request, monkeypatch):
    """The test's name fixes the global streams, and what `seed=None` gives ecore and NumPy."""
    ours, process = random.Random(request.node.name), os.getpid()

    def source():  # Forked children must not all get the same seeds.
        return ours if os.getpid() == process else random.SystemRandom()

    monkeypatch.setattr(streams, "os", SimpleNamespace(urandom=lambda n: source().randbytes(n)))
    monkeypatch.setattr(
        np.random.bit_generator, "randbits", lambda n: source().getrandbits(n), raising=False
    )
    random.seed(ours.getrandbits(32))
    np.random.seed(ours.getrandbits(32))  # noqa: NPY002
    torch_seed = ours.getrandbits(32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)


@pytest.fixture(params=runtime.simd_levels())
def simd(request):
    """Runs the test at each SIMD level that this CPU has."""
    before = runtime.simd_level()
    runtime.set_simd_level(request.param)
    yield request.param
    runtime.set_simd_level(before)


@pytest.fixture(
    params=[
        "kdtree",
        "numpy",
        pytest.param("faiss-cpu", marks=pytest.mark.heavy),
        pytest.param("torch", marks=pytest.mark.heavy),
        pytest.param("faiss-gpu", marks=[pytest.mark.gpu, pytest.mark.heavy]),
    ]
)
def backend(request):
    """Runs the test with the name of each exact local backend, and skips the unusable."""
    if problem := why_unusable(request.param):
        pytest.skip(problem)
    return request.param


@pytest.fixture(autouse=True)
def _restore_thread_count():
    before = ecore.get_num_threads()
    yield
    ecore.set_num_threads(before)
