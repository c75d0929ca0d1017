"""Text files as editors and spreadsheets save them."""

import codecs
import json
import re
from typing import Any

from runstore.errors import InvalidError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_FENCED = re.compile(r"\s*```\w*[ \t]*[\r\n](.*[\r\n])```\s*", re.DOTALL)
# A string, which stays, or else a comment or a comma that nothing follows.
_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|,(?=\s*[\]}])', re.DOTALL)


def decode(content: bytes, encoding: str | None = None, flag: str | None = None) -> str:
    """`encoding` is for a file that does not show its own, and `flag` is how a user gives it."""
    shown = _shown_in(content)
    try:
        try:
            text = content.decode(shown or "utf-8")
        except UnicodeDecodeError:
            if shown or not encoding:
                raise
            text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        advice = f", or name its encoding, as in {flag} cp1252" if flag else ""
        raise InvalidError(
            f"line {line} is not {error.encoding.upper()}: save it as UTF-8{advice}"
        ) from None
    # Copied from a page with its fence. An empty line stands for that, to keep line numbers.
    return "\n" + fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


def decode_start(start: bytes, encoding: str | None = None) -> str:
    """Enough to tell what kind of file it is."""
    try:
        return decode(start, encoding)
    except InvalidError:
        return start.decode(_shown_in(start) or "utf-8", errors="replace")


def from_json(text: str) -> Any:
    """With NaN and Infinity, comments, and commas at the end of lists."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and not text[error.pos :].startswith(("//", "/*")):
            raise
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    return json.loads(text)


def _shown_in(content: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    even, odd = content[0:8:2], content[1:8:2]  # in UTF-16 each ASCII letter has a zero beside it
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    return "utf-16-be" if odd and all(odd) and not any(even) else None
