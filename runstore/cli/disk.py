"""`runstore du` and `rm`."""

import runstore
from runstore.cli.options import FormatOption, RunsArgument, StoreOption
from runstore.cli.tables import Format, print_table


def du(store: StoreOption = None, form: FormatOption = Format.table) -> None:
    """Show the disk that each run takes, and what deduplication has saved."""
    from rich.filesize import decimal

    found = runstore.open(store).du(progress=True)
    if form is not Format.table:
        print_table(found, form)
        return
    named = found.with_columns(found["run_id"].fill_null("(no run)"))
    print_table(named, form, numbers=decimal)
    total, saved = (decimal(int(found[name].sum())) for name in ("bytes", "deduplicated"))
    print(f"\n{total} in all. Deduplication has saved {saved}.")


def rm(runs: RunsArgument, store: StoreOption = None) -> None:
    """Delete runs. Until gc, undelete brings them back."""
    opened = runstore.open(store)
    for run in dict.fromkeys(runs):
        opened.delete(run)
        print(f"Deleted run {run}.")
    print("Until gc frees the disk, undelete brings a run back.")
