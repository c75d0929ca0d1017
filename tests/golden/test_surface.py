"""Programs are written against these names, arguments and flags, so each is kept for good."""

from pathlib import Path

import runstore
from docs import generate

HERE = Path(__file__).parent


def test_the_signatures_and_commands_are_as_pinned():
    """An addition is pinned by `make reference`. Nothing may be removed, renamed or reordered."""
    assert generate.surface() == (HERE / "surface.txt").read_text().splitlines()


def test_the_reference_is_current_and_has_every_name():
    page = (generate.REPO / "docs/reference/api.md").read_text()
    assert page == generate.page(), "run make reference"
    for name in runstore.__all__:
        assert f"runstore.{name}" in page or f"### {name.lower()}\n" in page
