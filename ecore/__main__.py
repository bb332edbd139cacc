"""Describes this installation of ecore, checks a kNN backend, or describes a saved file."""

from __future__ import annotations

import argparse
import ast
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import ecore
from ecore._core import runtime
from ecore._info import describe
from ecore.backends import _registry, _routed


def _show_installation() -> None:
    print(f"ecore {ecore.__version__}")
    print(f"SIMD level: {runtime.simd_level()} (this CPU has {', '.join(runtime.simd_levels())})")
    print(f"threads: {ecore.get_num_threads()}")
    print("backends:")
    for name in _registry.registered():
        problem = _registry.why_unusable(name)
        if problem:
            status = "not usable: " + problem.partition(" is unusable: ")[2]
        else:
            status = "usable" if _registry.resolve(name).exact else "usable (approximate)"
        _show(f"  {name:<10} ", status)
    chosen = _registry.choose()[0]
    print(f'"auto" chooses: {chosen}')
    alone = f"every call goes to {chosen}"
    _show("routing: ", _routed.describe() if _registry.auto_routes() else alone)


def _show(head: str, text: str) -> None:
    indents: dict[str, Any] = {"initial_indent": head, "subsequent_indent": " " * len(head)}
    print(textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False, **indents))


def _check(name: str, options: dict[str, Any]) -> None:
    from ecore.testing import check_backend

    if name == "auto":
        name, reason = _registry.choose()
        print(f'"auto" chooses {name}: {reason}', flush=True)
    recall = check_backend(name, **options)
    print(f"{name} passed every rule (recall {recall:.3f} under churn)")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ecore", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    check = commands.add_parser("check", help="run the conformance suite on a backend")
    check.add_argument("backend", nargs="?", default="auto", help="its name (default: auto)")
    check.add_argument(
        "-o",
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the backend, such as device=1",
    )
    info = commands.add_parser("info", help="describe a file or a checkpoint without loading it")
    info.add_argument("path", help="a saved file, or a checkpoint's folder")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = _parser().parse_args(arguments)
    try:
        if options.command == "check":
            _check(options.backend, dict(options.option))
        elif options.command == "info":
            print(describe(options.path))
        else:
            _show_installation()
    except (AssertionError, OSError, TypeError, ValueError, ecore.BackendUnavailableError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
