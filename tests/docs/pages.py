"""The code in the manual, and the means to run it as it stands there."""

import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from typer.testing import CliRunner

from runstore.cli.commands import app

REPO = Path(__file__).parents[2]
BUCKET = "s3://lab/runs"
# The lines of shell that no test runs as they stand, by a word or two of theirs.
NOT_RUN = {
    "pip install": "It needs a registry. tests/system/test_installs.py installs the package.",
    "make": "It sets up an environment, and runs these very tests.",
    "ssh": "It needs another machine.",
    "duckdb -init": "It needs DuckDB's shell. tests/query/test_engines.py loads the same file.",
    "--notify": "It sends. tests/system/test_notify.py sends to servers on loopback.",
    "--to wandb": "It uploads. tests/system/test_tracker_exports.py has the client work offline.",
}


class Piece(NamedTuple):
    """A block of code, or one line of shell."""

    page: str
    heading: str
    line: int
    language: str
    code: str

    @property
    def words(self):
        return shlex.split(self.code, comments=True)

    @property
    def is_excused(self):
        return self.language == "sh" and any(self.has(name) for name in NOT_RUN)

    def has(self, phrase):
        return f" {phrase} " in f" {' '.join(self.words)} "


@cache
def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def pieces(page):
    heading = ""
    for before, token in pairwise([None, *tokens(REPO / page)]):
        if before and before.type == "heading_open":
            heading = token.content
        elif token.type == "fence" and token.info == "sh":
            for line, code in enumerate(token.content.splitlines(), start=token.map[0] + 2):
                if (piece := Piece(page, heading, line, "sh", code)).words:
                    yield piece
        elif token.type in ("fence", "code_block") and token.info != "text":
            yield Piece(page, heading, token.map[0] + 2, token.info, token.content)


def to_run(page, *headings):
    """What stands under the headings, or on the whole page."""
    under = [piece for piece in pieces(page) if not headings or piece.heading in headings]
    return [piece for piece in under if not piece.is_excused]


@contextmanager
def reading(page, *headings, bucket=None):
    """Gives a `Reader`, and fails unless all of its code has been run.

    test_pages.py looks for these calls, so give the page and the headings as literals.
    """
    reader = Reader(to_run(page, *headings), bucket)
    assert reader.left, f"{page} has no code under {headings}"
    yield reader
    assert reader.left == [], "this code was not run"


class Reader:
    """Takes the pieces in the order of the page. Blocks share their variables, in `scope`."""

    def __init__(self, left, bucket):
        self.left, self.scope, self._bucket = left, {}, bucket

    def take(self, language):
        assert self.left, "the page has less code than this test runs"
        assert self.left[0].language == language
        return self.left.pop(0)

    def python(self, **given):
        """Run the next block, with what it takes for granted. Returns the variables."""
        piece = self.take("python")
        source = "\n" * (piece.line - 1) + self._at_home(piece.code)
        self.scope.update(given)
        exec(compile(source, REPO / piece.page, "exec"), self.scope)
        return self.scope

    def command(self, code=0):
        """Run the next line in this process. Returns what it prints."""
        result = CliRunner().invoke(app, self._arguments(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stdout

    @contextmanager
    def process(self, *more):
        """Start the next line, and press Ctrl-C at the end if it is still going."""
        command = [sys.executable, "-m", "runstore", *self._arguments(), *more]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:  # a job in the background ignores Ctrl-C
                    process.kill()

    def _arguments(self):
        program, *arguments = self.take("sh").words
        assert program == "runstore"
        return [self._at_home(word) for word in arguments]

    def _at_home(self, code):
        assert "s3://" not in code.replace(BUCKET, "" if self._bucket else BUCKET), "no such bucket"
        return code.replace(BUCKET, str(self._bucket))
