"""Renders docs/benchmarks.md, its plots and the README's figures from bench/results/.

Each NAME's last run first replaces that part's file in bench/results/.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from bench.report import page, plots
from bench.report.results import PUBLISHED, RUNS, Results, published

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part whose last run to keep")
    names = parser.parse_args().names
    texts = {
        path: path.read_text("utf-8") for path in (ROOT / "docs/benchmarks.md", ROOT / "README.md")
    }
    shown = page.shown_parts(texts[ROOT / "docs/benchmarks.md"])
    for name in names:
        if name not in shown:
            parser.error(f"add `<!-- {name} -->` and `<!-- end -->` to docs/benchmarks.md first")
        if not (RUNS / f"{name}.json").exists():
            parser.error(f"{RUNS} has no finished run of {name}: run it, without --quick")

    # Everything is rendered before anything is written, so that an error changes no file.
    parts = published() | {name: Results.load(RUNS / f"{name}.json") for name in names}
    try:
        texts = {path: page.rendered(text, parts) for path, text in texts.items()}
    except LookupError as error:
        parser.error(str(error))
    for name in names:
        parts[name].save(PUBLISHED / f"{name}.json")
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    plots.draw_all({name: parts[name] for name in shown}, ROOT / "docs/img")


if __name__ == "__main__":
    main()
