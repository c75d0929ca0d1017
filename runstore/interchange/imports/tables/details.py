"""What a run has besides its curves: labels, times, an ending, results and files."""

from pathlib import Path
from typing import Any

from runstore.errors import InvalidError
from runstore.events import Described, Ended, Ending
from runstore.interchange.imports.formats import configs
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.source import UNTIMED, Attempt, micros
from runstore.interchange.imports.tables import dates, json_logs
from runstore.interchange.imports.tables.layout import Layout
from runstore.interchange.imports.tables.table import Table
from runstore.values import text_files
from runstore.values.scalars import as_text

# A status that is not here, such as "running", is no recorded end.
_ENDINGS: dict[str, Ending] = {
    "finished": "finished",
    "completed": "finished",
    "failed": "failed",
    "interrupted": "interrupted",
    "killed": "interrupted",
    "timeout": "interrupted",
}


class Details:
    """What the files in a run's folder say of it, by the names in its layout's `labels`."""

    def __init__(self, folder: Path, layout: Layout, tables: list[Table], reading: Reading) -> None:
        self._folder, self._layout, self._reading = folder, layout, reading
        self.config = configs.beside(folder, reading, layout.config)
        self._known: dict[str, Any] = {"config": self.config, "parent": folder.parent.name}
        if isinstance(layout.details, str):
            self._known |= document_at(folder / layout.details, reading)
        elif layout.details:
            with reading.trying(folder):
                self._known |= layout.details(folder, tables)
        summary = document_at(folder / layout.summary, reading) if layout.summary else {}
        self.results = json_logs.with_numbers(summary)
        self.results.pop("step", None)
        if (result := self._get("result", {})) is not None:
            self.results |= result if isinstance(result, dict) else {"result": result}
        self.files = self._files()

    def describe(self, attempt: Attempt, own: dict[str, Any], times: list[int]) -> None:
        """Fill in an attempt. `own` has the details from its tables, and `times` their times."""
        label = {name: self._get(name, own) for name in self._layout.labels}.get
        began, ended, trace = (
            self._time(label("began")),
            self._time(label("ended")),
            label("traceback"),
        )
        if began and not ended:
            ended = began + micros(label("seconds"))
        times = [time for time in (*times, began, ended) if time != UNTIMED] or [attempt.began]
        attempt.began, attempt.files = min(times), self.files
        tags = map(str.strip, (_text(label("tags")) or "").split(","))
        attempt.labels = Described(
            0,
            group=_text(label("group")),
            notes=_text(label("notes")),
            tags=tuple(filter(None, tags)) or None,
        )
        traceback = _text("".join(map(str, trace)) if isinstance(trace, list) else trace)
        error = next(reversed((traceback or "").strip().splitlines()), None)
        ending = _ENDINGS.get(str(label("status") or "finished").strip().lower())
        attempt.ending = Ended(max(times), ending, None, error, traceback) if ending else None

    def _time(self, date: object) -> int:
        if not (time := dates.time_of(date, self._layout.zone, self._reading.dates)) and date:
            advice = "--dates gives the order of day, month and year"
            self._reading.note(self._folder, f"a run's date {date!r} could not be read; {advice}")
        return time

    def _get(self, label: str, own: dict[str, Any]) -> Any:
        value: Any = self._known | own
        for name in self._layout.labels.get(label, "").split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def _files(self) -> dict[str, Path]:
        """A name in the details only picks from the folder's own files, so none leads outside."""
        listed = self._get("files", {}) or ()
        paths = self._layout.paths_in(self._folder) if self._layout.files else []
        by_name = {path.relative_to(self._folder).as_posix(): path for path in paths}
        return {
            name: path
            for name, path in by_name.items()
            if (self._layout.stores(name) or name in listed) and not path.is_symlink()
        }


def document_at(path: Path, reading: Reading) -> dict[str, Any]:
    """The entries of a JSON file. One that cannot be read is reported, and has none."""
    if path.is_file():
        with reading.trying(path):
            refuse_pointer(content := path.read_bytes())
            text = text_files.decode(content, reading.encoding, "--encoding")
            try:
                return dict(configs.unpickled(text_files.from_json(text)))
            except (ValueError, TypeError) as error:
                raise InvalidError(f"it is no JSON object: {error}") from None
    return {}


def _text(value: object) -> str | None:
    return None if value in (None, "") else as_text(str(value))
