"""What holds for every page: its code has a test, its commands exist, and its links lead on."""

import ast
import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
import typer

from runstore.cli.commands import app
from tests.docs.pages import NOT_RUN, REPO, pieces, to_run, tokens

COMMAND = typer.main.get_command(app)
FILES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/**/*.md"), *REPO.glob("schemas/*.md")])
MANUAL = [path.relative_to(REPO).as_posix() for path in FILES if path.parent != REPO / "schemas"]
PIECES = [piece for page in MANUAL for piece in pieces(page)]


def read_by_tests():
    for path in REPO.glob("tests/**/test_*.py"):
        if "reading(" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "reading":
                    yield from to_run(*map(ast.literal_eval, node.args))


def spans(path, kind):
    return [part for token in tokens(path) for part in token.children or () if part.type == kind]


def anchors(path):
    """As GitHub makes them."""
    seen = Counter()
    for before, token in pairwise(tokens(path)):
        if before.type == "heading_open":
            title = "".join(part.content for part in token.children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def command_of(words):
    command = COMMAND
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def test_all_code_is_run_by_a_test_or_has_a_reason_not_to_be():
    read = set(read_by_tests())
    missed = [
        f"{piece.page}:{piece.line}, under {piece.heading!r}"
        for piece in PIECES
        if not (piece in read or piece.is_excused)
        and (piece.page, piece.language)
        != ("docs/how-to/cookbook.md", "sql")  # see test_cookbook.py
    ]
    assert missed == [], "run it with `reading`, or give the reason in NOT_RUN"


@pytest.mark.parametrize("phrase", NOT_RUN)
def test_no_reason_outlives_its_line(phrase):
    assert any(piece.language == "sh" and piece.has(phrase) for piece in PIECES)


def test_every_command_line_parses_also_those_that_are_not_run():
    lines = [piece.words for piece in PIECES if piece.language == "sh"]
    for words in [words for words in lines if words[0] == "runstore"]:
        command, arguments = command_of(words[1:])
        command.make_context(shown := " ".join(words), arguments)
        assert not hasattr(command, "commands"), shown


@pytest.mark.parametrize("page", MANUAL)
def test_the_commands_and_flags_that_the_prose_names_exist(page):
    for span in spans(REPO / page, "code_inline"):
        if re.match(r"runstore [a-z]", span.content):
            command, words = command_of(span.content.split()[1:])
            flags = {flag for parameter in command.params for flag in parameter.opts}
            assert {word for word in words if word.startswith("--")} <= {"--help", *flags}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.relative_to(REPO).as_posix())
def test_every_relative_link_and_anchor_resolves(path):
    targets = [link.attrs["href"] for link in spans(path, "link_open")]
    targets += [image.attrs["src"] for image in spans(path, "image")]
    broken = []
    for target in targets:
        if not (url := urlsplit(target)).scheme:
            file = (path.parent / unquote(url.path)).resolve() if url.path else path
            is_there = file.exists() and file.is_relative_to(REPO.resolve())
            if not is_there or (url.fragment and unquote(url.fragment) not in anchors(file)):
                broken.append(target)
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {link.attrs["href"].split("#")[0] for link in spans(REPO / "README.md", "link_open")}
    assert {page for page in MANUAL if page.startswith("docs/")} <= linked
