"""The user's own rules: each row of a query is an alert."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from runstore.errors import QueryError
from runstore.query import strict_json
from runstore.store import Store
from runstore.watch.alert import Alert, Findings, id_of
from runstore.watch.runs import Outline

MAX_ROWS = 100_000  # each is remembered for good


def check(store: Store, query: str) -> None:
    """Raise if the query is misspelt, or is no SELECT. It is not run."""
    try:
        store.sql(f"describe {query}" if query.strip() else query)
    except QueryError as error:
        raise QueryError(f"--when takes one SELECT that can run: {error}") from None


def rows_of(store: Store, query: str) -> list[dict[str, Any]]:
    """Run a rule's query, and return its rows."""
    if len(frame := store.sql(query)) > MAX_ROWS:
        raise QueryError(f"it gives {len(frame):,} rows, and the limit is {MAX_ROWS:,}")
    return frame.to_dicts()


def findings_of(
    rule: str,
    rows: list[dict[str, Any]],
    runs: Mapping[str, Outline],
    projects: Collection[str],
    now: datetime,
) -> Findings:
    """Return an alert for each row of a rule, but for those of other projects' runs."""
    findings = Findings()
    for cells in rows:
        row = strict_json.plain(cells, _in_json)
        run = runs.get(run_id) if isinstance(run_id := row.get("run_id"), str) else None
        if run and not run.is_in(projects):
            continue
        time = cells.get("time")
        if not (isinstance(time, datetime) and time.tzinfo):
            time = (run.active_at or now) if run and not run.is_running else now
        title = str(row.get("title") or "a rule has a new row")
        in_title = ("title", "run_id") if run else ("title",)
        shown = (f"{name} {value}" for name, value in row.items() if name not in in_title)
        findings.alerts.append(
            Alert(
                id_of(rule, row, run and run.started_at),  # an overwritten run is another
                "when",
                time,
                f"Run {run.label}: {title}" if run else title,
                ", ".join(shown),
                run_id if isinstance(run_id, str) else None,
                step if type(step := row.get("step")) is int else None,
                row,
            )
        )
    return findings


def _in_json(value: object) -> object:
    return value if isinstance(value, str | int | None) else str(value)
