"""The Markdown pages lead somewhere, and so does whatever names one."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The headings' ids, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def resolves(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in index.parent.glob("*.md")} - set(links(index)) == {index.name}


def test_every_page_that_the_source_names_exists():
    folders = [path.parent.name for path in ROOT.glob("*/CMakeLists.txt")]
    search = ["grep", "-rohIE", r"docs/[a-z-]+\.md(#[a-z0-9-]+)?", "deploy", "helm", "scripts"]
    names = set(subprocess.check_output([*search, *folders], cwd=ROOT, text=True).split())
    assert [name for name in sorted(names) if not resolves(name, ROOT / "README.md")] == []
