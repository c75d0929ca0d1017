"""One run's page, but for its curves and logged values."""

from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from runstore.dashboard import listing
from runstore.dashboard.questions import OfRun
from runstore.errors import NotFoundError
from runstore.store import Store

_BUCKETS = 300  # of a system curve, each of which keeps its extremes

_SECTIONS = {
    "facts": "select * exclude (config) from runs where run_id = $run",
    "config": "select key, text from params where run_id = $run order by key",
    "summary": "from summary where run_id = $run order by key",
    "attempts": "select * exclude (config) from attempts where run_id = $run "
    "order by attempt, rank",
    "resumes": "from resumes where run_id = $run order by attempt, rank",
    "checkpoints": "from checkpoints where run_id = $run order by step desc, time desc",
    "files": "from files where run_id = $run order by path",
}


class Lines(OfRun):
    """A request for the last lines of a run's output."""

    search: str = ""
    limit: Annotated[int, Meta(ge=1, le=100_000)] = 1000


def run(store: Store, asked: OfRun) -> dict[str, Any]:
    """Return a run's facts, config, summary, attempts, resumes, checkpoints and files."""
    store.run(asked.run)  # an unknown id is an error, with a suggestion
    lists = (f'array(select s from ({query}) s) as "{name}"' for name, query in _SECTIONS.items())
    sections = store.sql(f"select {', '.join(lists)}", {"run": asked.run}).row(0, named=True)
    if not sections["facts"]:
        raise NotFoundError(f"run {asked.run!r} cannot be read")
    return sections | {"facts": sections["facts"][0]}


def origin(store: Store, asked: OfRun) -> dict[str, Any]:
    """Return the provenance and the objective, which change only with a new attempt."""
    provenance = None
    with suppress(NotFoundError):
        provenance = store.run(asked.run).provenance()
    return {"provenance": provenance, "objective": listing.objective(store, asked.run)}


def console(store: Store, asked: Lines) -> dict[str, Any]:
    """Return the last lines that contain the text searched for."""
    query = """
        select time, stream, level, logger, text, rank, attempt, count(*) over () as total
        from console where run_id = ? and contains(lower(text), lower(?))
        order by time desc, rank desc, attempt desc, seq desc limit ?
    """
    lines = store.sql(query, [asked.run, asked.search, asked.limit])
    return {"total": lines["total"].max() or 0, "lines": lines.drop("total").reverse()}


def system(store: Store, asked: OfRun) -> Any:
    """Return a curve of system readings for each key and rank, over milliseconds since 1970."""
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
        select key, rank, list(x order by x, y) as x, list(y order by x, y) as y
        from kept group by key, rank order by key, rank
    """
    return store.sql(query, [asked.run])
