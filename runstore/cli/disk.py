"""`runstore du`, `compact`, `rm`, `undelete` and `gc`."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated

import typer

import runstore
from runstore.cli.options import FormatOption, RunArgument, RunsArgument, StoreOption
from runstore.cli.tables import Format, print_table
from runstore.errors import counted
from runstore.printing import inert

if TYPE_CHECKING:
    from runstore.store import Store


def du(store: StoreOption = None, form: FormatOption = Format.table) -> None:
    """Show the disk that each run takes, and what deduplication has saved."""
    from rich.filesize import decimal

    usage = (opened := runstore.open(store)).du(progress=True)
    if form is not Format.table:
        print_table(usage, form)
        return
    named = usage.with_columns(usage["run_id"].fill_null("(no run)"))
    print_table(named, form, numbers=decimal)
    total, saved = (decimal(int(usage[name].sum())) for name in ("bytes", "deduplicated"))
    print(f"\n{total} in all. Deduplication has saved {saved}.")
    _say_what_aliases_keep(opened)


def compact(store: StoreOption = None) -> None:
    """Move every run's log into Parquet. Safe while runs are being written."""
    moved = runstore.open(store).compact(progress=True)
    print(f"Compacted {counted(moved, 'event')}.")


def rm(runs: RunsArgument, store: StoreOption = None) -> None:
    """Delete runs. Until gc, undelete brings them back."""
    opened = runstore.open(store)
    for run in dict.fromkeys(runs):
        opened.delete(run)
        print(f"Deleted run {run}.")
    print("Until gc frees the disk, undelete brings a run back.")
    _say_what_aliases_keep(opened, runs)


def undelete(
    run: RunArgument,
    replace: Annotated[
        bool, typer.Option("--replace", help="Delete the run that has the id now.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Bring back a run that was deleted or overwritten."""
    runstore.open(store).undelete(run, replace=replace)
    print(f"Run {run} is back.")


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    store: StoreOption = None,
) -> None:
    """Remove deleted runs for good, and every blob that nothing needs."""
    from rich.filesize import decimal

    collected = (opened := runstore.open(store)).gc(dry_run=dry_run, progress=True)
    verb = "Would remove" if dry_run else "Removed"
    print(f"{verb} {counted(collected.files, 'file')}, {decimal(collected.bytes)}.")
    if collected.runs:
        print(f"Deleted or overwritten runs: {', '.join(collected.runs)}")
        _say_what_aliases_keep(opened, collected.runs)


def _say_what_aliases_keep(store: "Store", runs: Collection[str] | None = None) -> None:
    """Name the aliases that point into these runs, or else into all that are deleted."""
    current = store.sql("select name, run_id, step from aliases where is_current order by name")
    if runs is None and not current.is_empty():
        runs = set(current["run_id"]) - set(store.sql("select run_id from runs")["run_id"])
    for name, run, step in current.rows():
        if runs and run in runs:
            print(
                f"The alias {inert(name)} keeps step {step} of run {run} on the disk, until: "
                f"runstore alias {inert(name)} --remove"
            )
