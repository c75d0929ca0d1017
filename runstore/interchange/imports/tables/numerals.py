"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from runstore.errors import InvalidError

MISSING = frozenset(["", "-", "--", "na", "n/a", "#n/a", "<na>", "null", "none"])

_WORDS = {"true": True, "false": False}
_SPACES = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")  # between thousands
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+)(?:, \w+=.*)?\)")
_UNMARKED = re.compile(r"[+-]?(\d+(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


def _spelling(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def number(cell: str, decimal: str) -> int | float | None:
    """Parse a cell with this decimal mark, or return None. A whole number stays exact."""
    if decimal == "." and "_" not in cell:
        try:
            return int(cell) if cell.isdecimal() and len(cell) < 20 else float(cell)
        except ValueError:
            pass
    if cell.endswith("%"):  # as a spreadsheet shows a fraction
        shown = number(cell.rstrip("%").rstrip(), decimal)
        return None if shown is None else float(Decimal(repr(+shown)).scaleb(-2))
    text = _tidied(cell)
    if _UNMARKED.fullmatch(text):
        return float(text)
    if decimal == "," and _SPELLINGS[","].fullmatch(text):
        return float(text.replace(".", "").replace(",", "."))
    # A spreadsheet with decimal commas leaves as they were the numbers that it took for text.
    if _SPELLINGS["."].fullmatch(text):
        return float(text.replace(",", ""))
    return _WORDS.get(text.lower())


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return number(cell, ",") is not None


def decimal_mark(rows: Iterable[tuple[int, list[str]]], separator: str) -> str:
    """The decimal mark that the cells show. 1,234 and 1.234 fit both, and show none."""
    shown: dict[str, str] = {}
    doubts: dict[str, str] = {}  # by the mark in the cell
    for line, cells in rows:
        for cell in cells:
            if "," not in cell and ("." not in cell or ("." in shown and separator == ",")):
                continue
            text = _tidied(cell.rstrip("%").rstrip())
            fitting = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]
            if len(fitting) == 1:
                shown.setdefault(fitting[0], f"{cell!r} in line {line}")
            elif fitting:
                doubts.setdefault("," if "," in cell else ".", f"{cell!r} in line {line}")
    advice = "say what the file's decimal mark is, with --decimal . or --decimal ,"
    if len(shown) > 1 and separator == ",":
        raise InvalidError(f"{shown['.']} and {shown[',']} differ: {advice}")
    if len(shown) != 1 and doubts and (shown or "," in doubts or separator == ";"):
        doubt = next(iter(doubts.values()))
        raise InvalidError(f"{doubt} may be a fraction, or over a thousand: {advice}")
    return "," if "," in shown else "."


def _tidied(cell: str) -> str:
    if match := _TENSOR.fullmatch(cell):
        cell = match[1]
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return _SPACES.sub("", cell)
