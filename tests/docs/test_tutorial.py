"""The tutorial, followed as a newcomer would: in an empty folder, with a process for each line."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import REPO, reading, tokens
from tests.docs.test_reading import runs_on_dashboard

LOOP = "# The loop\n"
PROGRAMS = {"python": [sys.executable], "runstore": [sys.executable, "-m", "runstore"]}


def run_line(page, code=0):
    """Run the next line of shell, and return what it prints."""
    program, *arguments = page.take("sh").words
    ended = subprocess.run([*PROGRAMS[program], *arguments], capture_output=True, text=True)
    assert ended.returncode == code, ended.stderr
    assert "Warning" not in ended.stderr
    return ended.stdout


def replace_the_loop(page):
    above, _ = Path("train.py").read_text().split(LOOP)
    Path("train.py").write_text(above + page.take("python").code)


def words(output):
    """Split an output into words, of which a decimal may differ in its last digit."""
    return [
        pytest.approx(float(word), abs=0.0015) if re.fullmatch(r"0\.\d{3}", word) else word
        for word in output.split()
    ]


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(monkeypatch):
    monkeypatch.delenv("RUNSTORE_DIR")
    printed = []
    with reading("docs/tutorial.md") as page:
        Path("train.py").write_text(page.take("python").code)
        printed.append(run_line(page))
        for _ in ("with logging", "with checkpoints"):
            replace_the_loop(page)
            printed.append(run_line(page) + run_line(page))
        printed.append(run_line(page, code=-signal.SIGKILL) + run_line(page))
        printed.append(run_line(page))
        Path("compare.py").write_text(page.take("python").code)
        printed += [run_line(page) for _ in range(3)]
        listed = runs_on_dashboard(page)
    shown = [token.content for token in tokens(REPO / "docs/tutorial.md") if token.info == "text"]
    assert list(map(words, printed)) == list(map(words, shown))
    assert all(run_id in listed for run_id in ("slow", "unbroken", "killed"))
    assert Path("runstore-data/runstore.json").exists()
