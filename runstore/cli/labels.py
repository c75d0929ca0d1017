"""`runstore rename`, `tag` and `edit`. The run may be running."""

from typing import Annotated

import typer

import runstore
from runstore.cli.options import RunArgument, StoreOption
from runstore.errors import check_known


def rename(
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Any text.")],
    store: StoreOption = None,
) -> None:
    """Change a run's name. Its id stays."""
    runstore.open(store).run(run).edit(name=name)


def tag(
    run: RunArgument,
    tags: Annotated[list[str], typer.Argument(metavar="TAG...", help="Any text.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take them off instead.")] = False,
    store: StoreOption = None,
) -> None:
    """Add tags to a run, or remove them."""
    stored = runstore.open(store).run(run)
    had = stored.tags
    check_known(f"run {run!r} has no tag", tags if remove else (), had)
    stored.edit(tags=[name for name in had if name not in tags] if remove else [*had, *tags])


def edit(
    run: RunArgument,
    group: Annotated[str | None, typer.Option(help="The new group.")] = None,
    notes: Annotated[str | None, typer.Option(help="The new notes.")] = None,
    store: StoreOption = None,
) -> None:
    """Change a run's group or notes."""
    if group is None and notes is None:
        raise typer.BadParameter("give --group or --notes")
    runstore.open(store).run(run).edit(group=group, notes=notes)
