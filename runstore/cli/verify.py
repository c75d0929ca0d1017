"""`runstore verify`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from runstore.cli.options import FormatOption, StoreOption
from runstore.cli.tables import Format, print_table
from runstore.printing import inert

DAMAGED, LOST = 3, 4  # exit codes; 1 is an error and 2 a misuse, as for every command

_DAMAGED = (
    "The store is damaged: see --repair. If another store has the run, first try `runstore pull "
    "SRC --run RUN`: it replaces damaged blobs, whose checkpoints a repair would drop for good."
)


def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Quarantine damaged files, and mend what can be.")
    ] = False,
    store: StoreOption = None,
    form: FormatOption = Format.table,
) -> None:
    """Check every file against its checksum.

    Exits with 0 if the store is valid, with 3 if it has damage that is not repaired, and with 4
    if it is repaired and something was lost.
    """
    import polars as pl

    from runstore.query import integrity

    problems = integrity.verify(store, repair, progress=True)
    if form is Format.table:  # the cells are sentences, which a table would cut
        for problem in problems:
            state = "found" if not problem.repaired else "lost" if problem.cost else "repaired"
            whose = f"run {problem.run_id}: " if problem.run_id else ""  # not in a blob's path
            cost = problem.cost or "nothing is lost"
            print(inert(f"{state}: {whose}{problem.path}: {problem.fault}; {cost}"))
    else:
        texts = dict.fromkeys(["run_id", "path", "fault", "cost"], pl.String)
        rows = [asdict(problem) | {"path": str(problem.path)} for problem in problems]
        print_table(pl.DataFrame(rows, {**texts, "repaired": pl.Boolean}), form)
    if not all(problem.repaired for problem in problems):
        code = DAMAGED
        verdict = "Not all could be repaired." if repair else _DAMAGED
    elif any(problem.cost for problem in problems):
        code, verdict = LOST, "The store is valid, but for what was lost."
    else:
        code, verdict = 0, "The store is valid."
    print(verdict, file=sys.stdout if form is Format.table else sys.stderr)
    raise typer.Exit(code)
