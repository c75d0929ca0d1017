import re
from pathlib import Path

REPO = Path(__file__).parents[2]


def test_the_tests_that_the_page_names_exist():
    named = set(re.findall(r"`(test_\w+)`", (REPO / "docs/explanation/durability.md").read_text()))
    sources = "".join(path.read_text() for path in REPO.glob("tests/**/test_*.py"))
    assert len(named) > 30
    assert named - set(re.findall(r"def (test_\w+)\(", sources)) == set()
