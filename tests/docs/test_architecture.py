"""What the pages for contributors name is in the code. test_pages.py follows their links."""

import re
import tomllib

import pytest

from tests.docs.pages import REPO

ARCHITECTURE = (REPO / "docs/explanation/architecture.md").read_text()
CONTRIBUTING = (REPO / "docs/how-to/development.md").read_text()
CONTRACTS = tomllib.loads((REPO / "pyproject.toml").read_text())["tool"]["importlinter"][
    "contracts"
]
PATH = r"[\w./-]+(?:\.py|\.sql|\.txt|\.toml|/)"
IN_A_STORE = {"index/"}
PAGES = pytest.mark.parametrize(
    "page", [ARCHITECTURE, CONTRIBUTING], ids=["architecture", "contributing"]
)


def located(path):
    """Find a path that is relative to the package, to the repository or, in a table, to query/."""
    places = (folder / path for folder in (REPO / "runstore", REPO, REPO / "runstore/query"))
    return next((place for place in places if place.exists()), None)


@PAGES
def test_every_path_exists(page):
    paths = set(re.findall(rf"`({PATH})`", page)) - IN_A_STORE
    assert len(paths) > 15
    assert [path for path in paths if not located(path)] == []


@PAGES
def test_a_name_is_defined_in_the_module_that_is_given_for_it(page):
    named = re.findall(rf"`(?:\w+\.)?(\w+)`\s+(?:in|from)\s+`({PATH})`", page)
    assert named
    for name, path in named:
        assert re.search(rf"(class|def) {name}\b|^{name}\b", located(path).read_text(), re.M), name


def test_the_folders_inside_the_layers_are_in_the_order_that_is_enforced():
    table = ARCHITECTURE.split("## Inside the layers")[1].split("##")[0]
    shown = {
        f"runstore.{package}": re.findall(r"(?:^|, )`(\w+)`", folders)
        for package, folders in re.findall(r"^\| `(\w+)` \| (.*) \|$", table, re.M)
    }
    enforced = {
        package: [
            name
            for layer in reversed(contract["layers"])
            for name in layer.split(" | ")
            if (REPO / package.replace(".", "/") / name / "__init__.py").exists()
        ]
        for contract in CONTRACTS
        for package in contract.get("containers", ())
        if package != "runstore"
    }
    assert shown == enforced
