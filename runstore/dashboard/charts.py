"""The curves of the chosen runs, and what is marked on them."""

from typing import Annotated, Any

import polars as pl
from msgspec import Meta

from runstore.dashboard.questions import OfRuns
from runstore.query.analysis.selection import where
from runstore.store import Store

_VERDICTS = ["unchecked", "identical", "close", "differs"]
_MAX_MARKS = 40  # checkpoints of a run, beside its best and named ones
_LAST_TIME = 1e14  # milliseconds: the year 5138


class Curves(OfRuns):
    """A request for one chart, with the arguments of `Store.curves`."""

    key: str
    x: str = "step"
    smooth: float = 0
    points: Annotated[int, Meta(ge=4, le=10_000)] = 1000
    between: tuple[float, float] | None = None
    by: str | None = None  # "seeds", "run:group" or "config:KEY"
    superseded: bool = False


def outline(store: Store, asked: OfRuns) -> Any:
    """Return what the page polls. It fetches a curve again only if its entry here changed."""
    own, ids = where(run_id=asked.runs)
    query = f"""
        select run_id, name, status, attempts, started_at, keys, saved
        from (from runs where {own})
        left join (
            select run_id, list((key, count, last, last_step) order by key)
                ::struct(key varchar, count bigint, last double, step bigint)[] as keys
            from summary where {own} group by run_id
        ) using (run_id)
        left join (
            select run_id, bit_xor(hash(step, time, is_best))::varchar as saved
            from checkpoints where {own} group by run_id
        ) using (run_id)
        order by run_id
    """
    return store.sql(query, ids * 3)


def curves(store: Store, asked: Curves) -> list[dict[str, Any]]:
    """Return a line for each run and each superseded tail, or a band for each group."""
    by = None if asked.by is None else _grouping(store, asked.runs, asked.by)
    between: Any = asked.between
    if between and asked.x == "time":
        between = tuple(
            pl.Series(between).clip(0, _LAST_TIME).cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
        )
    frame = store.curves(
        asked.key,
        asked.runs,
        x=asked.x,
        smooth=asked.smooth,
        points=asked.points,
        between=between,
        by=by,
        superseded=asked.superseded,
    )
    if asked.x == "time":
        frame = frame.with_columns(pl.col("x").dt.epoch("us") / 1000)
    frame = frame.rename({"group" if by else "run_id": "id"}).drop("key")
    tail = pl.when(~pl.col("live")).then("attempt") if asked.superseded else pl.lit(None, pl.Int32)
    frame = frame.with_columns(tail=tail).drop("live", "attempt", strict=False)
    lines = frame.partition_by("id", "tail", as_dict=True, include_key=False)
    return [
        {"id": owner, "tail": attempt} | {c.name: c.to_numpy() for c in line.iter_columns()}
        for (owner, attempt), line in lines.items()
    ]


def marks(store: Store, asked: OfRuns) -> Any:
    """Return the steps of checkpoints, and those that a run was taken back to.

    A resume has the worst verdict of any rank and attempt that went on from its step.
    """
    own, ids = where(run_id=asked.runs)
    query = f"""
        select run_id, step, if(is_best, 'best', 'checkpoint') as kind, null as verdict
        from checkpoints where {own}
        qualify is_best or name is not null
            or (row_number() over (partition by run_id order by step desc) - 1)
                % ceil(count(*) over (partition by run_id) / {_MAX_MARKS}) = 0
        union
        select run_id, step, 'resume', verdict from events left join (
            select run_id, step, arg_max(verdict, list_position({_VERDICTS}, verdict)) as verdict
            from resumes where {own} group by all
        ) using (run_id, step)
        where {own} and type in ('restored', 'rewound')
            and (type = 'rewound' or payload ->> 'checkpoint' is not null)
        order by all
    """
    return store.sql(query, ids * 3)


def _grouping(store: Store, run_ids: list[str], by: str) -> list[str]:
    """The columns of `Store.runs` that runs of one band have in common."""
    if by == "run:group":
        return ["run_group"]
    keys = [by.removeprefix("config:")]
    if by == "seeds":
        differing = store.diff(*run_ids)["key"] if len(set(run_ids)) > 1 else ()
        keys = [key for key in differing if "seed" not in key.lower()]
    taken = store.sql("from runs limit 0").drop("config").columns
    return [f"config.{key}" if key in taken else key for key in keys] or ["project"]
