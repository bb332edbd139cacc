"""MkDocs hooks: links to source files work in the site, and it loads nothing from elsewhere."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()\.\./[^)#\s]+")
REMOTE = re.compile(
    r"<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=[\"']?((?:https?:)?//[^\"' >]+)"
)

log = logging.getLogger("mkdocs.hooks")


def source_of(page: File, link: str) -> Path | None:
    """The source file outside the manual that a link names, relative to the repository."""
    target = (DOCS / page.src_uri).parent.joinpath(link).resolve()
    outside = target.is_file() and not target.is_relative_to(DOCS)
    return target.relative_to(ROOT) if outside and target.suffix in (".py", ".md") else None


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Gives each linked source file a page."""
    pages = files.documentation_pages()
    links = (source_of(page, link) for page in pages for link in LINK.findall(page.content_string))
    for source in sorted(set(filter(None, links))):
        code = (ROOT / source).read_text("utf-8")
        text = f"---\nsearch: {{exclude: true}}\n---\n# `{source}`\n\n````python\n{code}````\n"
        text = code if source.suffix == ".md" else text
        uri, unlisted = f"source/{source}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=text, inclusion=unlisted))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def redirect(link: re.Match[str]) -> str:
        source = source_of(page.file, link[0])
        folder = Path(page.file.src_uri).parent
        return os.path.relpath(f"source/{source}.md", folder) if source else link[0]

    return LINK.sub(redirect, markdown)


def on_post_page(html: str, page: Page, **_: object) -> None:
    for address in REMOTE.findall(html):
        log.warning("%s would load %s from the internet", page.file.src_uri, address)
