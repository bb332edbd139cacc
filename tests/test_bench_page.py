"""The benchmarks' page keeps what was not measured again, and the README and plot follow it."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from bench.harness import Row
from bench.published import lines_of, races_in

pytestmark = pytest.mark.heavy
page, plot = pytest.importorskip("bench.page"), pytest.importorskip("bench.plot")

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/benchmarks.md").read_text("utf-8")


def written(text, folder, **results):
    for name, rows in results.items():
        (folder / f"{name}.json").write_text(json.dumps([asdict(row) for row in rows]))
    return page.refreshed_page(text, folder)


def race(work, ours, peer, ratio, **others):
    return Row("Q*bert", work, ours, peer, f"{ratio}×", "≥ 2×", False, speedup=ratio, **others)


def test_the_readme_quotes_the_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert page.refreshed_readme(readme, PAGE) == readme, "run python -m bench.page"


def test_the_page_names_no_target():
    assert not any("Target" in line.cells for line in lines_of(PAGE))


def test_only_the_lines_that_were_measured_change(tmp_path):
    share = "Ms. Pac-Man, 1,000,000 frames: the memory's share"
    row = Row("Episodic control on Atari", share, "1 s", "wall time 100 s", "1%", "≤ 10%", True)
    after = written(PAGE, tmp_path, mfec=[row])
    pairs = zip(PAGE.splitlines(), after.splitlines(), strict=True)
    assert [new for old, new in pairs if old != new] == [
        f"| {share} | 1 s | wall time 100 s | 1% |"
    ]


def test_losses_are_found_in_every_form_of_table(tmp_path):
    text = written(
        "".join(f"<!-- {name} -->\n<!-- end -->\n" for name in ("plain", "knn", "sweep")),
        tmp_path,
        plain=[
            race("slower", "2 ms", "a peer 500 µs", 0.25),
            race("faster", "2 ms", "a peer 1,000 ms", 500),
            race("an option's cost", "2 ms", "plain 1 ms", 2),
            Row("Q*bert", "larger", "", "one 300 B, another 100 B", "200 B", "", None),
        ],
        knn=[
            race("keys", "2 ms", "exact 6 ms", 3, by_peer=True, floor="1 ms"),
            race("keys", "2 ms", "rough 1.5 ms", 0.75, by_peer=True, floor="1 ms", recall=0.99999),
        ],
        sweep=[race(f"100×8, batch {n}", "", "", r) for n, r in [(1, 2), (32, 0.9), ("1,024", 3)]],
    )
    assert "| keys | 2 ms | 3× | **0.75×** (0.9999) | 1 ms |" in text
    lost = plot.losses([race for line in lines_of(text) for race in races_in(line)])
    assert [(race.section, race.work, race.peer, race.ratio) for race in lost] == [
        ("Q*bert", "slower", "a peer", 0.25),
        ("Q*bert", "larger", "another", 0.5),
        ("Q*bert", "keys", "rough", 0.75),
        ("Q*bert", "100 keys of width 8, batch 32", "the fastest peer", 0.9),
    ]
