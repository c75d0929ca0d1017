"""How a store and a run look in a notebook."""

from collections.abc import Collection
from typing import Any

from runstore import markup
from runstore.history.state.snapshot import Snapshot
from runstore.query.analysis.selection import Views
from runstore.query.cache import summary_views
from runstore.values.config.plain import leaves


def of_store(store: Views, address: str) -> str:
    """Return the HTML card of a store: its runs by status, and the newest of them."""
    counts = store.sql("select status, count(*) from runs group by all order by all").rows()
    title, total = f"Store at {address}", sum(count for _, count in counts)
    if not total:
        return markup.card(title, {"No runs yet. Start one with": "runstore.init()"})
    newest = store.sql(
        "select run_id, project, name, status, step, started_at from runs "
        f"order by started_at desc, run_id limit {markup.MAX_ROWS}"
    )
    table = markup.table(newest.columns, newest.rows(), total)
    return markup.card(title, {"runs": total, **dict(counts)}, table)


def of_run(run: Snapshot, title: str) -> str:
    """Return the HTML card of a run: its labels, config, metrics, checkpoints and values."""

    def rows(view: str, *columns: str) -> list[list[object]]:
        places = list(map(summary_views.VIEWS[view][1].names.index, columns))
        return [[row[place] for place in places] for row in summary_views.rows_of(run, view)]

    def table(heads: list[str], cells: Collection[Any]) -> markup.Html:
        return markup.table(heads, cells, len(cells)) if cells else markup.Html()

    names, ended = ("status", "step", "attempts", "project"), run.deciding_attempt.ended
    facts = dict(zip(names, rows("runs", *names)[0], strict=True))
    facts |= {"name": run.metadata.name, "group": run.metadata.group}
    facts |= {"tags": ", ".join(run.metadata.tags), "error": ended.error if ended else None}
    config = {key: summary_views.text_of(value) for key, value in leaves(run.metadata.config)}
    checkpoints = rows("checkpoints", "step", "score", "name", "is_best")[::-1]
    others = {key: stats.last_step for (key, _), stats in run.records.stats["values"].items()}
    return markup.card(
        title,
        facts,
        markup.entries("config", config),
        table(["metric", "last", "min", "max"], rows("summary", "key", "last", "min", "max")),
        table(["checkpoint", "score", "name", "is_best"], checkpoints),
        table(["value", "step"], others.items()),
    )
