"""The curves of the chosen runs, what is marked on them, and their data for download."""

from typing import Annotated, Any

import polars as pl
from msgspec import Meta

from runstore.dashboard import downloads
from runstore.dashboard.questions import OfRun, OfRuns, Question
from runstore.query.analysis import curves as all_curves
from runstore.query.analysis import selection
from runstore.query.analysis.expressions import Expression
from runstore.query.analysis.selection import where
from runstore.store import Store

_VERDICTS = ["unchecked", "identical", "close", "differs"]
_MAX_MARKS = 40  # checkpoints of a run, beside its best and named ones
_MAX_KEYS = 20_000  # in one outline, give or take a run. More would hold up the page.
_LAST_TIME = 1e14  # milliseconds: the year 5138

Names = Annotated[tuple[str, ...], Meta(max_length=64)]


class Outline(OfRuns):
    """A request for the runs' keys. `known` has the versions of those that the page holds."""

    known: dict[str, str] | None = None


class Grouped(OfRuns):
    """A request about runs that may be joined into bands."""

    by: str | None = None  # "seeds", "run:group" or "config:KEY"


class Curves(Grouped):
    """A request for one chart, with the arguments of `Store.curves`."""

    key: str | Names = ()
    expressions: Names = ()
    x: str = "step"
    smooth: float = 0
    points: Annotated[int, Meta(ge=4, le=10_000)] = 1000
    between: tuple[float, float] | None = None
    superseded: bool = False
    for_drawing: bool = False
    single: bool = False  # each run has one value, so a group's is that of `Store.seeds`


class Texts(Question):
    """A request to parse expressions."""

    expressions: Names


def outline(store: Store, asked: Outline) -> list[dict[str, Any]]:
    """Return what the page polls. It fetches a curve again only if its entry here changed.

    With `known`, a run's `keys` are null if the page has that `version`, or if the answer is full.
    """
    own, ids = where(run_id=asked.runs)
    query = f"""
        select run_id, name, status, attempts, started_at, keys, saved,
            hash(keys)::varchar as version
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
    frame, sent = store.sql(query, ids * 3), 0
    if asked.known is None:
        return frame.to_dicts()
    runs = frame.drop("keys").to_dicts()
    for number, run in enumerate(runs):
        run["keys"] = None
        if sent < _MAX_KEYS and asked.known.get(run["run_id"]) != run["version"]:
            run["keys"] = frame["keys"].slice(number, 1).to_list()[0] or []
            sent += len(run["keys"])
    return runs


def operands(_: Store, asked: Texts) -> list[list[str]]:
    """Return the keys that each expression names, or refuse one that is not valid."""
    return [Expression(text).keys for text in asked.expressions]


def groups(store: Store, asked: Grouped) -> dict[str, Any]:
    """Return the band of each run that is in one, and the config entries `passed` over."""
    by, passed = _grouping(store, asked)
    labels = all_curves.labels_of(selection.seeds_among(store, asked.runs, False), by)
    return {"labels": list(labels.items()), "passed": passed}


def curves(store: Store, asked: Curves) -> list[dict[str, Any]]:
    """Return a line for each key and run or superseded tail, or a band for each key and group."""
    if asked.single:
        return _means(store, asked)
    defaults = {"x": "step", "smooth": 0, "between": None, "superseded": False, "expressions": None}
    given: dict[str, Any] = defaults | _arguments(store, asked)
    runs, by = given.pop("runs"), given.pop("by", None)
    request = all_curves.request_for(**given, points=asked.points, for_drawing=asked.for_drawing)
    if by:
        frame = all_curves.of_groups(store, request, runs, by, False).rename({"group": "id"})
    else:
        frame = all_curves.of_runs(store, request, runs).rename({"run_id": "id"})
    if asked.x == "time":
        frame = frame.with_columns(pl.col("x").dt.epoch("us") / 1000)
    tail = pl.when(~pl.col("live")).then("attempt") if asked.superseded else pl.lit(None, pl.Int32)
    frame = frame.with_columns(tail=tail).drop("live", "attempt", strict=False)
    names = ["id", "key", "tail", *["total", "early"] * asked.for_drawing]
    lines = frame.partition_by(*names, as_dict=True, include_key=False)
    return [
        dict(zip(names, own, strict=True)) | {c.name: c.to_numpy() for c in line.iter_columns()}
        for own, line in lines.items()
    ]


def call(store: Store, asked: Curves) -> str:
    """Return the Python that gives a chart's data, with no point left out."""
    lines = (f"    {name}={value!r},\n" for name, value in _arguments(store, asked).items())
    return f"store.{'seeds' if asked.single else 'curves'}(\n{''.join(lines)})"


def csv(store: Store, asked: Curves) -> downloads.Attachment:
    """Send what that call gives, as CSV."""
    method: Any = store.seeds if asked.single else store.curves
    return downloads.csv([method(**_arguments(store, asked))])


def marks(store: Store, asked: OfRuns) -> Any:
    """Return the steps of checkpoints, and those that a run was taken back to."""
    own, ids = where(run_id=asked.runs)
    query = f"""
        select run_id, step, if(is_best, 'best', 'checkpoint') as kind,
            count(*) over (partition by run_id) > {_MAX_MARKS} as thinned
        from checkpoints where {own}
        qualify is_best or name is not null
            or (row_number() over (partition by run_id order by step desc) - 1)
                % ceil(count(*) over (partition by run_id) / {_MAX_MARKS}) = 0
        union
        select run_id, step, 'resume', false from events
        where {own} and type in ('restored', 'rewound')
            and (type = 'rewound' or payload ->> 'checkpoint' is not null)
        order by all
    """
    return store.sql(query, ids * 2)


def verdicts(store: Store, asked: OfRun) -> Any:
    """Return the worst verdict of any rank and attempt at each step that a run resumed from.

    It reads the run's numbers, and other queries wait for that, so it takes one run at a time.
    """
    query = f"""
        select step, arg_max(verdict, list_position({_VERDICTS}, verdict)) as verdict
        from resumes where run_id = ? group by step order by step
    """
    return store.sql(query, [asked.run])


def _arguments(store: Store, asked: Curves) -> dict[str, Any]:
    """The arguments of the `Store` call behind a chart, but for those at their defaults."""
    keys = [asked.key] if isinstance(asked.key, str) else list(asked.key)
    by = _grouping(store, asked)[0] if asked.by or asked.single else None
    if asked.single:
        return {"key": keys[0] if keys else None, "by": by, "runs": asked.runs}
    between: Any = asked.between
    if between and asked.x == "time":
        ends = pl.Series(between).clip(0, _LAST_TIME).cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
        between = tuple(end.isoformat() for end in ends)
    optional = {
        "expressions": list(asked.expressions),
        "x": asked.x != "step" and asked.x,
        "smooth": asked.smooth,
        "between": between,
        "by": by,
        "superseded": asked.superseded,
    }
    return {"keys": keys, "runs": asked.runs} | {n: value for n, value in optional.items() if value}


def _means(store: Store, asked: Curves) -> list[dict[str, Any]]:
    """Each group's mean of a key's one value, at whatever steps its runs logged that."""
    arguments = _arguments(store, asked)
    return [
        {"id": all_curves.label_of(dict(zip(arguments["by"], group, strict=True)))}
        | {"key": arguments["key"], "mean": mean, "std": std, "count": count}
        for *group, mean, std, count in store.seeds(**arguments).iter_rows()
    ]


def _grouping(store: Store, asked: Grouped) -> tuple[list[str], list[str]]:
    """The columns of `Store.runs` that runs of one band share, and the entries passed over.

    An entry that differs in every run, such as a path, would make a band of each run.
    """
    if asked.by in ("run:group", None):
        return ["run_group"], []
    keys, passed, size = [str(asked.by).removeprefix("config:")], [], len(set(asked.runs))
    if asked.by == "seeds":
        differing = store.diff(*asked.runs).rows() if size > 1 else []
        passed = [key for key, *own in differing if "seed" in key.lower() or len(set(own)) == size]
        keys = [key for key, *_ in differing if key not in passed]
    taken = store.sql("from runs where run_id = ''").drop("config").columns
    return [f"config.{key}" if key in taken else key for key in keys] or ["project"], passed
