"""How much each setting of a sweep moves its result."""

import math
from typing import Any

import polars as pl
from msgspec.structs import replace

from runstore.dashboard import downloads, listing
from runstore.query.analysis.selection import where
from runstore.store import Store


def ranked(store: Store, asked: listing.Matching) -> dict[str, Any]:
    """Rank the settings that vary by the share that each explains of the field that is sorted by.

    Values are told apart as on the page's axes: None is like no value, and 0 like 0.0.
    It also gives the numbers of the `runs` that count, and of those `without` a finite result.
    """
    runs = listing.sweep(store, replace(asked, columns=(asked.sort,)))["runs"]
    cells = [(run["run_id"], *run["cells"]) for run in runs]
    finite = [(i, float(v)) for i, v in cells if isinstance(v, int | float) and math.isfinite(v)]
    results = pl.DataFrame(finite, {"run_id": pl.String, "result": pl.Float64}, orient="row")
    results = results.with_columns(pl.col("result").rank())  # so that no outlier decides
    test, params = where(run_id=[run["run_id"] for run in runs])
    query = f"""
        select key, run_id, any_value(number) as number, any_value(text) as text
        from params where {test} and text is not null group by key, run_id
    """
    settings = []
    for (key,), entry in store.sql(query, params).partition_by("key", as_dict=True).items():
        shown = {e["text"]: repr(listing.setting(e)) for e in entry.unique("text").to_dicts()}
        if (values := len(set(shown.values())) + (len(entry) < len(runs))) > 1:
            levels = entry.with_columns(pl.col("text").replace(shown))
            share = _explained(results.join(levels, "run_id", "left"))
            settings.append({"key": key, "values": values, "share": share})
    settings.sort(key=lambda each: (each["share"] is None, -(each["share"] or 0), each["key"]))
    return {"settings": settings, "runs": len(finite), "without": len(runs) - len(finite)}


def csv(store: Store, asked: listing.Matching) -> downloads.Attachment:
    """Send that ranking as CSV."""
    columns = {"key": pl.String, "values": pl.Int64, "share": pl.Float64}
    return downloads.csv([pl.DataFrame(ranked(store, asked)["settings"], pl.Schema(columns))])


def _explained(runs: pl.DataFrame) -> float | None:
    """Epsilon squared: the variance between a setting's values, less what chance alone would give.

    Many numbers are first put into a few bins of equal size. It is None if each run is alone.
    """
    level, bins = pl.col("text"), max(2, math.isqrt(len(runs)))
    if runs["number"].n_unique() > bins + 1:
        place = (pl.col("number").rank("min") - 1) * bins // pl.col("number").count()
        level = pl.coalesce(pl.format("bin {}", place), level)
    result = pl.col("result")
    groups = runs.group_by(level).agg(within=((result - result.mean()) ** 2).sum())
    if len(groups) >= len(runs):
        return None
    variance: Any = runs["result"].var()
    unexplained = float(groups["within"].sum()) / (len(runs) - len(groups))
    return max(0.0, 1 - unexplained / variance) if variance else 0.0
