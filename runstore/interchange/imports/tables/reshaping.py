"""What some layouts do to their tables, to give each step a row and each key a column."""

import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError
from runstore.interchange.imports.formats.configs import unpickled
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.tables import splitting
from runstore.interchange.imports.tables.details import document_at
from runstore.interchange.imports.tables.json_logs import with_numbers
from runstore.interchange.imports.tables.table import ROWS, Row, Table, axis_among, canonical
from runstore.interchange.imports.tables.totals import without_totals

_CURVE = re.compile(r"(?P<run>.+) - (?P<key>.+?)(?:__(?P<bound>MIN|MAX))?", re.IGNORECASE)
_QUOTED = re.compile(r'("([^"]|"")*"[,;\t]?)+')
# The columns that W&B's table of runs has besides configs and results.
_ABOUT_A_RUN = (
    *("state", "notes", "user", "tags", "created", "runtime", "sweep", "id", "group", "job_type"),
    *("end_time", "updated", "hostname", "description", "commit", "github", "agent"),
    *("gpu_count", "gpu_type"),
)
_START = re.compile(r'"t_start"+: *([\d.]+)')
_SERIES = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{\s*"(steps|timestamps|values)"\s*:\s*\[')
_INFO, _STEPS = "info.json", "_T"  # where PyMARL has Sacred keep `KEY`, with its steps in `KEY_T`
_FAILURE = re.compile(r"^Failure # \d+ \(occurred at (\S+)\)\n", re.MULTILINE)


def has_series(head: Table) -> bool:
    """Whether a document has lists of steps and values for each key, as Sacred's has."""
    if head.file.path.name == _INFO:
        return any(name + _STEPS in head.header for name in head.header)
    if head.start.strip() == "{}":
        return head.file.path.with_name("run.json").is_file()
    return bool(_SERIES.match(head.start))


def by_series(tables: list[Table], reading: Reading) -> list[Table]:
    """Make a table of each key's steps, values and times."""
    result = []
    has_metrics = any(table.columns for table in tables)  # which the info would only repeat
    for table in tables:
        result.append(replace(table, rows=[]))  # so that a run with no metric is one too
        by_key = table.rows[0][1] if table.rows else {}
        if table.file.path.name == _INFO and not has_metrics:
            info = document_at(table.file.path, reading)
            by_key = {
                key: {"steps": steps, "values": values}
                for key, values in info.items()
                if isinstance(values, list) and isinstance(steps := info.get(key + _STEPS), list)
            }
        for key, series in by_key.items():
            steps, values = unpickled(series["steps"]), unpickled(series["values"])
            times = series.get("timestamps") or [None] * len(steps)
            if not len(steps) == len(values) == len(times):
                raise InvalidError(f"the steps, values and times of {key!r} differ in number")
            rows = [
                (n, with_numbers({"_step": step, "_timestamp": time, key: value}))
                for n, (step, time, value) in enumerate(zip(steps, times, values, strict=True), 1)
            ]
            result.append(replace(table, rows=rows, stream=f"key {key}", step="_step"))
    return result


def by_episode(tables: list[Table], reading: Reading) -> list[Table]:
    """Merge the episodes of a `Monitor` for each environment. Their lengths add up to the step."""
    monitors = [table for table in tables if table.stream != ROWS]
    episodes: list[Row] = []
    for table in monitors:
        began = float(found[1]) if (found := _START.search(table.start)) else 0.0
        for line, row in table.rows:
            values = {f"monitor/{n.lower() if len(n) == 1 else n}": v for n, v in row.items()}
            seconds, length = values.pop("monitor/t", None), values.get("monitor/l")
            if isinstance(seconds, int | float) and isinstance(length, int | float):
                episodes.append((line, values | {"timestamp": began + seconds}))
            else:
                reading.fail(table.file.path, f"line {line} lacks a number for 'l' or 't'")
    episodes.sort(key=lambda episode: episode[1]["timestamp"])
    steps = accumulate(row["monitor/l"] for _, row in episodes)
    rows = [(n, row | {"step": step}) for (n, row), step in zip(episodes, steps, strict=True)]
    merged = [replace(table, rows=rows, stream="monitor", step="step") for table in monitors[:1]]
    return [table for table in tables if table.stream == ROWS] + merged


def with_seconds(tables: list[Table], reading: Reading) -> list[Table]:
    """Turn each duration such as 1:02:03 in the column `time` into seconds."""

    def converted(name: str, cell: Any) -> Any:
        if canonical(name) != "time" or not re.fullmatch(r"\d+(:\d\d){1,2}", str(cell)):
            return cell
        return sum(int(part) * 60**n for n, part in enumerate(reversed(cell.split(":"))))

    return [
        replace(t, rows=[(n, {c: converted(c, v) for c, v in row.items()}) for n, row in t.rows])
        for t in tables
    ]


def with_validation_times(tables: list[Table], reading: Reading) -> list[Table]:
    """Keep mmengine's times of validation off the curves of training, whose keys they share."""
    times = {"time", "data_time"}

    def renamed(row: dict[str, Any]) -> dict[str, Any]:
        is_validation = times <= row.keys() and not {"loss", "lr"} & row.keys()
        return splitting.prefixed(row, "val", row.keys() - times) if is_validation else row

    return [replace(t, rows=[(n, renamed(row)) for n, row in t.rows]) for t in tables]


def last_failure(folder: Path, tables: list[Table]) -> dict[str, Any]:
    """The error that ended a trial of Ray Tune. One that it was restarted after does not count."""
    if not (path := folder / "error.txt").is_file():
        return {}
    *before, traceback = _FAILURE.split(path.read_text("utf-8", errors="replace"))
    dates = [str(date) for table in tables for date in table.cells("date")]
    if before and max(dates, default="") > before[-1]:  # both are spelled 2024-05-01_09-00-00
        return {}
    return {"status": "failed", "traceback": traceback}


def is_from_wandb(head: Table) -> bool:
    """Whether a table is the export of one of W&B's charts, or of its table of runs."""
    return _is_chart(head) or _is_runs(head)


def by_wandb_run(tables: list[Table], reading: Reading) -> list[Table]:
    """Make a table of each run's curves, and one of its config and results."""
    result = []
    for table in tables:
        if _is_chart(table):
            result += _curves(table, reading)
        elif table.rows:
            name = next(column for column in table.header if column.lower() == "name")
            details = [column for column in table.header if canonical(column) in _ABOUT_A_RUN]
            own = [column for column in table.header if column not in (name, *details)]
            # W&B lists the config by the alphabet, and then the results.
            turns = [n for n in range(1, len(own)) if own[n].lower() < own[n - 1].lower()]
            config = own[: max(turns, default=0)]
            # A list of names that W&B may not have written joins no other file's runs.
            table = replace(table, run="" if _is_surely_runs(table) else table.file.label)
            result += splitting.by_row(
                without_totals(table, reading), [name], reading, config, details
            )
    return result


def _is_chart(table: Table) -> bool:
    curves = list(filter(None, map(_CURVE.fullmatch, table.header)))
    is_export = table.file.path.name.startswith("wandb_export")
    is_all_curves = len(curves) >= max(1, len(table.header) - 1)
    return any(curve["bound"] for curve in curves) or (is_export and is_all_curves)


def _is_runs(table: Table) -> bool:
    if "name" in map(str.lower, table.header) and _is_surely_runs(table):
        return True
    if not table.columns or table.columns[0].lower() != "name":
        return False
    # With those columns hidden it may be any list of names, but W&B puts each cell in quotes.
    is_quoted = all(map(_QUOTED.fullmatch, table.start.splitlines()[:2]))
    names = list(map(str, table.cells(table.columns[0])))
    if len({*names}) < len(names) or "value" in map(str.lower, table.columns):
        return False
    return (
        is_quoted and len(names) > 1 if axis_among(table.columns) else is_quoted or table.file.named
    )


def _is_surely_runs(table: Table) -> bool:
    marks = {*map(canonical, table.header)} & {"state", "created", "runtime", "sweep"}
    return len(marks) > 1 or table.file.path.name.startswith("wandb_export")


def _curves(table: Table, reading: Reading) -> list[Table]:
    """A table for each curve of a chart. The bounds are kept only where they are not the curve."""
    curves = {column: found for column in table.header if (found := _CURVE.fullmatch(column))}
    others = [column for column in table.header if column not in curves]
    x = axis_among(others, reading.step) or next(iter(others), None)
    for column in (column for column in others if column != x):
        reading.note(table.file.path, f"{column!r} is left out, since its name has no run's in it")
    result = []
    for column, curve in curves.items():
        run, key, own_step = curve["run"], curve["key"], f"{curve['run']} - _step"
        if key == "_step":
            continue
        if curve["bound"]:
            if all(row.get(column) == row.get(f"{run} - {key}") for _, row in table.rows):
                continue
            key += f"/{curve['bound'].lower()}"
        # Against a time, each run has a column with its own steps.
        is_timed = x is None or "time" in x.lower().split() or not table.is_whole(x)
        step = own_step if is_timed and own_step in curves else x or ""
        axis = "_step" if table.is_whole(step) else step  # or else it is a key, and rows count
        rows = [
            (line, {axis: row.get(step), key: row[column]})
            for line, row in table.rows
            if column in row
        ]
        curve_table = replace(table, rows=rows, is_open=False, run=run, name=run, stream=key)
        result.append(replace(curve_table, step="_step" if axis == "_step" else None))
    return result
