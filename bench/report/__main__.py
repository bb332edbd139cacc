"""Publishes the last whole run of `python -m bench`.

It keeps the run in bench/results/, and renders from it docs/benchmarks.md, the plots, the README's
figures and the full tables in bench/results/README.md.
"""

from __future__ import annotations

import argparse

from bench.__main__ import PARTS
from bench.report import losses, page, plots
from bench.report.results import BY_HAND, PUBLISHED, RUNS, load


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument(
        "--again", action="store_true", help="render the published run again, and take no new one"
    )
    parser.add_argument(
        "--by-hand",
        nargs="+",
        default=[],
        metavar="NAME",
        help="take these runs in place of a whole one, such as mfec_qbert or beyond_memory",
    )
    options = parser.parse_args()
    if strange := [name for name in options.by_hand if not name.startswith(tuple(page.HAND_RUN))]:
        parser.error(f"{strange[0]} is not run by hand; the parts are only published together")

    # Everything is rendered before anything is written, so that an error changes no file.
    try:
        if options.again or options.by_hand:
            parts = load(PUBLISHED, PARTS)
        else:
            parts = load(RUNS, PARTS)
            page.require_one_machine(parts)
        by_hand = dict(sorted((load(BY_HAND) | load(RUNS, options.by_hand)).items()))
        texts, figures = page.texts(parts, by_hand), plots.figures(parts, by_hand)
    except (LookupError, ValueError) as error:
        parser.error(str(error))
    for folder, results in (PUBLISHED, parts), (BY_HAND, by_hand):
        for name, part in results.items():
            part.save(folder / f"{name}.json")
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    for name, figure in figures.items():
        figure.savefig(page.ROOT / "docs/img" / name, dpi=110)

    print(page.run_in_words(parts), page.targets_met(parts))
    for cause, rows in losses.losses(parts).items():
        if cause.why == losses.UNEXPLAINED:
            print(
                f"No reason in bench/report/losses.py: {cause.pattern}: {rows[0].race.ratio:.2f}×"
            )


if __name__ == "__main__":
    main()
