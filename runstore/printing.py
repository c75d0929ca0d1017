"""Printing that never raises, so that a terminal or a pipe cannot stop a training."""

import sys
from contextlib import suppress
from typing import TextIO

CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
CONTROLS |= {ord("\n"): "\\n", ord("\t"): "\\t"}
_DIRECTIONS = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))  # they reorder the rest of a line
CONTROLS |= {code: f"\\u{code:04x}" for code in _DIRECTIONS}


def say(text: str) -> None:
    """Print a line on stdout, or drop it if stdout is closed or broken."""
    _print(text, sys.stdout)


def notify(message: str, sender: str = "runstore") -> None:
    """Print a notice on stderr, or drop it if stderr is closed or broken."""
    _print(f"{sender}: {message}", sys.stderr)


def is_terminal(stream: TextIO | None) -> bool:
    """Whether the stream is open and on a terminal."""
    with suppress(Exception):
        return stream is not None and stream.isatty()
    return False


def inert(text: str) -> str:
    """Spell out control characters, so that logged text cannot drive the terminal."""
    return text.translate(CONTROLS)


def _print(text: str, stream: TextIO | None) -> None:
    """Characters that the stream cannot encode are written as escapes, such as \\u03b1."""
    if stream is None:
        return
    with suppress(Exception):  # the stream may be any object of the script's
        try:
            stream.write(text + "\n")
        except UnicodeEncodeError:
            encoding = getattr(stream, "encoding", None) or "ascii"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
