"""What an import is asked, and what it has to tell."""

import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runstore.errors import Error, InvalidError, counted

# What content that breaks its format's rules can raise in a reader.
MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    EOFError,
    struct.error,
)

Restarts = Literal["split", "continue", "keep"]
Dates = Literal["dmy", "mdy", "ymd"]

_MAX_FAILURES = 10  # that are listed for one file
_LFS = b"version https://git-lfs"


@dataclass
class Report:
    """What `Store.import_` did.

    `runs` has the ids of the runs that were made or added to, and `unchanged` of those that were
    up to date. `points` counts the records added. `notes` tell what was passed over or assumed.
    `failures` name each file that could not be read in full, and why. After a `dry_run` they tell
    what an import would do, and `names` and `keys` have those of each of `runs`.
    """

    runs: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    points: int = 0
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    dry_run: bool = False
    names: dict[str, str | None] = field(default_factory=dict)
    keys: dict[str, list[str]] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"note: {note}" for note in self.notes]
        lines += [f"failed: {failure}" for failure in self.failures]
        return "\n".join([*lines, *plan(self), summary(self)])


def plan(report: Report) -> list[str]:
    """Two lines for each run of a dry run: its id and name, and its keys."""
    lines = []
    for run_id, keys in report.keys.items():
        name = report.names[run_id]
        lines += [f"{run_id} ({name})" if name else run_id, f"  {', '.join(keys) or 'no keys'}"]
    return lines


def summary(report: Report) -> str:
    """The report's totals in one line."""
    verb = "Would import" if report.dry_run else "Imported"
    text = f"{verb} {counted(report.points, 'point')} into {counted(len(report.runs), 'run')}."
    if report.unchanged:
        text += f" Already up to date: {counted(len(report.unchanged), 'run')}."
    if report.failures:
        text += f" {counted(len(report.failures), 'failure')}."
    return text


@dataclass
class Reading:
    """One import's options, which say how to read ambiguous files, and its report so far."""

    step: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    dates: Dates | None = None
    run_columns: tuple[str, ...] = ()
    config_columns: tuple[str, ...] = ()
    restarts: Restarts | None = None
    report: Report = field(default_factory=Report)
    _failures: Counter[Path] = field(default_factory=Counter)

    def note(self, path: Path, message: str) -> None:
        """Report something that was passed over or assumed."""
        self.report.notes.append(_about(path, message))

    def fail(self, path: Path, message: str) -> None:
        """Report that a file could not be read in full. Only its first failures are listed."""
        self._failures[path] += 1
        if self._failures[path] <= _MAX_FAILURES:
            self.report.failures.append(_about(path, message))
        elif self._failures[path] == _MAX_FAILURES + 1:
            self.report.failures.append(_about(path, "there are more, which are not listed"))

    @contextmanager
    def trying(self, path: Path) -> Iterator[None]:
        """Report a failure and go on, so that one bad file does not stop the others."""
        try:
            yield
        except Error as error:
            self.fail(path, str(error).removeprefix(f"cannot read {path}: "))
        except OSError as error:
            self.fail(Path(error.filename or path), error.strerror or str(error))
        except MALFORMED as error:
            self.fail(path, f"it does not follow its format ({type(error).__name__}: {error})")


def refuse_pointer(start: bytes) -> None:
    """Raise if a file with this start is a Git LFS pointer."""
    if start.startswith(_LFS):
        raise InvalidError("it is a Git LFS pointer, not the file: run `git lfs pull`")


def _about(path: Path, message: str) -> str:
    return message if message.startswith(str(path)) else f"{path}: {message}"
