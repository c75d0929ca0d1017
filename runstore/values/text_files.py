"""Text files as editors and spreadsheets save them."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from runstore.errors import InvalidError

_FENCED = re.compile(r"\s*```\w*[ \t]*[\r\n](.*[\r\n])```\s*", re.DOTALL)


def decode(content: bytes, encoding: str | None = None, flag: str | None = None) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32.

    `encoding` is the user's, for a file that is none of those, and `flag` is how a user gives it.
    """
    unicode = _unicode_of(content)
    for name in (unicode, encoding) if encoding and unicode == "utf-8" else (unicode,):
        try:
            text = content.decode(name)
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            problem = f"line {line} is not {error.encoding.upper()}: save it as UTF-8"
        else:
            # Copied from a page with its fence. An empty line in its place keeps the line numbers.
            return "\n" + fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    raise InvalidError(problem + (f", or name its encoding, as in {flag} cp1252" if flag else ""))


def decode_start(start: bytes, encoding: str | None = None) -> str:
    """The first bytes of a file as text, well enough to tell what kind of file it is."""
    try:
        return decode(start, encoding)
    except InvalidError:
        return start.decode(_unicode_of(start), errors="replace")


def from_json(text: str) -> Any:
    """Parse JSON that may have NaN, Infinity, comments and trailing commas, or raise ValueError."""
    try:
        return _json_parser()(text)
    except SyntaxError as error:
        raise ValueError(str(error).replace("<string>, ", "")) from None


def _unicode_of(content: bytes) -> str:
    # A log that was truncated while it was open starts with zeros, which are no sign of UTF-32.
    return json.detect_encoding(content[:4].removeprefix(bytes(4)))


@cache
def _json_parser() -> Callable[[str], Any]:
    from jsonyx import Decoder, allow

    extras = allow.COMMENTS | allow.NAN_AND_INFINITY | allow.SURROGATES | allow.TRAILING_COMMA
    return Decoder(allow=extras).loads
