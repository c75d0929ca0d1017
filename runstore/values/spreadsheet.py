"""Text as a field of a CSV file, which a spreadsheet must not take for a formula."""

import re

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some spreadsheets split at a semicolon or a tab


def guarded(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def quoted(text: str) -> str:
    """Quote a field if it needs that. The csv module would look only for its own delimiter."""
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text
