"""The report of scripts/gpu-check. .ci/faiss-gpu-wheel runs the script itself, on the stand-in."""

import runpy
from types import SimpleNamespace

import pytest

from bench.report.machine import this_machine
from bench.report.results import Amount, Results, Row, Section

pytestmark = pytest.mark.heavy


@pytest.fixture
def script(request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    return SimpleNamespace(**runpy.run_path("scripts/gpu_check.py"))


@pytest.fixture
def check_of(script, tmp_path, monkeypatch):
    """Runs files of GPU tests, given as their texts, and returns the report's entry for them."""

    def run(*texts):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        files = [f"test_{number}.py" for number in range(len(texts))]
        for name, text in zip(files, texts, strict=True):
            (tmp_path / name).write_text(f"import pytest\npytestmark = pytest.mark.gpu\n{text}")
        (check,) = script.run_tests("folder", files)
        return check

    return run


def test_it_finds_the_gpu_tests_and_benchmarks(script):
    found = script.gpu_tests()
    assert "tests/backends/test_on_gpu.py" in found["tests/backends"]
    assert "tests/replay/test_nearest.py" in found["tests/replay"]
    assert "tests/integrations/torch" in found
    assert "backends" in script.gpu_benchmarks()
    assert "knn" not in script.gpu_benchmarks()


def test_a_failure_is_named_and_a_missing_library_stops_no_other_file(check_of):
    check = check_of("import absent", "def test_good(): pass\ndef test_bad(): raise OSError('no')")
    notes = "test_bad: OSError: no", "1 skipped: needs absent"
    assert check == ("folder: 1 of 3 tests passed", "FAILED", notes)


def test_tests_that_only_skip_have_not_passed(check_of):
    check = check_of("def test_one(): pytest.skip('no GPU')")
    assert check == ("folder: 0 of 1 tests passed", "not run", ("1 skipped: no GPU",))


def test_an_abort_is_reported_with_its_test(check_of):
    check = check_of(
        "import os, resource\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "def test_fatal(): os.write(2, b'Faiss assertion x failed\\n'); os.abort()"
    )
    notes = "signal 6 ended it in test_fatal", "Faiss assertion x failed"
    assert check == ("folder", "FAILED", notes)


def test_the_report_gives_each_target_and_only_the_misses_of_a_long_table(script):
    few = [Row("batch 1", Amount(3, "×")), Row("batch 256", Amount(1.1, "×"), at_most=1.2)]
    many = [Row(f"case {n}", Amount(n, "×"), at_least=2) for n in range(1, 9)]
    results = Results(this_machine(), [Section("Few", rows=few), Section("Many", rows=many)])
    lines = script.report([script.Check("one", "passed")], [*script.targets(results)]).splitlines()
    assert "GPU check: 1 passed" in lines[0]
    assert [line.strip() for line in lines[-5:]] == [
        "Targets:",
        "Few: 1 of 1 met",
        "batch 256: 1.1×, met ≤ 1.2×",
        "Many: 7 of 8 met",
        "case 1: 1×, MISSED ≥ 2×",
    ]
