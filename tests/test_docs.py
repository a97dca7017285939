"""Every link, anchor and source path in the docs leads somewhere."""

import re
from pathlib import Path

import pytest

from tests.doc_examples import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]
PACKAGES = ["server/onward", "scheduler/onward_scheduler", "worker/onward_worker"]
PACKAGES += ["protocol/onward_protocol"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def source_paths(page):
    """The Python files and folders in backticks, and whatever lies in a top-level folder."""
    words = " ".join(re.findall(r"`([^`]+)`", prose(page))).split()
    for word in filter(re.compile(r"[\w.][\w./-]*").fullmatch, words):
        is_in_checkout = "/" in word and (ROOT / Path(word).parts[0]).is_dir()
        if word.endswith((".py", "/")) or (is_in_checkout and not word.startswith(".venv")):
            yield word


@each_page
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_source_paths_exist(page):
    """A path starts at the checkout's root, or at a package's."""
    roots = [ROOT, *(ROOT / package for package in PACKAGES)]
    assert [p for p in source_paths(page) if not any((root / p).exists() for root in roots)] == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) <= {file for file, _ in links(README)}


def test_pages_named_in_the_source_exist():
    folders = [*PACKAGES, "bench", "deploy", "examples"]
    sources = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in sources for name in re.findall(r"docs/\S+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
