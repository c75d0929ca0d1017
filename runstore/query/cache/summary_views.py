"""The summary views, which are worked out from a run's metadata and the statistics of its keys."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import pyarrow as pa
from msgspec.structs import asdict, astuple

from runstore import events
from runstore.history.checkpoints import aliases, lineage
from runstore.history.checkpoints.catalog import Catalog, assembled
from runstore.history.checkpoints.overlap import is_resume
from runstore.history.format import columns
from runstore.history.format.store_log import Entry
from runstore.history.state.attempts import Attempt
from runstore.history.state.metadata import EDITS
from runstore.history.state.snapshot import Snapshot
from runstore.values.config.plain import leaves

Row = tuple[Any, ...]

_TEXT, _INT, _LONG, _FLOAT = pa.string(), pa.int32(), pa.int64(), pa.float64()
_TIME = pa.timestamp("us", "UTC")
_FIRST_TIME, _LAST_TIME = -62_135_596_800 * 10**6, 253_402_300_799 * 10**6
_NUMERIC = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.I | re.ASCII)


def number_in(value: object) -> float | None:
    """Return a config value as a number, also where YAML or a command line left it as text."""
    if isinstance(value, int | float) or (isinstance(value, str) and _NUMERIC.fullmatch(value)):
        return float(value)
    return None


def text_of(value: object) -> str | None:
    """Return a config value as text: a string or None as it is, and anything else as JSON."""
    return value if value is None or isinstance(value, str) else events.to_json(value)


def _ending(attempt: Attempt) -> events.Ended | None:
    """Return the event that ended an attempt. One that only queued the run did not end it."""
    return None if attempt.queued else attempt.ended


def _times(run: Snapshot, attempt: Attempt) -> tuple[int | None, int | None]:
    """Return when an attempt started and ended. One that crashed ended with its last event."""
    started = attempt.started.time if attempt.started else None
    if ended := _ending(attempt):
        return started, ended.time
    running = run.status_of(attempt) in ("running", "queued")
    return started, None if running else run.cursors[attempt.log].time or None


def _runs(run: Snapshot) -> Iterator[Row]:
    metadata, deciding = run.metadata, run.deciding_attempt
    starts = [a.started.time for a in metadata.trainings or metadata.opened if a.started]
    yield (
        run.run_id,
        metadata.project,
        metadata.name or run.run_id,
        metadata.group,
        metadata.tags,
        run.status,
        ended.exit_code if (ended := _ending(deciding)) else None,
        max(Counter(a.log.rank for a in metadata.trainings).values(), default=0),
        run.records.top_step(),
        min(starts, default=None),
        _times(run, deciding)[1],
        events.to_json(metadata.config),
        metadata.notes,
        *((metadata.forked.parent, metadata.forked.step) if metadata.forked else (None, None)),
    )


def _attempts(run: Snapshot) -> Iterator[Row]:
    for attempt in (a for a in run.metadata.opened if a.log.attempt not in EDITS):
        log = attempt.log
        ended, process = _ending(attempt), attempt.started.process if attempt.started else None
        yield (
            run.run_id,
            log.attempt,
            log.rank,
            attempt.attached,
            run.status_of(attempt),
            *((ended.exit_code, ended.error) if ended else (None, None)),
            *_times(run, attempt),
            *((process.host, process.pid) if process else (None, None)),
            events.to_json(attempt.config),
            ended.traceback if ended else None,
            attempt.started.hydra.overrides if attempt.started and attempt.started.hydra else None,
        )


def _provenance(run: Snapshot) -> Iterator[Row]:
    for log, attempt in run.metadata.attempts.items():
        if attempt.launched:
            inspected = asdict(attempt.inspected) if attempt.inspected else {}
            facts = asdict(attempt.launched) | inspected
            names = VIEWS["provenance"][1].names[3:]
            yield run.run_id, log.attempt, log.rank, *map(facts.get, names)


def _params(run: Snapshot) -> Iterator[Row]:
    for key, value in leaves(run.metadata.config):
        yield run.run_id, key, number_in(value), text_of(value)


def _summary(run: Snapshot) -> Iterator[Row]:
    by_key_and_rank = sorted(run.records.stats["metrics"].items())
    for key, ranks in groupby(by_key_and_rank, key=lambda item: item[0][0]):
        _, s = next(ranks)  # the lowest
        yield (
            *(run.run_id, key, s.last, s.last_step),
            *(s.min, s.min_step, s.max, s.max_step, s.count, s.rank),
        )


def _checkpoints(run: Snapshot) -> Iterator[Row]:
    catalog = Catalog(run)
    for checkpoint in catalog.all:
        shards = assembled(checkpoint).shards
        yield (
            *(run.run_id, checkpoint.step, checkpoint.name, checkpoint.score),
            *(checkpoint is catalog.all[-1], checkpoint in catalog.ranked[:1]),
            sum(shard.event.bytes for shard in shards.values()),
            *(shards[0].event.time, shards[0].at.attempt, len(shards)),
        )


def _files(run: Snapshot) -> Iterator[Row]:
    for path, (log, saved) in sorted(run.metadata.files.items()):
        yield run.run_id, path, saved.bytes, saved.time, log.rank, log.attempt


def _inputs(run: Snapshot) -> Iterator[Row]:
    yield from {(run.run_id, *astuple(used)[1:]): None for used in lineage.inputs(run.metadata)}


def _minimized(run: Snapshot) -> Iterator[Row]:
    """Yield the key that the run minimizes. SQL has no such view: `best` reads it, to warn."""
    if (objective := run.metadata.objective) and objective.mode == "min":
        yield run.run_id, objective.key


def _resumed(run: Snapshot) -> Iterator[Row]:
    """Yield a row if the run was ever resumed. Only those runs are read for the view `resumes`."""
    every = (event for attempt in run.metadata.trainings for _, event in attempt.rewinds)
    if any(map(is_resume, every)):
        yield (run.run_id,)


def _schema(**types: pa.DataType) -> pa.Schema:
    return pa.schema({"run_id": _TEXT, **types})


# fmt: off
VIEWS: dict[str, tuple[Callable[[Snapshot], Iterator[Row]], pa.Schema]] = {
    "runs": (_runs, _schema(
        project=_TEXT, name=_TEXT, run_group=_TEXT, tags=pa.list_(_TEXT), status=_TEXT,
        exit_code=_LONG, attempts=_INT, step=_LONG, started_at=_TIME, ended_at=_TIME,
        config=_TEXT, notes=_TEXT, parent_id=_TEXT, parent_step=_LONG,
    )),
    "attempts": (_attempts, _schema(
        attempt=_INT, rank=_INT, attached=pa.bool_(), status=_TEXT, exit_code=_LONG, error=_TEXT,
        started_at=_TIME, ended_at=_TIME, host=_TEXT, pid=_LONG, config=_TEXT, traceback=_TEXT,
        overrides=pa.list_(_TEXT),
    )),
    "provenance": (_provenance, _schema(
        attempt=_INT, rank=_INT, command=pa.list_(_TEXT), directory=_TEXT, python=_TEXT,
        platform=_TEXT, slurm_job=_TEXT, gpus=pa.list_(_TEXT), git_commit=_TEXT, git_branch=_TEXT,
        git_remote=_TEXT, git_dirty=pa.bool_(),
    )),
    "params": (_params, _schema(key=_TEXT, number=_FLOAT, text=_TEXT)),
    "summary": (_summary, _schema(
        key=_TEXT, last=_FLOAT, last_step=_LONG, min=_FLOAT, min_step=_LONG, max=_FLOAT,
        max_step=_LONG, count=_LONG, rank=_INT,
    )),
    "checkpoints": (_checkpoints, _schema(
        step=_LONG, name=_TEXT, score=_FLOAT, is_last=pa.bool_(), is_best=pa.bool_(),
        bytes=_LONG, time=_TIME, attempt=_INT, ranks=_INT,
    )),
    "files": (_files, _schema(path=_TEXT, bytes=_LONG, time=_TIME, rank=_INT, attempt=_INT)),
    "inputs": (_inputs, _schema(
        name=_TEXT, kind=_TEXT, fingerprint=_TEXT, source_run_id=_TEXT, source_step=_LONG,
    )),
    "minimized": (_minimized, _schema(key=_TEXT)),
    "resumed": (_resumed, _schema()),
}
RESUMES = _schema(
    attempt=_INT, rank=_INT, step=_LONG, verdict=_TEXT, compared=_LONG, first_step=_LONG, key=_TEXT,
    before=_FLOAT, after=_FLOAT,
)
ALIASES = pa.schema(
    {"name": _TEXT, "run_id": _TEXT, "step": _LONG, "time": _TIME, "is_current": pa.bool_()}
)
# fmt: on


def rows_of(run: Snapshot, name: str) -> list[Row]:
    """Return a run's rows of one summary view."""
    return list(VIEWS[name][0](run))


def tables_of(run: Snapshot) -> dict[str, pa.Table]:
    """Return a run's table for each summary view in which it has rows."""
    return {name: table_of(name, rows) for name in VIEWS if (rows := rows_of(run, name))}


def aliases_in(entries: list[Entry]) -> pa.Table:
    """Return the view `aliases`, from the store log's entries. A removal has no run or step."""
    rows = [
        (move.name, to and to.run_id, to and to.step, move.time, is_last and bool(to))
        for move, is_last in aliases.moves(entries)
        for to in [move.target]
    ]
    return table_of("aliases", rows)


def _if_a_date(time: int | None) -> int | None:
    """Python has no year past 9999, and one such time would fail a listing of all runs."""
    return time if time is not None and _FIRST_TIME <= time <= _LAST_TIME else None


def table_of(name: str, rows: list[Row]) -> pa.Table:
    """Return rows of a summary view as an Arrow table with that view's schema."""
    schema = VIEWS[name][1] if name in VIEWS else {"resumes": RESUMES, "aliases": ALIASES}[name]
    if not rows:
        return pa.Table.from_batches([], schema)
    values = [
        tuple(map(_if_a_date, column)) if kind == _TIME else column
        for column, kind in zip(zip(*rows, strict=True), schema.types, strict=True)
    ]
    return pa.Table.from_arrays(list(map(columns.of_values, values, schema.types)), schema=schema)
