"""Making runs of the tables that belong together, as their layout says."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runstore import events
from runstore.errors import InvalidError
from runstore.interchange.imports.formats import configs
from runstore.interchange.imports.formats import rows as rows_
from runstore.interchange.imports.report import MALFORMED, Reading
from runstore.interchange.imports.source import (
    UNTIMED,
    Attempt,
    Item,
    Source,
    id_of,
    modified,
    numbers_in,
)
from runstore.interchange.imports.tables import dates, records, splitting
from runstore.interchange.imports.tables.details import Details
from runstore.interchange.imports.tables.layout import Layout
from runstore.interchange.imports.tables.table import ROWS, Table, name_of
from runstore.storage.blobs import digest_of
from runstore.values.config.plain import merged
from runstore.values.scalars import as_text

_RESULTS = "results"  # the stream of what has no curve. All of it may change.


@dataclass
class _Run:
    """The tables of one run, and their records by stream."""

    tables: list[Table] = field(default_factory=list)
    streams: dict[str, list[Item]] = field(default_factory=dict)
    stable: dict[str, int] = field(default_factory=dict)


def tables_of(folder: Path, layout: Layout, read: list[Table], reading: Reading) -> list[Table]:
    """Shape the tables that were read, so that each is one stream of one run."""
    shaped = []
    for table in layout.reshape([_placed(t, folder, layout) for t in read], reading):
        with reading.trying(table.file.path):
            shaped += _shaped(table, folder, layout, reading)
    return shaped


def sources_of(
    folder: Path, layout: Layout, tables: list[Table], details: Details, reading: Reading
) -> list[Source]:
    """Join shaped tables into runs."""
    runs: dict[tuple[str, int], _Run] = {}
    for table in tables:
        with reading.trying(table.file.path):
            _add(runs, table, reading)
    sources = []
    for run in runs.values():
        with reading.trying(run.tables[0].file.path):
            sources.append(_source(folder, layout, run, details))
    return sources


def whole(table: Table, reading: Reading, label: str | None = None) -> Source:
    """Make one run of all the rows of a table that has its step and its clock."""
    items, before = records.items_of(table, reading)
    if not items:
        raise InvalidError("it has no values")
    file = table.file
    times = [item.time for item in items if item.time != UNTIMED] or [modified(file.path)]
    attempt = Attempt(ROWS, min(times), {ROWS: items}, events.Ended(max(times), "finished"))
    attempt.stable = {ROWS: before} if table.is_open else {}
    origin, run_id = _identity(label or file.label, _first(items))
    source = Source(origin, run_id, file.run_name, file.path, [attempt], anonymous=True)
    source.aliases = list(_while_cut_short(table))
    return source


def as_it_stands(table: Table, step: str | None) -> Table:
    """A table with no layout and no guess. Stores hold runs of this shape, so it never changes."""
    table = records.with_step(table, Reading(step))
    return replace(table, clock=dates.iso_clock_of(table))


def earlier_sources(table: Table, steps: list[str | None], reading: Reading) -> Iterator[Source]:
    """The runs that an import may have made of a table as it stands, with each of these steps."""
    quiet, seen = Reading(encoding=reading.encoding), set()
    for step in steps:
        with suppress(*MALFORMED):
            plain = as_it_stands(table, step)
            if plain.step not in seen:
                seen.add(plain.step)
                source = whole(plain, quiet)
                source.attempts[0].config = configs.beside(table.file.path.parent, quiet)
                yield source


def _placed(table: Table, folder: Path, layout: Layout) -> Table:
    """Give a part the stream and the run that its path names."""
    if not (part := layout.part(name := table.file.path.relative_to(folder).as_posix())):
        return table
    stream = part.groupdict().get("prefix") or name
    return replace(table, stream=as_text(stream), run=layout.run_of(part))


def _shaped(table: Table, folder: Path, layout: Layout, reading: Reading) -> list[Table]:
    if table.is_summary:
        return [table]
    if {"run_id", "key", "step", "value"} <= set(table.columns):
        raise InvalidError(
            "it has a row for each point, as runstore's own export has, and an import needs a "
            "column for each metric. To copy runs between stores, use push or pull."
        )
    if omitted := [column for column in table.columns if column in layout.omit]:
        table = replace(table, rows=[(n, splitting.without(r, omitted)) for n, r in table.rows])
    table = records.with_bare_numbers(table)
    if table.step is None:
        table = records.with_counter(records.with_step(table, reading, layout.step), reading)
    table = replace(table, clock=dates.clock_of(table, reading, layout.zone))
    part = layout.part(table.file.path.relative_to(folder).as_posix())
    pieces = splitting.split(table, layout.restarts, reading)
    return [_with_keys(piece, part.groupdict() if part else {}) for piece in pieces]


def _with_keys(table: Table, path: dict[str, str]) -> Table:
    """Name the values as the groups `key` and `prefix` of the file's path say."""
    shared = {table.step or "", *table.clock.columns}
    own = [column for column in table.columns if column not in shared]
    if key := path.get("key"):
        own.sort(key=lambda column: column.lower() != "value")
        names = dict.fromkeys(own[:1], key) | {column: f"{key}/{column}" for column in own[1:]}
        rows = [(n, {names.get(c, c): v for c, v in row.items()}) for n, row in table.rows]
    elif prefix := path.get("prefix"):
        rows = [(n, splitting.prefixed(row, prefix, shared)) for n, row in table.rows]
    else:
        return table
    return replace(table, rows=rows)


def _add(runs: dict[tuple[str, int], _Run], table: Table, reading: Reading) -> None:
    """Add a table to its run. If another file gave that run other rows for it, they are two."""
    if table.is_summary:
        runs.setdefault((table.run, 0), _Run()).tables.append(table)
        return
    items, before = records.items_of(table, reading)
    for number in range(len(runs) + 1):
        run = runs.setdefault((table.run, number), _Run())
        shorter, longer = sorted([run.streams.get(table.stream, []), items], key=len)
        if longer[: len(shorter)] == shorter:
            break
    if number:
        other = f"another file has other values of {table.stream!r} for {table.run!r}"
        reading.note(table.file.path, f"{other}, so these are a run of their own")
    run.tables.append(table)
    run.streams[table.stream] = longer
    if table.is_open and longer is items:
        run.stable[table.stream] = before


def _source(folder: Path, layout: Layout, run: _Run, details: Details) -> Source:
    first, config, results = run.tables[0], details.config, details.results
    own: dict[str, Any] = {}
    for table in run.tables:
        config, own = merged(config, table.config), own | table.details
        results = results | (table.rows[0][1] if table.is_summary else {})
    if not (any(run.streams.values()) or results or first.is_summary or layout.is_in(folder)):
        raise InvalidError("it has no values")
    identities = list(_identities(folder, layout, run, config))
    attempt = Attempt(ROWS, modified(first.file.path), run.streams, None, config, stable=run.stable)
    details.describe(attempt, own, [i.time for items in run.streams.values() for i in items])
    if results:
        attempt.streams = run.streams | {_RESULTS: _results(results, run.streams)}
        attempt.stable[_RESULTS] = 0
    path = first.file.path if first.stream == ROWS and not layout.parts else folder
    source = Source(*identities[0], _name(folder, layout, first), path, [attempt], anonymous=True)
    source.aliases = identities[1:]
    return source


def _results(results: dict[str, Any], streams: dict[str, list[Item]]) -> list[Item]:
    """Records at the last step. One that has a curve is `summary/KEY`, unless it is on it."""
    curves: dict[str, set[str]] = {}
    last = 0
    for item in (item for items in streams.values() for item in items):
        last = max(last, getattr(item, "step", 0))
        if isinstance(item, events.Text):
            curves.setdefault(item.key, set()).add(item.text)
        for key, number in numbers_in(item) if isinstance(item, events.Metrics) else ():
            curves.setdefault(key, set()).add(repr(number))
    row = {
        f"summary/{key}" if key in curves else key: value
        for key, value in rows_.leaves(results)
        if str(float(value) if isinstance(value, int) else value) not in curves.get(key, ())
    }
    return rows_.items_of(UNTIMED, last, row)


def _name(folder: Path, layout: Layout, first: Table) -> str:
    if first.name or layout.are_downloads:
        return first.name or first.run
    if not (layout.log or layout.parts):
        return f"{first.file.run_name} {first.run}".strip()
    if folder.name == layout.wrapper:
        folder = folder.parent
    return f"{name_of(folder, first.file.top)} {first.run}".strip()


def _identities(
    folder: Path, layout: Layout, run: _Run, config: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """The run's origin and id, and then those that it had while some of its files were empty."""
    first = run.tables[0]
    if layout.are_downloads:
        yield _identity(first.run, layout.tool.encode())
        return
    for table in run.tables:
        label = table.file.label if table.stream == ROWS else folder.name
        label = f"{label}/{table.run}" if table.run else label
        is_cut = table.stream != ROWS and run.stable.get(table.stream) == 0
        if (items := run.streams.get(table.stream)) and not is_cut:
            yield _identity(label, _first(items))
        if table.stream == ROWS and not table.run:
            yield from _while_cut_short(table)
    label = f"{folder.name}/{first.run}" if first.run else folder.name
    for known in (config, {}):
        yield _identity(label, as_text(repr(known)).encode())


def _while_cut_short(table: Table) -> Iterator[tuple[str, str]]:
    """The origins and ids that an earlier import gave it, if it saw the first row cut short."""
    for row in table.first_row_cut:
        with suppress(InvalidError):
            early = as_it_stands(
                replace(table, rows=[row]), table.step if table.step in row[1] else None
            )
            if items := records.items_of(early, Reading())[0]:
                yield _identity(table.file.label, _first(items))


def _first(items: list[Item]) -> bytes:
    return events.encode(next((item for item in items if isinstance(item, events.Event)), None))


def _identity(label: str, start: bytes) -> tuple[str, str]:
    origin = as_text(f"table:{label}@{digest_of(start)[:16]}")
    return origin, id_of(label, origin)
