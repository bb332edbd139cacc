"""Runs every check that needs a GPU, and ends with a short report. scripts/gpu-check starts this.

Each check has a process of its own, so that an abort inside FAISS or CUDA costs only its own line.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import ecore
from bench.__main__ import PARTS
from bench.report.machine import this_machine
from bench.report.results import RUNS, Results
from tests.support.stand_in import is_on_stand_in

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
# A test needs a GPU if it has the marker, or takes it from the `backend` fixture.
GPU_TEST = re.compile(r"mark\.gpu|def \w+\([^)]*\bbackend\b")
TORCH_TESTS = Path("tests/integrations/torch")  # Any of these may share a list of marked devices.
GPU_BENCHMARK = re.compile(r"faiss_on_gpu|DeviceReplayBuffer|\bcuda\b")
MISSING_LIBRARY = re.compile(r"No module named '(?!(?:ecore|bench|tests)')(\w+)'")
MOST_LINES = 4  # Of one check's failures, and of one table's targets that were met.


class Check(NamedTuple):
    name: str
    outcome: str
    notes: tuple[str, ...] = ()


def run_python(*arguments: str) -> tuple[int, str]:
    """Runs this Python, showing its output as it comes. Returns its exit status and that output."""
    print(f"\n== python {' '.join(arguments)}", flush=True)
    command, lines = [sys.executable, "-u", *arguments], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as child:
        for line in child.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return child.returncode, "".join(lines)


def ending(name: str, status: int, output: str) -> Check:
    """Judges a process by how it ended."""
    if status == 0:
        return Check(name, PASSED)
    last_line = output.strip().rpartition("\n")[2]
    if last_line.startswith("ModuleNotFoundError") and (
        missing := MISSING_LIBRARY.search(last_line)
    ):
        return Check(name, NOT_RUN, (f"needs {missing[1]}",))
    if status < 0:
        in_test = re.search(r'File ".*", line \d+ in (test_\w+)', output)
        cause = f"signal {-status} ended it" + (f" in {in_test[1]}" if in_test else "")
        return Check(name, FAILED, (cause, *re.findall(r"Faiss assertion.*", output)[:1]))
    return Check(name, FAILED, (last_line,))


def gpu_tests() -> dict[str, list[str]]:
    """The files with GPU tests, by folder. Collecting the others would need many more libraries."""
    paths = sorted(Path("tests").rglob("test_*.py"), key=lambda path: (path.parent, path.name))
    found = [
        path
        for path in paths
        if TORCH_TESTS in path.parents or GPU_TEST.search(path.read_text("utf-8"))
    ]
    by_folder = itertools.groupby(found, key=lambda path: path.parent)
    return {str(folder): list(map(str, files)) for folder, files in by_folder}


def run_tests(folder: str, files: list[str]) -> Iterator[Check]:
    """Yields the folder's check, unless it turns out to have no GPU tests."""
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "tests.xml")
        options = "-q", "--capture=sys", "--continue-on-collection-errors", f"--junitxml={record}"
        status, output = run_python("-m", "pytest", "-m", "gpu and not ray", *options, *files)
        # Any other status is a crash or an interruption, which may have come after the last test.
        if status not in (0, 1, 5) or not record.exists():
            yield ending(folder, status or 1, output)
        elif cases := ElementTree.parse(record).findall(".//testcase"):
            yield count_tests(folder, cases)


def count_tests(folder: str, cases: list[ElementTree.Element]) -> Check:
    passed, failures, skips = 0, [], Counter()
    for case in cases:
        problem = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        if problem is None:
            passed += 1
            continue
        missing = MISSING_LIBRARY.search(f"{problem.get('message')} {problem.text}")
        message = problem.get("message", "").partition("\n")[0]
        if problem.tag == "skipped" or (missing and problem.tag == "error"):
            skips[f"needs {missing[1]}" if missing else message] += 1
        else:
            failures.append(f"{case.get('name')}: {message}")
    notes = failures[:MOST_LINES] + [f"{count} skipped: {why}" for why, count in skips.items()]
    outcome = FAILED if failures else PASSED if passed else NOT_RUN
    return Check(f"{folder}: {passed} of {len(cases)} tests passed", outcome, tuple(notes))


def gpu_benchmarks() -> list[str]:
    """The parts of the benchmark that use a GPU if there is one."""
    sources = {name: Path("bench", *module.split(".")) for name, module in PARTS.items()}
    return [
        name
        for name, path in sources.items()
        if GPU_BENCHMARK.search(path.with_suffix(".py").read_text("utf-8"))
    ]


def targets(results: Results) -> Iterator[str]:
    """A line for each target. A long table's targets that were met share one."""
    for section in results.sections:
        rows = [row for row in section.rows if row.verdict]
        missed = [row for row in rows if row.missed]
        if rows:
            yield f"  {section.title}: {len(rows) - len(missed)} of {len(rows)} met"
        for row in rows if len(rows) - len(missed) <= MOST_LINES else missed:
            yield f"    {row.work}: {row.result}, {row.verdict}"


def card() -> str:
    if is_on_stand_in():
        return "none: this is the CUDA stand-in, which shows nothing about a GPU's speed"
    if not shutil.which("nvidia-smi"):
        return "unknown, since nvidia-smi is not installed"
    query = "--query-gpu=name,memory.total,driver_version"
    answer = subprocess.run(
        ["nvidia-smi", query, "--format=csv,noheader"], capture_output=True, text=True, check=False
    )
    cards = Counter((answer.stdout + answer.stderr).strip().splitlines())
    if answer.returncode:
        return f"unknown: {' '.join(cards)}"
    return "; ".join(f"{count} × {name}" for name, count in cards.items())


def shortened(note: str) -> str:
    """The output above the report has the whole message, with its advice."""
    return textwrap.shorten(note.partition(" To fix it:")[0], 160)


def report(checks: list[Check], target_lines: list[str]) -> str:
    machine, counts = this_machine(), Counter(check.outcome for check in checks)
    software = ", ".join(f"{name} {version}" for name, version in machine.software.items())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    lines = [
        f"==== ecore {ecore.__version__} GPU check: {summary} ====",
        f"GPU: {card()}",
        f"Host: {machine.cpu}, {machine.cores} cores",
        f"Software: {software}",
        "Checks:",
    ]
    for name, outcome, notes in checks:
        lines += [f"  {outcome:<8} {name}", *(f"{'':13}{shortened(note)}" for note in notes)]
    none = "  none was measured (--quick gives no verdicts)"
    return "\n".join([*lines, "Targets:", *(target_lines or [none])])


def main(quick: bool) -> int:
    os.environ.pop("ECORE_BACKEND", None)
    run_python("-m", "ecore")
    # This fails if the GPU is unusable, where the tests would only skip.
    conformance = run_python("-m", "ecore", "check", "faiss-gpu")
    checks, target_lines = [ending("the conformance suite on faiss-gpu", *conformance)], []
    for folder, files in gpu_tests().items():
        checks += run_tests(folder, files)
    for name in gpu_benchmarks():
        ran = run_python("-m", "bench", *["--quick"] * quick, name)
        checks.append(ending(f"the benchmark {name} runs", *ran))
        if checks[-1].outcome == PASSED and not quick:
            target_lines += targets(Results.load(RUNS / f"{name}.json"))
    print(f"\n{report(checks, target_lines)}")
    return int(any(check.outcome == FAILED for check in checks))


if __name__ == "__main__":
    sys.exit(main(quick="--quick" in sys.argv[1:]))
