"""`runstore rename`, `tag` and `edit`. The run may be running."""

from collections.abc import Container, Iterable
from typing import Annotated, Any

import typer

import runstore
from runstore.cli.options import RunArgument, StoreOption, complete_run, value_of
from runstore.errors import NotFoundError, check_known, counted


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
    run: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="The runs' ids.", autocompletion=complete_run),
    ] = None,
    group: Annotated[str | None, typer.Option(help="The new group.")] = None,
    notes: Annotated[str | None, typer.Option(help="The new notes.")] = None,
    store: StoreOption = None,
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="The project to move the runs to.")
    ] = None,
    config: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A config entry's right value. Repeatable."),
    ] = None,
    key: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="A key to rename. Repeatable.")
    ] = None,
    hide: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A key to hide. Repeatable.")
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(metavar="SQL", help="Chooses the runs, by a condition on the view runs."),
    ] = None,
) -> None:
    """Change the group or notes of runs, or correct their project, config or keys.

    If one run refuses the edit, none is changed.
    """
    from runstore.history.maintenance import correcting, editing
    from runstore.query.runs.stored_run import snapshot_of

    if (group, notes, project) == (None, None, None) and not (config or key or hide):
        raise typer.BadParameter("give --group, --notes, --project, --config, --key or --hide")
    if bool(run) == (where is not None):
        raise typer.BadParameter("choose the runs either by their ids or with --where")
    opened = runstore.open(store)
    run_ids = run or opened.sql(f"select run_id from runs where {where}")["run_id"].to_list()
    if not run_ids:
        raise NotFoundError(f"no run matches {where}")
    runs = [snapshot_of(opened.run(run_id)) for run_id in dict.fromkeys(run_ids)]
    known = {name.text for each in runs for name in correcting.names_of(each)} if key else ()
    renames = [_split(text, "--key takes OLD=NEW", known) for text in key or ()]
    entries = [_split(text, "--config takes KEY=VALUE") for text in config or ()]
    wanted = correcting.Edit.of(
        editing.labels_of(None, group, notes, None),
        project,
        _once_each([(name, value_of(text)) for name, text in entries]),
        _once_each([*renames, *((name, None) for name in hide or ())]),
    )
    done = correcting.apply(wanted, runs)
    rest = f", and left {len(runs) - len(done):,} with nothing to change" * (len(done) < len(runs))
    print(f"Edited {counted(len(done), 'run')}{rest}.")


def _split(text: str, rule: str, known: Container[str] = ()) -> tuple[str, str]:
    """Cut at the "=" that follows a known key, or else at the first. A key may hold one too."""
    pairs = [(text[:at], text[at + 1 :]) for at, char in enumerate(text) if at and char == "="]
    if not pairs:
        raise typer.BadParameter(f"{rule}, not {text!r}")
    return next((pair for pair in reversed(pairs) if pair[0] in known), pairs[0])


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise typer.BadParameter(f"{name!r} is given twice")
        result[name] = value
    return result
