"""`runstore show`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import runstore
from runstore.cli.options import FormatOption, RunArgument, StoreOption
from runstore.cli.tables import Format, cell, json_rows, print_json, print_table

if TYPE_CHECKING:
    import polars as pl

_SECTIONS = {
    "config": "select key, text as value from params where run_id = ? order by key",
    "attempts": """
        select attempt, rank, status, exit_code, started_at, ended_at, host, error
        from attempts where run_id = ? order by rank, attempt
    """,
    "resumes": "select * exclude (run_id) from resumes where run_id = ? order by rank, attempt",
    "metrics": "select * exclude (run_id, rank) from summary where run_id = ? order by key",
    "checkpoints": """
        select step, name, score, is_last, is_best, bytes
        from checkpoints where run_id = ? order by step, time
    """,
    "values": """
        select key, kind, count(*) as count, max(step) as max_step
        from (select key, step, kind from media where run_id = $1
              union all select key, step, 'text' from texts where run_id = $1)
        group by all order by all
    """,
    "files": "select path, bytes from files where run_id = ? order by path",
}


def show(run: RunArgument, store: StoreOption = None, form: FormatOption = Format.table) -> None:
    """Show one run: its status, config, attempts, metrics and checkpoints."""
    opened = runstore.open(store)
    config = opened.run(run).config
    about = opened.sql("select * exclude (config) from runs where run_id = ?", [run])
    sections = {name: opened.sql(query, [run]) for name, query in _SECTIONS.items()}
    if form is Format.json:
        rows = {name: json_rows(section) for name, section in sections.items()}
        print_json({**json_rows(about)[0], **rows, "config": config})
    elif form is not Format.table:
        print_table(_as_cells({"run": about, **sections}), form)
    else:
        for field, value in about.row(0, named=True).items():
            if value not in (None, []):
                print(f"{field:<13}{cell(value)}")
        for name, section in sections.items():
            if len(section):
                print(f"\n{name.capitalize()}")
                print_table(section, form)


def _as_cells(sections: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """The sections as one table, with a row for each of their cells."""
    import polars as pl

    cells = [
        (name, number, field, value if isinstance(value, str) else json.dumps(value))
        for name, section in sections.items()
        for number, row in enumerate(json_rows(section))
        for field, value in row.items()
        if value is not None
    ]
    return pl.DataFrame(cells, ["section", "row", "field", "value"], orient="row")
