"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

pytestmark = pytest.mark.heavy


def cases(pages):
    return [
        pytest.param(page, id=page.stem, marks=[pytest.mark.ray] * (page.name == "ray.md"))
        for page in pages
    ]


def script(name, *arguments):
    command = [sys.executable, ROOT / "scripts" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", cases(p for p in PAGES if "```python" in p.read_text("utf-8")))
def test_code_blocks_run(page):
    script("run_docs.py", page)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if target.parent.name == "api":
                anchor = ""  # These come from docstrings, so `make docs` checks them.
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_index_links_to_every_page():
    docs = ROOT / "docs"
    linked = re.findall(r"\]\(([^)#]*)", (docs / "index.md").read_text("utf-8"))
    pages = {page.relative_to(docs).as_posix() for page in PAGES[1:] if page.parent.name != "api"}
    assert pages - set(linked) == {"index.md"}
