"""Programs are written against these names, arguments and flags, so each is kept for good."""

from pathlib import Path

import runstore
from docs import reference

HERE = Path(__file__).parent


def test_the_signatures_and_commands_are_as_pinned():
    """An addition is pinned by `make reference`. Nothing may be removed, renamed or reordered."""
    assert reference.surface() == (HERE / "surface.txt").read_text().splitlines()


def test_the_reference_is_current_and_has_every_name():
    page = (reference.REPO / "docs/api.md").read_text()
    assert page == reference.page(), "run make reference"
    for name in runstore.__all__:
        assert f"runstore.{name}" in page or f"### {name.lower()}\n" in page
