"""Fixtures and settings for the whole suite."""

import os
import textwrap
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

import ecore
from ecore._core import runtime
from ecore.backends._registry import why_unusable

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=20, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1000, stateful_step_count=100, **_COMMON)
settings.load_profile("long" if os.environ.get("ECORE_LONG_TESTS") else "quick")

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
