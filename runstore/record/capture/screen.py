"""What a terminal would be left showing: finished lines, without the redraws of progress bars."""

import re
from dataclasses import dataclass

MAX_LINE = 16_384  # characters
_MAX_ROWS = 64  # that may yet be redrawn

_CONTROL = re.compile(
    r"(\r?\n|\r|\x08|\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\))"
)


@dataclass
class _Row:
    """One line of the screen."""

    text: str = ""
    redrawn: bool = False
    rested: bool = False  # unchanged since the last tick


class Screen:
    """Turns what is written to a terminal into lines.

    Plain lines come out at once. Redrawn ones wait until the cursor has left them for good.
    """

    def __init__(self) -> None:
        self._rows, self._at = [_Row()], 0
        self._returned = False  # the next text replaces the row

    def feed(self, text: str) -> list[str]:
        """Take in text, and return the lines that it finishes."""
        done = []
        for index, piece in enumerate(_CONTROL.split(text)):
            row = self._rows[self._at]
            if index % 2 == 0:
                if piece:
                    row.text, row.rested = piece if self._returned else row.text + piece, False
                    self._returned = False
                    while len(row.text) > MAX_LINE:
                        done.append(row.text[:MAX_LINE])
                        row.text = row.text[MAX_LINE:]
            elif piece[-1] == "\n":
                done += self._next_row(row)
            elif piece == "\r" or piece[-1] == "G":
                row.redrawn = self._returned = True
            elif piece == "\b":
                row.text, row.redrawn = row.text[:-1], True
            elif piece[-1] == "K" and (self._returned or piece[2] == "2"):
                row.text, row.redrawn = "", True
            elif piece[-1] in "AF":
                self._go_up(int(piece[2:-1][:3]) if piece[2:-1].isdigit() else 1)
        return done

    def tick(self) -> list[str]:
        """Return the rows above the cursor that have not changed since the last call."""
        above = self._rows[: self._at]
        count = next((i for i, row in enumerate(above) if not row.rested), len(above))
        for row in above:
            row.rested = True
        return self._take(count)

    def close(self) -> list[str]:
        """Return all the rows that are left."""
        return self._take(len(self._rows))

    def _next_row(self, row: _Row) -> list[str]:
        self._at += 1
        if self._at == len(self._rows):
            self._rows.append(_Row())
        self._returned = bool(self._rows[self._at].text)
        if not row.redrawn and self._at == 1:
            return self._take(1) or [""]
        if not row.redrawn and row.text:
            return self._take(self._at)
        return self._take(max(self._at - _MAX_ROWS, 0))

    def _go_up(self, count: int) -> None:
        count = min(count, _MAX_ROWS)
        missing = max(count - self._at, 0)
        self._rows[:0] = [_Row() for _ in range(missing)]
        self._at, self._returned = self._at + missing - count, True
        for row in self._rows[self._at :]:
            row.redrawn, row.rested = True, False

    def _take(self, count: int) -> list[str]:
        taken, self._rows = self._rows[:count], self._rows[count:] or [_Row()]
        self._at = max(self._at - count, 0)
        return [text for row in taken if (text := row.text.rstrip() if row.redrawn else row.text)]
