"""The benchmarks' page and the README are what the stored results render."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from bench.__main__ import PARTS
from bench.harness import Report
from bench.report import page, races
from bench.report.machine import this_machine
from bench.report.results import RUNS, Amount, published

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/benchmarks.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def _runs_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(*names):
    return "".join(f"<!-- {name} -->\n<!-- end -->\n" for name in names)


@pytest.mark.parametrize("name", ["docs/benchmarks.md", "README.md"])
def test_the_committed_text_is_what_the_results_render(name):
    text = (ROOT / name).read_text("utf-8")
    emptied = page.BLOCK.sub(r"<!-- \1 --><!-- end -->", text)
    assert emptied != text
    assert page.rendered(emptied, published()) == text, "run python -m bench.report"


def test_every_part_has_a_module_and_all_results_are_shown():
    assert all(importlib.util.find_spec(f"bench.{module}") for module in PARTS.values())
    assert sorted(page.shown_parts(PAGE)) == sorted(published())


def test_a_target_is_printed_but_not_shown_on_the_page(capsys):
    with Report("part") as report:
        report.speedup("slow", 2e-3, {"peer": 3e-3}, target=7)
        report.figure("small", np.float32(0.5), "GB", at_most=9)
    printed = capsys.readouterr().out
    assert "MISSED ≥ 7×" in printed
    assert "met ≤ 9 GB" in printed
    assert page.tables(published(RUNS).values()).splitlines()[2:] == [
        "| Work | ecore | Peer | Result |",
        "| --- | --- | --- | --- |",
        "| slow | 2 ms | peer 3 ms | 1.5× |",
        "| small |  |  | 0.5 GB |",
    ]


def test_only_the_lines_that_were_measured_change_and_they_name_their_machine():
    stored = published()
    score, share = stored["mfec_ms_pacman"].sections[0].rows
    with Report("mfec_ms_pacman") as report:
        report.section("Episodic control on Atari")
        report.figure(score.work, *score.result, baselines=score.baselines)
        report.figure(share.work, 1, "%", ours=Amount(1), baselines={"wall time": Amount(100)})
    parts = stored | published(RUNS)
    text = page.rendered(blocks(*page.shown_parts(PAGE)), stored)
    pairs = zip(text.splitlines(), page.rendered(text, parts).splitlines(), strict=True)
    assert [new for old, new in pairs if old != new] == [
        f"| {share.work} | 1 s | wall time 100 s | 1% |"
    ]
    assert parts["mfec_ms_pacman"].machine == this_machine()
    parts["mfec_ms_pacman"].machine.cpu = "an abacus"
    lines = page.rendered(blocks("machines"), parts).splitlines()
    assert [x.split(" | ")[-1] for x in lines if "an abacus" in x] == ["`mfec_ms_pacman` |"]


def test_a_quick_or_failed_run_leaves_nothing_to_publish():
    with Report("part") as report:
        report.figure("earlier", 1, "B")
    assert (RUNS / "part.json").exists()
    with pytest.raises(ValueError, match="in 'MB'"), Report("part") as report:
        report.figure("mixed units", 1, "MB", peers={"peer": Amount(1, "GB")})
    with Report("part", quick=True) as report:
        report.figure("tiny", 1, "B")
    assert not (RUNS / "part.json").exists()
    with pytest.raises(LookupError, match="part, which has no results"):
        page.rendered(blocks("part"), published(RUNS))


def test_losses_are_found_in_every_form_of_table():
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
        report.speedup("keys", 2e-3, {"exact": 6e-3}, floor=1e-3)
        report.speedup("keys", 2e-3, {"rough": 1.5e-3}, floor=1e-3, recall=0.99999)
        report.section("Grid", grid="Width")
        for batch, ratio in (1, 2), (32, 0.9), (1024, 3):
            report.speedup(f"batch {batch}", 1, {"scan": ratio}, cell=("8", "100 keys"))
    parts = published(RUNS)
    text = page.rendered(blocks("part"), parts)
    assert "| slower | 2 ms | a peer 500 µs | 0.25× |" in text
    assert "| keys | 2 ms | 3× | **0.75×** (0.9999) | 1 ms |" in text
    assert "| 8 | 2.0 / **0.90** / 3.0 |" in text
    lost = races.losses(parts)
    assert [(title, row.work, *row.race) for title in lost for row in lost[title]] == [
        ("Plain", "slower", "a peer", 0.25),
        ("Plain", "larger", "another", 0.5),
        ("Plain", "fewer", "a peer", 0.2),
        ("By peer", "keys", "rough", 0.75),
        ("Grid", "batch 32", "scan", 0.9),
    ]
