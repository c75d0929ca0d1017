"""How a store and a run look in a notebook."""

from runstore import markup
from runstore.history.state.snapshot import Snapshot
from runstore.query.analysis.selection import Tables
from runstore.query.cache import summary_views
from runstore.values.config.plain import leaves


def of_store(store: Tables, address: str) -> str:
    counts = store.sql("select status, count(*) from runs group by all order by all").rows()
    total = sum(count for _, count in counts)
    if not total:
        return markup.card(
            f"Store at {address}", {"No runs yet. Start one with": "runstore.init()"}
        )
    newest = store.sql(
        "select run_id, project, name, status, step, started_at from runs "
        f"order by started_at desc, run_id limit {markup.MAX_ROWS}"
    )
    table = markup.table(newest.columns, newest.rows(), total)
    return markup.card(f"Store at {address}", {"runs": total, **dict(counts)}, table)


def of_run(run: Snapshot, title: str) -> str:
    def rows(view: str) -> list[dict[str, object]]:
        make, schema = summary_views.VIEWS[view]
        return [dict(zip(schema.names, row, strict=True)) for row in make(run)]

    def table(view: str, *columns: str, last_first: bool = False) -> markup.Html:
        found = [[row[name] for name in columns] for row in rows(view)][:: -1 if last_first else 1]
        heads = [{"summary": "metric", "checkpoints": "checkpoint"}[view], *columns[1:]]
        return markup.table(heads, found, len(found)) if found else markup.Html()

    (about,) = rows("runs")
    facts = {name: about[name] for name in ("status", "step", "attempts", "project")}
    facts |= {"name": run.metadata.name, "group": run.metadata.group}
    facts |= {"tags": ", ".join(run.metadata.tags), "error": _error(run)}
    config = {key: summary_views.text_of(value) for key, value in leaves(run.metadata.config)}
    others = {key: found.last_step for (key, _), found in run.records.stats["values"].items()}
    return markup.card(
        title,
        facts,
        markup.entries("config", config),
        table("summary", "key", "last", "min", "max"),
        table("checkpoints", "step", "score", "name", "is_best", last_first=True),
        markup.table(["value", "step"], others.items(), len(others)) if others else markup.Html(),
    )


def _error(run: Snapshot) -> str | None:
    return ended.error if (ended := run.deciding_attempt.ended) else None
