"""The benchmarks' page, the full tables and the README are what one stored run renders."""

import importlib.util
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bench import __main__ as runner
from bench.harness import Report
from bench.report import headlines, losses, page, tables
from bench.report.machine import Stamp, this_machine
from bench.report.results import BY_HAND, PUBLISHED, RUNS, Amount, load

PARTS = runner.PARTS


@pytest.fixture(autouse=True)
def _runs_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parts():
    return load(PUBLISHED, PARTS)


def test_the_committed_text_is_what_the_results_render(parts):
    texts = page.texts(parts, load(BY_HAND))
    for path, text in texts.items():
        assert path.read_text("utf-8") == text, "run python -m bench.report --again"
    assert sorted(page.BLOCK.findall("".join(texts.values()))) == sorted(page.BLOCKS)


def test_every_part_has_a_module_and_all_results_are_shown():
    assert all(importlib.util.find_spec(f"bench.{module}") for module in PARTS.values())
    assert sorted(load(PUBLISHED)) == sorted(PARTS)
    assert all(name.startswith(tuple(page.HAND_RUN)) for name in load(BY_HAND))


def test_the_page_s_parts_share_one_machine(parts):
    page.require_one_machine(parts)


def test_the_page_names_every_run_and_says_if_the_machine_was_shared(parts):
    for part in parts.values():
        part.stamp = Stamp("2000-01-01", "abcdef0", seconds=60, others_seconds=0)
    assert "Other programs" not in page.run_in_words(parts)
    for part in parts.values():
        part.stamp.others_seconds = part.stamp.seconds
    parts["disk"].stamp.commit = "1234567"
    words = page.run_in_words(parts)
    assert all(text in words for text in ("`disk`", "abcdef0", "1.0 cores busy"))


def test_the_headlines_take_each_work_s_fastest_real_peer(parts):
    with Report("knn_agent") as report:
        for title, scale in ("One query and one overwrite a step", 1), ("in steps of 1,000", 0.25):
            report.section(title)
            for work, peers in {"Text": (2, 30), "Conv": (9, 3), "Pac-Man": (4, 5)}.items():
                for peer, seconds in zip(("ecore, exact", "A", "B"), (1, *peers), strict=True):
                    report.speedup(work, 1, {peer: scale * seconds})
    parts |= load(RUNS)
    _, search, _ = headlines.bullets(parts).splitlines()
    assert re.search(r"2\.0× to 4\.0× as fast.*tried, A or B.*0\.50× to 1\.0× in batches", search)
    assert headlines.bars(parts)[list(headlines.BARS)[1]]["Conv, 50,000×128"].race == ("B", 3)


def test_targets_are_printed_and_shown(capsys):
    with Report("part") as report:
        report.speedup("slow", 2e-3, {"peer": 3e-3}, target=7)
        report.figure("small", np.float32(0.5), "GB", at_most=9)
    printed = capsys.readouterr().out
    assert "MISSED ≥ 7×" in printed
    assert "met ≤ 9 GB" in printed
    parts = load(RUNS)
    assert parts["part"].machine == this_machine()
    assert tables.tables(parts["part"]).splitlines()[2:] == [
        "| Work | ecore | Peer | Result | Target |",
        "| --- | --- | --- | --- | --- |",
        "| slow | 2 ms | peer 3 ms | 1.5× | **MISSED ≥ 7×** |",
        "| small |  |  | 0.5 GB | met ≤ 9 GB |",
    ]
    assert page.targets_met(parts) == "Apart from `calls`, ecore met 1 of 2 targets."
    assert page.missed_targets(parts).splitlines()[2:] == [
        "| [`part`](#part) | part | slow | 1.5× | ≥ 7× |"
    ]


def test_a_quick_or_failed_run_leaves_nothing_to_publish():
    with Report("part") as report:
        report.figure("earlier", 1, "B")
    assert load(RUNS, ["part"])
    with pytest.raises(ValueError, match="in 'MB'"), Report("part") as report:
        report.figure("mixed units", 1, "MB", peers={"peer": Amount(1, "GB")})
    with Report("part", quick=True) as report:
        report.figure("tiny", 1, "B")
    with pytest.raises(LookupError, match="no finished run of part"):
        load(RUNS, ["part"])


def test_a_run_goes_on_after_a_part_fails(capfd):
    # Each part's process refuses its unknown name.
    assert runner.run_each(["first", "second"], quick=True) == 1
    printed = capfd.readouterr().out
    assert re.search(r"first +\d+ s  FAILED\nsecond +\d+ s  FAILED\nIn all", printed)


@pytest.mark.heavy
def test_only_a_whole_run_is_published(tmp_path):
    pytest.importorskip("matplotlib")
    shutil.copytree(page.ROOT / "bench", "bench")
    (tmp_path / "docs/img").mkdir(parents=True)
    for name in "README.md", "docs/benchmarks.md":
        shutil.copy(page.ROOT / name, name)
    RUNS.mkdir(parents=True)
    run, machine = load(PUBLISHED, PARTS), this_machine()
    for name, part in run.items():
        part.machine, part.stamp = machine, Stamp("2000-01-01", "1234567", 60, 0)
        if name != "disk":
            part.save(RUNS / f"{name}.json")

    def publish():
        command = [sys.executable, "-m", "bench.report"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert "no finished run of disk" in publish().stderr
    replace(run["disk"], machine=replace(machine, cpu="an abacus")).save(RUNS / "disk.json")
    assert "disk ran on another machine" in publish().stderr
    assert "1234567" not in (tmp_path / "bench/results/knn.json").read_text("utf-8")
    run["disk"].save(RUNS / "disk.json")
    assert publish().returncode == 0
    for name in "docs/benchmarks.md", "bench/results/README.md", "bench/results/knn.json":
        assert "1234567" in (tmp_path / name).read_text("utf-8")
    assert all((tmp_path / "docs/img" / name).exists() for name in ("benchmarks.png", "recall.png"))


def test_losses_are_found_in_every_form_of_table_and_shown_with_or_without_a_reason():
    with Report("part") as report:
        report.section("Plain")
        report.speedup("slower", 2e-3, {"a slow peer": 1, "a peer": 5e-4})
        report.speedup("faster", 2e-3, {"a peer": 1})
        report.figure("an option", 2, "×", ours=Amount(2e-3), baselines={"plain": Amount(1e-3)})
        report.figure(
            "larger", 200, "B", peers={"another": Amount(100, "B"), "one": Amount(300, "B")}
        )
        report.figure("fewer", 10, "/s", peers={"a peer": Amount(50, "/s")})
        report.section("By peer", by_peer=True)
        report.speedup("keys", 2e-3, {"exact": 6e-3}, floor=1e-3, target=2)
        report.speedup("keys", 2e-3, {"rough": 1.5e-3}, floor=1e-3, recall=0.99999)
        report.section("Grid", grid="Width")
        for batch, ratio in (1, 2), (32, 0.9), (1024, 3):
            report.speedup(f"batch {batch}", 1, {"scan": ratio}, cell=("8", "100 keys"))
    with Report("replay_bytes") as report:
        for peer, size in ("one", 999), ("another", 700):
            report.figure("a step", 1000, "B", peers={peer: Amount(size, "B")})
    parts = load(RUNS)
    text = tables.tables(parts["part"])
    assert "| slower | 2 ms | a peer 500 µs | **0.25×** |" in text
    assert "| keys | 2 ms | 3×, met ≥ 2× | **0.75×** (0.9999) | 1 ms |" in text
    assert "| 8 | 2.0 / **0.90** / 3.0 |" in text
    explained, *others = losses.table(parts).splitlines()[2:]
    assert explained.startswith("| Bytes for a small step | one; another | 0.70× to 0.99× | A row")
    assert others == [
        f"| `part`: {line} | {losses.UNEXPLAINED} |"
        for line in (
            "slower | a peer | 0.25×",
            "larger | another | 0.50×",
            "fewer | a peer | 0.20×",
            "keys | rough | 0.75×",
            "batch 32 | scan | 0.90×",
        )
    ]
