"""Curves for charts: along any axis, smoothed, thinned, and averaged over seeds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import polars as pl

from runstore.errors import InvalidError
from runstore.history.format import order
from runstore.query.analysis import repeats, selection, thinning, times
from runstore.query.analysis.expressions import Expression
from runstore.query.analysis.selection import Runs, Tables, Texts
from runstore.query.analysis.thinning import Numbers
from runstore.values.scalars import as_count, as_number, checked_text, checked_texts

Bound = float | datetime | str | None
Between = tuple[Bound, Bound]
Columns = dict[str, Numbers]

BATCH_ROWS = 2_500_000  # fetched at once, give or take a run. More is slower, and takes memory.

# A number for each row's series, at half the cost of its texts or of a join.
_SERIES = "hash(run_id, key, rank::int) as series"
_CLOCKS = ("time", "elapsed")
_SHADOWED = re.compile(r"(metric\.)+(step|time|elapsed)")  # metrics that are named as an axis is
_TIME = pl.Datetime("us", "UTC")


@dataclass(frozen=True)
class _Curve:
    """The points of one key, as NumPy columns of equal length."""

    owner: str  # a run's id, or a group's label
    key: str
    columns: Columns
    early: int = 0  # points that were left out, since the axis had no value yet

    def take(self, which: Numbers) -> "_Curve":
        """Return the curve with only the points at these indexes, or under this mask."""
        return replace(self, columns={name: c[which] for name, c in self.columns.items()})

    def adding(self, **columns: Numbers) -> "_Curve":
        """Return the curve with these columns added or replaced."""
        return replace(self, columns=self.columns | columns)


@dataclass(frozen=True)
class Request:
    """The checked arguments of `Store.curves`, but for those that choose the runs."""

    keys: list[str]
    x: str
    smooth: float
    points: int | None
    between: tuple[float | None, float | None]
    superseded: bool
    expressions: list[Expression]
    # Keeps the points just outside `between`, so that lines cross it. Adds the columns `total`,
    # with the number of a curve's points before thinning, and `early`.
    for_drawing: bool

    @property
    def x_is_metric(self) -> bool:
        return self.x not in ("step", *_CLOCKS)

    @property
    def x_key(self) -> str:
        return self.x.removeprefix("metric.") if _SHADOWED.fullmatch(self.x) else self.x


def request_for(
    keys: Texts,
    x: str,
    smooth: object,
    points: object,
    between: object,
    superseded: bool,
    expressions: Texts | None,
    for_drawing: bool = False,
) -> Request:
    """Check the arguments of `Store.curves`, and return them as a `Request`."""
    if (names := checked_texts(keys, "keys")) is None:
        raise InvalidError("name a key, or a list of keys")
    if (weight := as_number(smooth)) is None or not 0 <= weight < 1:
        raise InvalidError(f"smooth must be at least 0 and below 1, not {smooth!r}")
    most = None if points is None else as_count(points, "points", thinning.LEAST_POINTS)
    if between is None:
        between = None, None
    if not (isinstance(between, tuple | list) and len(between) == 2):
        raise InvalidError(f"between must be a pair (low, high), not {between!r}")
    low, high = (None if end is None else _bound(end, x) for end in between)
    parsed = [Expression(text) for text in checked_texts(expressions, "expressions") or ()]
    x = checked_text(x, "x")
    return Request(names, x, weight, most, (low, high), superseded, parsed, for_drawing)


def of_runs(store: Tables, request: Request, runs: Runs | None) -> pl.DataFrame:
    """Return a curve for each run and key."""
    schema: dict[str, Any] = {"value": pl.Float64}
    schema |= {"raw": pl.Float64} if request.smooth else {}
    schema |= {"live": pl.Boolean, "attempt": pl.Int32} if request.superseded else {}
    curves = _of_runs(store, request, selection.ids_in(runs))
    shown = [_shown(curve, request, "raw" if request.smooth else "value") for curve in curves]
    return _frame(shown, "run_id", request, schema)


def of_groups(
    store: Tables, request: Request, runs: Runs | None, by: Texts, crashed: bool
) -> pl.DataFrame:
    """Return a mean curve for each key and each group of runs that agree on `by`."""
    if request.superseded:
        raise InvalidError("superseded records are nobody's result: leave out by or superseded")
    labels = labels_of(selection.seeds_among(store, runs, crashed), by)
    keys = [*request.keys, *(expression.text for expression in request.expressions)]
    members: dict[tuple[str, str], list[_Curve]] = {
        (label, key): [] for label in labels.values() for key in keys
    }
    for curve in _of_runs(store, request, list(labels)):
        members[labels[curve.owner], curve.key].append(curve)
    means = (
        _Curve(*name, _averaged(own, request), sum(seed.early for seed in own))
        for name, own in members.items()
        if own
    )
    schema = {"mean": pl.Float64, "std": pl.Float64, "count": pl.Int64}
    frame = _frame([_shown(mean, request, "mean") for mean in means], "group", request, schema)
    return frame.with_columns(std=pl.when(pl.col("count") > 1).then(pl.col("std")))


def labels_of(runs: pl.DataFrame, by: Texts) -> dict[str, str]:
    """Return the label of each run's group by the run's id, in the order of the groups."""
    groups = selection.grouping(runs, by)
    ordered = map(label_of, selection.in_order(groups).iter_rows(named=True))
    places = {label: place for place, label in enumerate(ordered)}
    labels = zip(runs["run_id"], map(label_of, groups.iter_rows(named=True)), strict=True)
    return dict(sorted(labels, key=lambda pair: places[pair[1]]))


def label_of(group: dict[str, Any]) -> str:
    """Return what a group is called, from the values on which its runs agree."""
    return ", ".join(f"{name}={value}" for name, value in group.items())


def _bound(end: object, x: str) -> float:
    if x == "time":
        return times.microseconds(end, "each end of between")
    if (number := as_number(end)) is None or np.isnan(number):
        raise InvalidError(f"each end of between must be a number or None, not {end!r}")
    return number


def _of_runs(store: Tables, request: Request, run_ids: list[str] | None) -> Iterator[_Curve]:
    """Each run's curves, whole and smoothed, with an `x` for each point."""
    listed = _listed(store, request, run_ids)
    listed = listed.with_columns(batch=pl.col("count").cum_sum() // BATCH_ROWS)
    for batch in listed.with_columns(pl.col("batch").min().over("run_id")).partition_by("batch"):
        fetched = _fetched(store, request, batch)
        for run_id, started in dict(batch.select("run_id", "started").iter_rows()).items():
            own = [fetched.get((run_id, key)) for key in dict.fromkeys(request.keys)]
            own += [_computed(expression, run_id, fetched) for expression in request.expressions]
            axis = fetched.get((run_id, request.x_key))
            for curve in (branch for whole in own if whole for branch in _branches(whole)):
                yield _smoothed(_along(curve, request, axis, started or 0), request.smooth)


def _computed(
    expression: Expression, run_id: str, fetched: dict[tuple[str, str], _Curve]
) -> _Curve | None:
    """An expression's curve: the live branch, and each other that all of its keys have."""
    if any((run_id, key) not in fetched for key in expression.keys):
        return None
    wholes = [fetched[run_id, key] for key in expression.keys]
    operands = [dict(zip([None, *_abandoned(w)], _branches(w), strict=True)) for w in wholes]
    common = [attempt for attempt in operands[0] if all(attempt in own for own in operands)]
    parts = [_evaluated(expression, [_latest(own[a]) for own in operands]) for a in common]
    columns = {name: np.concatenate([p.columns[name] for p in parts]) for name in parts[0].columns}
    return _Curve(run_id, expression.text, columns)


def _evaluated(expression: Expression, operands: list[_Curve]) -> _Curve:
    """The first operand with the expression's values, at the steps that all of them have."""
    steps = reduce(np.intersect1d, (operand.columns["step"] for operand in operands))
    shared = [each.take(np.searchsorted(each.columns["step"], steps)) for each in operands]
    value = expression.at(steps, {each.key: each.columns["value"] for each in shared})
    return shared[0].adding(value=value)


def _latest(curve: _Curve) -> _Curve:
    """A curve by step, with only the latest of its repeats at each."""
    steps = curve.columns["step"]
    rising = np.argsort(steps, kind="stable")
    return curve.take(rising[np.diff(steps[rising], append=steps[rising][-1:] + 1) != 0])


def _listed(store: Tables, request: Request, run_ids: list[str] | None) -> pl.DataFrame:
    """The series to fetch, in the order of the runs and then of the keys."""
    keys = [*request.keys, *(key for expression in request.expressions for key in expression.keys)]
    keys += [request.x_key] * request.x_is_metric
    test, params = selection.where(run_id=run_ids, key=keys)
    series = f"select run_id, key, rank, count from summary where {test}"
    if request.superseded:  # a key with no live record has no summary
        series = f"""
            select run_id, key, coalesce(min(rank) filter (live), min(rank)) rank, count(*) count
            from all_metrics where {test} group by run_id, key
        """
    query = f"""
        select s.*, {_SERIES}, epoch_us(started_at) as started
        from ({series}) s join runs using (run_id)
    """
    listed = store.sql(query, params)
    selection.known_ids(store, set(run_ids or ()) - set(listed["run_id"]))
    selection.warn_if_misspelt(store, sorted(set(keys) - set(listed["key"])))
    first = pl.col("started") if run_ids is None else _place_among("run_id", run_ids)
    return listed.sort(first, "run_id", _place_among("key", keys))


def _place_among(column: str, names: list[str]) -> pl.Expr:
    return pl.col(column).cast(pl.Enum(list(dict.fromkeys(names))))


def _fetched(
    store: Tables, request: Request, series: pl.DataFrame, with_order: bool = False
) -> dict[tuple[str, str], _Curve]:
    """Each series by step, and in the order logged where steps repeat.

    That order is a third of the cost and seldom needed, so it is fetched only on a second try.
    """
    test, params = selection.where(**{c: sorted(set(series[c])) for c in ("run_id", "key", "rank")})
    if request.x == "step" and not (request.smooth or request.for_drawing):  # else others count too
        for sign, end in zip((">=", "<="), request.between, strict=True):
            if end is not None and abs(end) < 2**53:
                test += f" and step {sign} {int(end)}"
    rows = f"from {'all_metrics' if request.superseded else 'metrics'} where {test}"
    columns = "step, value"
    columns += ", epoch_us(time) as time" if request.x in _CLOCKS else ""
    columns += ", live" if request.superseded else ""
    if with_order:
        source, more = repeats.joined_to_attempts(rows, series["run_id"])
        columns, params = f"{columns}, {repeats.PLACE_COLUMNS}", [*params, *more]
    else:
        source, columns = f"({rows})", columns + ", attempt" * request.superseded
    stretches = _stretches(store.sql(f"select {_SERIES}, {columns} from {source}", params))
    fetched = {}
    for number, run_id, key in series.select("series", "run_id", "key").iter_rows():
        if number not in stretches:
            continue
        own = _joined(stretches[number])
        curve, steps = _Curve(run_id, key, own), own["step"]
        if not (steps[1:] > steps[:-1]).all():
            if with_order:
                curve = curve.take(order.as_logged(repeats.places_in(own), by=[steps]))
            else:  # the stretches may only overlap, with no step repeated
                curve = curve.take(np.argsort(steps, kind="stable"))
                if not np.diff(curve.columns["step"]).all():
                    return _fetched(store, request, series, with_order=True)
        fetched[run_id, key] = curve
    return fetched


def _stretches(points: pl.DataFrame) -> dict[int, list[Columns]]:
    """The rows of each series, uncopied. They come in long sorted stretches: this beats a sort."""
    stretches: dict[int, list[Columns]] = {}
    ends = accumulate(points["series"].chunk_lengths(), initial=0)
    for chunk in (points[start:end] for start, end in pairwise(ends) if end > start):
        columns = {column.name: column.to_numpy() for column in chunk.iter_columns()}
        series, steps = columns.pop("series"), columns["step"]
        starts = np.flatnonzero((series[1:] != series[:-1]) | (steps[1:] < steps[:-1])) + 1
        for start, end in pairwise([0, *starts.tolist(), len(series)]):
            own = {name: column[start:end] for name, column in columns.items()}
            stretches.setdefault(int(series[start]), []).append(own)
    return stretches


def _joined(stretches: list[Columns]) -> Columns:
    if len(stretches) == 1:
        return stretches[0]
    rising = sorted(stretches, key=lambda own: own["step"][0])
    return {name: np.concatenate([own[name] for own in rising]) for name in rising[0]}


def _branches(curve: _Curve) -> Iterator[_Curve]:
    """The live curve, and then what each attempt left behind."""
    if (live := curve.columns.get("live")) is None:
        yield curve
        return
    yield curve.take(live)
    for attempt in _abandoned(curve):
        yield curve.take(~live & (curve.columns["attempt"] == attempt))


def _abandoned(curve: _Curve) -> list[int]:
    """The attempts that have superseded points in a curve."""
    live = curve.columns.get("live")
    return [] if live is None else np.unique(curve.columns["attempt"][~live]).tolist()


def _along(curve: _Curve, request: Request, axis: _Curve | None, started: int) -> _Curve:
    """Add `x`. A metric as the axis gives each point its latest live value up to that step."""
    steps = curve.columns["step"]
    if request.x == "step":
        return curve.adding(x=steps)
    if request.x in _CLOCKS:
        time = curve.columns["time"]
        x = time if request.x == "time" else (time - started) / 1e6
        timed = curve.adding(x=x)
        return timed if (x[1:] >= x[:-1]).all() else timed.take(np.argsort(x, kind="stable"))
    known = next(_branches(axis)).columns if axis else {"step": steps[:0], "value": np.empty(0)}
    before = np.searchsorted(known["step"], steps, side="right") - 1
    placed = curve.take(before >= 0).adding(x=known["value"][before[before >= 0]])
    return replace(placed, early=int((before < 0).sum()))


def _smoothed(curve: _Curve, weight: float) -> _Curve:
    raw = curve.columns["value"]
    return curve.adding(raw=raw, value=thinning.smoothed(raw, weight)) if weight else curve


def _averaged(seeds: list[_Curve], request: Request) -> dict[str, Numbers]:
    """Average seeds at equal steps. Of a seed's repeats at one step, the latest counts."""
    lasts = [_latest(seed) for seed in seeds]
    step, x, value = (np.concatenate([s.columns[c] for s in lasts]) for c in ("step", "x", "value"))
    steps, index, count = np.unique(step, return_inverse=True, return_counts=True)
    with np.errstate(all="ignore"):
        mean = np.bincount(index, value) / count
        std = np.sqrt(np.bincount(index, (value - mean[index]) ** 2) / (count - 1))
    middle = steps if request.x == "step" else (np.bincount(index, x) / count).astype(x.dtype)
    columns = {"step": steps, "x": middle, "mean": mean, "std": std, "count": count}
    rising = np.argsort(middle if request.x in _CLOCKS else steps, kind="stable")
    return {name: column[rising] for name, column in columns.items()}


def _shown(curve: _Curve, request: Request, spiky: str) -> _Curve:
    """Cut a curve to `between`, and thin it so that the spikes in the column `spiky` stay."""
    for passes, end in zip((np.greater_equal, np.less_equal), request.between, strict=True):
        if end is not None:
            inside = passes(curve.columns["x"], end)
            if request.for_drawing and len(inside):
                inside = inside | np.r_[inside[1:], False] | np.r_[False, inside[:-1]]
            curve = curve.take(inside)
    places = curve.columns["step" if request.x_is_metric else "x"]
    if request.points is not None:
        curve = curve.take(thinning.outline(places, curve.columns[spiky], request.points))
    if request.for_drawing:
        size = len(curve.columns["x"])
        curve = curve.adding(total=np.full(size, len(places)), early=np.full(size, curve.early))
    return curve


def _frame(
    curves: list[_Curve], owner: str, request: Request, values: dict[str, Any]
) -> pl.DataFrame:
    schema = {"x": {"step": pl.Int64, "time": _TIME}.get(request.x, pl.Float64), **values}
    schema |= {"total": pl.Int64, "early": pl.Int64} if request.for_drawing else {}
    if not curves:
        return pl.DataFrame(schema={owner: pl.String, "key": pl.String, **schema})
    index = np.repeat(np.arange(len(curves)), [len(curve.columns["x"]) for curve in curves])
    columns = {
        owner: pl.Series([curve.owner for curve in curves]).gather(index),
        "key": pl.Series([curve.key for curve in curves]).gather(index),
    }
    for name, kind in schema.items():
        columns[name] = pl.Series(np.concatenate([c.columns[name] for c in curves])).cast(kind)
    return pl.DataFrame(columns)
