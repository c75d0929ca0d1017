"""Telling apart the runs of a table that holds several, and the keys of a column that does."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from runstore.errors import InvalidError, first_lines, suggestion
from runstore.interchange.imports.report import Reading, Restarts
from runstore.interchange.imports.tables.table import AXES, Row, Table, canonical, counters_among
from runstore.interchange.imports.tables.totals import without_totals

# If steps repeat, these columns say why.
_NAMES = ("run", "run_name", "run_id", "name")
_RUNS = (
    *(*_NAMES, "experiment", "exp_name", "model", "model_name", "architecture", "arch"),
    *("method", "algorithm", "trial", "trial_id", "fold", "seed"),
)
_PHASES = ("phase", "split", "mode", "stage", "set", "subset")
_KEYS = ("key", "metric", "metric_name", "tag", "name")  # beside a column `value`
_MANY = 100  # rows that become a run each unasked. More may well be the samples of a data set.
_UNEXPLAINED = 0.1  # the share of repeats that may remain, as resumes leave them


def split(table: Table, restarts: Restarts, reading: Reading) -> list[Table]:
    """The runs in a table. Where its tool writes several into one file, `restarts` is "split"."""
    asked = _present(reading.run_columns, table, reading)
    if not table.rows:
        return [table]
    if table.step is None or _names_each_row(table, asked):
        table = without_totals(table, reading)
    if asked and table.step is None and _tell_apart(asked, table):
        return by_row(table, asked, reading)
    if table.step is None:
        flags = " ".join(f"--run-column {column!r}" for column in _labels(table, asked))
        advice = flags and f", or {flags} makes a run of each"
        reading.note(
            table.file.path,
            f"no column counts whole steps, so rows count from 0; --step names one{advice}",
        )
    if restarts == "split":
        table = _by_key(table, asked, reading)
        table, asked = _of_single_rows(table, asked, reading) or _explained(table, asked, reading)
    pieces = _by_columns(table, asked, reading)
    return [run for piece in pieces for run in _by_restart(piece, restarts, reading)]


def by_row(
    table: Table,
    names: list[str],
    reading: Reading,
    likely_config: Sequence[str] = (),
    details: Sequence[str] = (),
) -> list[Table]:
    """Make a run of each row. Its words are its config, and its numbers are config or results."""
    rest = [column for column in table.columns if column not in (*names, *details)]
    numbers = [c for c in rest if any(type(cell) in (int, float) for cell in table.cells(c))]
    config = _present(reading.config_columns, table, reading) or likely_config
    results = [column for column in numbers if column not in config]
    if numbers and not reading.config_columns:
        reading.note(
            table.file.path,
            f"each row is a run, with the results {_listed(results)} and the rest as its config; "
            "--config-column names the numbers that are config",
        )
    runs: list[Table] = []
    counts = Counter(_name(row, names) for _, row in table.rows)
    for line, row in table.rows:
        name = _name(row, names)
        run = f"{table.run} {name}".strip()
        if counts[name] > 1:
            run += f" {row.get('ID') or row.get('Created') or line}"
        own = [c for c in (*names, *rest) if c in row and canonical(c) != "name"]
        runs.append(
            replace(
                table,
                rows=[(line, {column: row[column] for column in results if column in row})],
                is_summary=True,
                run=run,
                name=name,
                config={column: row[column] for column in own if column not in results},
                details={canonical(column): row[column] for column in details if column in row},
            )
        )
    return runs


def _tell_apart(columns: list[str], table: Table) -> bool:
    """Whether no two rows agree in these columns."""
    return len(_groups(table.rows, columns)) == len(table.rows)


def _names_each_row(table: Table, asked: list[str]) -> list[str]:
    """Those that were asked for, or else a column such as `model`, if no two rows agree in them."""
    known = [[column] for column in table.columns if canonical(column) in _RUNS]
    for columns in [asked] if asked else known:
        if 1 < len(table.cells(columns[0])) == len(table.rows) and _tell_apart(columns, table):
            return columns
    return []


def _of_single_rows(
    table: Table, asked: list[str], reading: Reading
) -> tuple[Table, list[str]] | None:
    """Find the column that names the runs, if each row has one's last or best step."""
    if asked or table.step is None or not (columns := _names_each_row(table, [])):
        return None
    path, (column,) = table.file.path, columns
    rises = table.share_of_rises(table.step)
    # Names that differ only in their numbers may be those of one run's checkpoints.
    stems = {re.sub(r"[-\d.]+", "", str(name)) for name in table.cells(column)}
    if rises > 0.75 and len(stems) <= len(table.rows) / 2:
        return None
    if rises <= 0.75 and len(table.rows) <= _MANY:
        reading.note(path, f"it has a run for each value of {column!r}")
        return table, columns
    advice = f"--run-column {column!r} makes a run of each"
    reading.note(path, f"each row has another {column!r}, and all are one run; {advice}")
    return replace(table, is_in_doubt=True), []


def _labels(table: Table, asked: list[str]) -> list[str]:
    """Columns of names and settings that tell apart the rows of a table with no step, if any."""
    if columns := _names_each_row(table, asked):
        return columns
    others = [c for c in table.columns if c not in (*asked, *table.clock.columns)]
    words = [c for c in others if all(isinstance(cell, str | bool) for cell in table.cells(c))]
    settings = [c for c in others if table.is_whole(c) and _has_few_values(table, c)]
    columns, count = list(asked), len(_groups(table.rows, asked))
    for column in sorted([*words, *settings], key=lambda c: not _has_few_values(table, c)):
        if count < (more := len(_groups(table.rows, [*columns, column]))):
            columns, count = [*columns, column], more
    return columns if count == len(table.rows) and {*columns} & {*asked, *words} else []


def _suspects(table: Table) -> list[str]:
    """The columns of which each would account for the steps that repeat."""
    if table.step is None or (repeats := _repeats(table, [])) < len(table.rows) / 4:
        return []
    others = {table.step, *table.clock.columns, *counters_among(table.columns)}
    few = [c for c in table.columns if c not in others and _has_few_values(table, c)]
    alike = [c for c in few if _start_alike(_groups(table.rows, [c]).values(), table.step)]
    return [column for column in alike if _repeats(table, [column]) <= repeats * _UNEXPLAINED]


def _start_alike(runs: Iterable[list[Row]], step: str) -> bool:
    return len({repr(rows[0][1].get(step)) for rows in runs}) == 1


def _present(wanted: tuple[str, ...], table: Table, reading: Reading) -> list[str]:
    """The columns that a flag names. A file that the user gave must have them."""
    columns = [*table.header, *table.columns]
    by_name = {canonical(column): column for column in columns}
    present = []
    for name in wanted:
        if name in columns or canonical(name) in by_name:
            present.append(name if name in columns else by_name[canonical(name)])
        elif table.file.named:
            raise InvalidError(f"it has no column {name!r}{suggestion(name, columns)}")
    return present


def _by_key(table: Table, asked: list[str], reading: Reading) -> Table:
    """Give each key a column, if one column names the key and another has the value."""
    names = {canonical(column): column for column in table.columns if column not in asked}
    key, value = next((names[name] for name in _KEYS if name in names), None), names.get("value")
    if not (key and value and table.step and len(_groups(table.rows, [key])) > 1):
        return table
    advice = f"--run-column {key!r} makes a run of each instead"
    reading.note(table.file.path, f"it has a key for each value of {key!r}; {advice}")
    rows = [
        (line, without(row, [key, value]) | {str(row.get(key, value)): row.get(value)})
        for line, row in table.rows
    ]
    return replace(table, rows=rows)


def _explained(table: Table, asked: list[str], reading: Reading) -> tuple[Table, list[str]]:
    """Find the columns that account for repeated steps: those of runs, and that of a phase."""
    if not (repeats := _repeats(table, asked)):
        return table, asked
    names = {canonical(column): column for column in table.columns if column not in asked}
    known = [names[name] for name in (*(() if asked else _RUNS), *_PHASES) if name in names]
    known = [column for column in known if _has_few_values(table, column)]
    if not known or (left := _repeats(table, [*asked, *known])) > repeats * _UNEXPLAINED:
        varying = [
            names[n] for n in _RUNS if n in names and len({*map(repr, table.cells(names[n]))}) > 1
        ]
        for column in [] if asked else [*_suspects(table), *varying][:1]:
            reading.note(
                table.file.path,
                f"its steps repeat with other values of {column!r}, and are kept in one run; "
                f"--run-column {column!r} makes a run of each",
            )
            return replace(table, is_in_doubt=True), asked
        return table, asked
    for column in reversed(known):
        fewer = [other for other in known if other != column]
        if fewer and _repeats(table, [*asked, *fewer], known) <= left:
            known = fewer
    runs = [column for column in known if canonical(column) in _RUNS]
    if runs:
        reading.note(table.file.path, f"it has a run for each value of {_listed(runs)}")
    for column in known:
        if column not in runs:
            table = _by_phase(table, column, {*asked, *runs, *reading.config_columns})
    return table, [*asked, *runs]


def _by_phase(table: Table, column: str, shared: set[str]) -> Table:
    shared = {*shared, *table.clock.columns, *counters_among(table.columns), table.step or ""}
    shared |= {name for name in table.columns if canonical(name) in _RUNS}
    rows = [
        (line, prefixed(without(row, [column]), str(row.get(column, "")), shared))
        for line, row in table.rows
    ]
    return replace(table, rows=rows)


def prefixed(row: dict[str, Any], prefix: str, shared: set[str]) -> dict[str, Any]:
    """Put a prefix before the names in a row, but for `shared` ones and those that have it."""
    starts = (f"{prefix}/", f"{prefix}_")
    return {
        name if not prefix or name in shared or name.startswith(starts) else f"{prefix}/{name}": v
        for name, v in row.items()
    }


def _by_columns(table: Table, columns: list[str], reading: Reading) -> list[Table]:
    """Make a run of the rows that agree in these columns. What stays the same is its config."""
    groups = _groups(table.rows, columns)
    settings = [*columns, *_present(reading.config_columns, table, reading)]
    for column in table.columns if columns else ():
        is_text = all(isinstance(cell, str) for cell in table.cells(column))
        if (is_text or canonical(column) in _RUNS) and column not in table.clock.columns:
            if len(_groups(table.rows, [*columns, column])) == len(groups):
                settings.append(column)
    if not settings:
        return [table]
    runs = []
    for rows in groups.values():
        name = _name(rows[0][1], columns)
        for column in settings:
            if len({repr(row[column]) for _, row in rows if column in row}) > 1:
                raise InvalidError(f"{column!r} changes within a run, so it cannot be config")
        runs.append(
            replace(
                table,
                rows=[(line, without(row, settings)) for line, row in rows],
                is_open=table.is_open and rows[-1] is table.rows[-1],
                run=f"{table.run} {name}".strip(),
                name=name if _is_name(columns) else table.name,
                config={c: row[c] for _, row in rows for c in settings if c in row},
            )
        )
    return runs


def _by_restart(table: Table, restarts: Restarts, reading: Reading) -> list[Table]:
    """Deal with steps that start again from the first."""
    step, choice = table.step, reading.restarts or restarts
    if step is None or choice == "keep" or (table.is_in_doubt and not reading.restarts):
        return [table]
    stretches = _stretches(table, step, after_one=choice == "continue")
    if len(stretches) == 1:
        return [table]
    where = f"{step!r} starts again in {table.unit} {stretches[1][0][0]}"
    before, after = stretches[0][0][1], stretches[1][0][1]
    coarser = [c for c in table.columns if c != step and canonical(c) in AXES]
    if not reading.restarts:
        for column in (c for c in coarser if _is_number(before.get(c))):
            if _is_number(after.get(column)) and after[column] > before[column]:
                advice = "--restarts continue counts on"
                reading.note(table.file.path, f"{where}, in another {column!r}; {advice}")
                return [table]
        outcome = {
            "split": f"so it has {len(stretches)} runs; --restarts continue or keep makes one",
            "continue": "and is counted on; --restarts split makes a run of each start",
        }
        reading.note(table.file.path, f"{where}, {outcome[choice]}")
    if choice == "continue":
        return [replace(table, rows=_counted_on(stretches, step))]
    return [
        replace(
            table,
            rows=rows,
            is_open=table.is_open and rows is stretches[-1],
            run=f"{table.run} {number}".strip() if number > 1 else table.run,
        )
        for number, rows in enumerate(stretches, start=1)
    ]


def _stretches(table: Table, step: str, after_one: bool) -> list[list[Row]]:
    """Cut the rows where the first row's step and keys come again.

    The step must have gone up by then, unless a stretch may end `after_one` step.
    """
    stretches: list[list[Row]] = [[]]
    first: dict[str, Any] = {}
    last = 0.0
    for line, row in table.rows:
        if _is_number(row.get(step)):
            # A last line with no end may have the first digits of its step alone.
            is_cut = table.is_open and row is table.rows[-1][1] and table.header[-1:] == (step,)
            if first and row[step] <= first[step] and row.keys() >= first.keys() and not is_cut:
                if after_one or first[step] < last:
                    stretches.append([])
                    first = row
            first, last = first or row, row[step]
        stretches[-1].append((line, row))
    return stretches


def _counted_on(stretches: list[list[Row]], step: str) -> list[Row]:
    rows: list[Row] = []
    offset = 0
    for stretch in stretches:
        steps = [row[step] for _, row in stretch if _is_number(row.get(step))]
        offset += bool(rows) and steps[0] == 0
        for line, row in stretch:
            rows.append(
                (line, row | {step: row[step] + offset} if _is_number(row.get(step)) else row)
            )
        offset += max(steps)
    return rows


def _repeats(table: Table, columns: list[str], ignored: Sequence[str] = ()) -> int:
    """How many rows repeat a key and step of another that agrees with them in `columns`."""
    if table.step is None or len({*map(repr, table.cells(table.step))}) == len(table.rows):
        return 0
    labels = {*columns, *ignored, table.step, *table.clock.columns, *counters_among(table.columns)}
    labels |= {name for name in table.columns if canonical(name) in (*_RUNS, *_PHASES)}
    count = 0
    for rows in _groups(table.rows, [table.step, *columns]).values():
        seen: set[str] = set()
        for _, row in rows if rows[1:] and _is_number(rows[0][1].get(table.step)) else ():
            keys = {name for name, value in row.items() if value is not None} - labels
            count += not seen.isdisjoint(keys)
            seen |= keys
    return count


def _groups(rows: list[Row], columns: list[str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(repr([row[1].get(c) for c in columns]) if columns else "", []).append(row)
    return groups


def _has_few_values(table: Table, column: str) -> bool:
    return 1 < len({*map(repr, table.cells(column))}) <= max(2, len(table.rows) / 1.5)


def _is_name(columns: list[str]) -> bool:
    return len(columns) == 1 and canonical(columns[0]) in _NAMES


def _name(row: dict[str, Any], columns: list[str]) -> str:
    if _is_name(columns):
        return str(row.get(columns[0], ""))
    return ",".join(f"{column}={row.get(column)}" for column in columns)


def without(row: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """A row without these columns."""
    return {name: value for name, value in row.items() if name not in columns}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _listed(columns: list[str]) -> str:
    return ", ".join(first_lines(list(map(repr, columns)), 8)) or "none"
