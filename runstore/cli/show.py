"""The sections of `runstore show`."""

import json

import polars as pl

from runstore.cli.tables import Format, cell, json_rows, print_json, print_table
from runstore.store import Store

_SECTIONS = {
    "config": "select key, text as value from params where run_id = ? order by key",
    "attempts": """
        select attempt, rank, status, exit_code, started_at, ended_at, host, error
        from attempts where run_id = ? order by rank, attempt
    """,
    "metrics": "select * exclude (run_id, rank) from summary where run_id = ? order by key",
    "checkpoints": """
        select step, name, score, is_last, is_best, bytes
        from checkpoints where run_id = ? order by step, time
    """,
    "values": """
        select key, kind, count(*) as count, max(step) as max_step
        from (select run_id, key, step, kind from media
              union all select run_id, key, step, 'text' from texts)
        where run_id = ? group by all order by all
    """,
    "files": "select path, bytes from files where run_id = ? order by path",
}


def print_run(store: Store, run_id: str, form: Format) -> None:
    config = store.run(run_id).config
    run = store.sql("select * exclude (config) from runs where run_id = ?", [run_id])
    sections = {name: store.sql(query, [run_id]) for name, query in _SECTIONS.items()}
    if form is Format.json:
        parts = {name: json_rows(section) for name, section in sections.items()}
        print_json({**json_rows(run)[0], **parts, "config": config})
    elif form is Format.csv:
        print_table(_as_cells({"run": run, **sections}), form)
    else:
        for field, value in run.row(0, named=True).items():
            if value not in (None, []):
                print(f"{field:<13}{cell(value)}")
        for name, section in sections.items():
            if len(section):
                print(f"\n{name.capitalize()}")
                print_table(section, form)


def _as_cells(sections: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """The sections as one table, with a row for each of their cells."""
    cells = [
        (name, number, field, value if isinstance(value, str) else json.dumps(value))
        for name, section in sections.items()
        for number, row in enumerate(json_rows(section))
        for field, value in row.items()
        if value is not None
    ]
    return pl.DataFrame(cells, ["section", "row", "field", "value"], orient="row")
