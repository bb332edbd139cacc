"""Runs a Markdown page's Python blocks in order, in one namespace and in a temporary folder."""

from __future__ import annotations

import os
import re
import runpy
import sys
import tempfile
from pathlib import Path


def code_of(page: Path) -> str:
    """The page with all but its Python blanked out, so that tracebacks give the page's lines."""
    pieces = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    return "".join(text if i % 2 else "\n" * text.count("\n") for i, text in enumerate(pieces))


def main(page: Path) -> None:
    code = code_of(page)
    if not code.strip():
        sys.exit(f"{page} has no Python blocks")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        script = Path(folder, f"{page.stem}_page.py")
        script.write_text(code, encoding="utf-8")
        runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
