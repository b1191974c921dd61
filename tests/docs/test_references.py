"""What the manual points to exists, and its map is of this package."""

import re
import tomllib

import pytest

from tests.docs.pages import PAGES, ROOT, prose

PACKAGE = ROOT / "mamba2_megatron"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def table(page, header):
    """The cells of each row of every table whose first column is `header`."""
    found = re.findall(rf"^\| {header} \|.*\n.*\n((?:\|.*\n)+)", prose(page), re.MULTILINE)
    return [row.split("|")[1:-1] for row in "".join(found).splitlines()]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((.*?\.md)\)", "".join(row[0] for row in table(PAGES[0], "Page")))
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_map_has_every_package_and_top_level_module_and_nothing_else():
    packages = [f"{path.parent.relative_to(PACKAGE)}/" for path in PACKAGE.glob("*/**/__init__.py")]
    modules = [path.name for path in PACKAGE.glob("*.py")]
    rows = table(ROOT / "docs/code.md", "Level")
    assert sorted(name for row in rows for name in names(row[1])) == sorted(packages + modules)
    for _, paths, _, starts in rows:
        for start in names(starts):
            assert (PACKAGE / names(paths)[0] / start).is_file()


def test_the_maps_levels_are_those_that_the_linter_enforces():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"][::-1]
    enforced = {name: i for i, layer in enumerate(layers, 1) for name in layer.split(" | ")}
    mapped = {
        re.sub(r"/|\.py", "", name): int(level)
        for level, paths, *_ in table(ROOT / "docs/code.md", "Level")
        for name in names(paths)
        if level.strip() and not name.startswith("__")
    }
    assert mapped == enforced


def test_each_guarantee_names_a_test_that_exists():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    tests = " ".join(re.findall(r"def (test_\w+)", sources))
    named = [names(test) for _, test in table(ROOT / "docs/guarantees.md", "Guarantee")]
    assert named
    assert all(named)
    assert [name for row in named for name in row if name not in tests] == []
