"""The manual can be followed: its links lead somewhere, its commands can be typed, and users meet no jargon."""

import re

import pytest
from support import ROOT

FOR_USERS = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("web/docs/*.md")]
PAGES = [*FOR_USERS, ROOT / "CHANGELOG.md", *ROOT.glob("docs/reference/*.md")]


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere_and_commands_have_no_placeholder(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    commands = re.findall(r"^(?: {4})?(?:python|pip|git|shape-cache|curl|comfy)\b.*", text_of(page), re.MULTILINE)
    assert [line for line in commands if re.search(r"<\w.*>|\[[A-Z-]|\$[A-Z]", line)] == []


def test_the_pages_for_users_are_in_plain_words():
    assert sorted(page.stem for page in ROOT.glob("docs/*.md")) == ["not-compiled", "settings", "start", "what-works"]
    for page in FOR_USERS:
        for line in re.sub(r"\]\(.*?\)|`eager`", "", text_of(page)).lower().splitlines():
            assert not re.search(r"bucket|eager|\bregion|\bguard", line), (page.name, line)
            assert "unbacked" not in line or "one build for every batch size" in line, (page.name, line)


def test_the_code_that_the_reference_names_exists():
    text = "".join(map(text_of, ROOT.glob("docs/reference/*.md")))
    files = [
        path.as_posix() for folder in ("shape_cache*", "nodes", "tests") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    assert len(named) > 20
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
