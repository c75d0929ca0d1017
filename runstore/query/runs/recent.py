"""The newest runs, and the last events of one."""

import json

from runstore.errors import InvalidError, check_known
from runstore.events import EVENTS
from runstore.query.analysis.selection import Views, only, where
from runstore.query.analysis.times import as_datetime
from runstore.query.runs.event_stream import Event


def runs_with(store: Views, key: str, among: list[str] | None) -> list[str]:
    """Return the runs that have logged a metric, oldest first."""
    query = """
        select run_id from summary join runs using (run_id) where key = ?
        order by started_at, run_id
    """
    return only(store.sql(query, [key]), among)["run_id"].to_list()


def events(store: Views, run_id: str, types: list[str], count: int) -> list[Event]:
    """Return a run's last `count` events of those types, by the clock."""
    check_known("there is no event type", types, EVENTS, InvalidError)
    test, params = where(run_id=[run_id], type=types)
    if "metrics" in types:  # so that not every call of a long run is made into JSON
        query = "select distinct time from all_metrics where run_id = ? order by time desc limit ?"
        times = store.sql(query, [run_id, count])["time"].dt.epoch("us")
        if len(times) == count > 0:
            test, params = f"{test} and time >= ?", [*params, as_datetime(times[-1])]
    query = f"from events where {test} order by time desc, attempt desc, seq desc limit ?"
    last = store.sql(query, [*params, count]).reverse()
    return [Event._make([*row[:-1], json.loads(row[-1])]) for row in last.iter_rows()]
