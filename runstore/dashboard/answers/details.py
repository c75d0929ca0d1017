"""One run's page, but for its curves and logged values."""

import json
import shlex
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from runstore import events
from runstore.dashboard import listing, words
from runstore.dashboard.questions import OfRun
from runstore.errors import NotFoundError, StorageError
from runstore.store import Store
from runstore.values.config.plain import leaves

_MAX_ALERTS = 200
_BUCKETS = 300  # of a system curve, each of which keeps its extremes

_SECTIONS = {
    "facts": "from runs where run_id = $run",
    "config": "select key, text from params where run_id = $run order by key",
    "summary": "from summary where run_id = $run order by key",
    "attempts": "select * exclude (config) from attempts where run_id = $run "
    "order by attempt, rank",
    "resumes": "from resumes where run_id = $run order by attempt, rank",
    "checkpoints": "from checkpoints where run_id = $run order by step desc, time desc",
    "files": "from files where run_id = $run order by path",
    "aliases": "from aliases where run_id = $run order by is_current desc, time desc",
    "inputs": "from inputs where run_id = $run order by name",
}


class OfAttempt(OfRun):
    """A request about one attempt, or about the latest."""

    attempt: int | None = None


class Lines(OfRun):
    """A request for the last lines of a run's output."""

    search: str = ""  # a phrase
    matching: words.Words = ""
    limit: Annotated[int, Meta(ge=1, le=100_000)] = 1000


def run(store: Store, asked: OfRun) -> dict[str, Any]:
    """Return a run's facts, its rows of the summary views, and its config's `entries` as JSON."""
    store.run(asked.run)  # an unknown id is an error, with a suggestion
    lists = (f'array(select s from ({query}) s) as "{name}"' for name, query in _SECTIONS.items())
    sections = store.sql(f"select {', '.join(lists)}", {"run": asked.run}).row(0, named=True)
    if not sections["facts"]:
        raise StorageError(f"run {asked.run!r} cannot be read")
    (facts,) = sections["facts"]
    entries = leaves(json.loads(facts.pop("config")))
    typed = sorted((key, events.to_json(value)) for key, value in entries)
    return sections | {"facts": facts, "entries": typed}


def origin(store: Store, asked: OfAttempt) -> dict[str, Any]:
    """Return an attempt's provenance, with a `command_line`, and the run's objective."""
    provenance = None
    with suppress(NotFoundError):
        provenance = store.run(asked.run).provenance(asked.attempt)
        provenance["command_line"] = command_line(provenance)
    return {"provenance": provenance, "objective": listing.objective(store, asked.run)}


def command_line(provenance: dict[str, Any]) -> str:
    """Return the command as one line of a POSIX shell."""
    return shlex.join(provenance.get("command") or ())


def alerts(store: Store, asked: OfRun) -> dict[str, Any]:
    """Return a run's latest alerts, and their `total`."""
    query = f"""
        select time, step, title, text, rank, count(*) over () as total
        from alerts where run_id = ? order by time desc, seq desc limit {_MAX_ALERTS}
    """
    rows = store.sql(query, [asked.run])
    return {"total": rows["total"].max() or 0, "alerts": rows.drop("total")}


def consumers(store: Store, asked: OfRun) -> Any:
    """Return what other runs have consumed of this one. That takes a look at every run."""
    query = "from inputs where source_run_id = $run and run_id != $run order by all"
    return store.sql(query, {"run": asked.run})


def console(store: Store, asked: Lines) -> dict[str, Any]:
    """Return the last lines that contain the phrase searched for, and match each of the words."""
    params: list[Any] = [asked.run, asked.search]

    def bind(value: str) -> str:
        params.append(value)
        return "?"

    tests = [words.test(store, "text", word, bind) for word in asked.matching.split()]
    query = f"""
        select time, stream, level, logger, text, rank, attempt, count(*) over () as total
        from console
        where {" and ".join(["run_id = ?", "contains(lower(text), lower(?))", *tests])}
        order by time desc, rank desc, attempt desc, seq desc limit ?
    """
    lines = store.sql(query, [*params, asked.limit])
    return {"total": lines["total"].max() or 0, "lines": lines.drop("total").reverse()}


def system(store: Store, asked: OfRun) -> Any:
    """Return a curve of system readings for each key and rank, over milliseconds since 1970.

    A curve's `total` is the number of its readings before thinning.
    """
    query = f"""
        with readings as (
            select
                key, rank, value, epoch_ms(time) as x,
                ntile({_BUCKETS}) over (partition by key, rank order by time) as bucket
            from system where run_id = ?
        ), kept as (
            select distinct key, rank, unnest(ends, recursive := true) from (
                select key, rank, [
                    {{'x': arg_min(x, value), 'y': min(value)}},
                    {{'x': arg_max(x, value), 'y': max(value)}}
                ] as ends
                from readings group by key, rank, bucket
            )
        )
        select
            key, rank, list(x order by x, y) as x, list(y order by x, y) as y,
            (select count(*) from readings r where (r.key, r.rank) = (kept.key, kept.rank)) as total
        from kept group by key, rank order by key, rank
    """
    return store.sql(query, [asked.run])
