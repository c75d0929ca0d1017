"""`runstore checkpoint` and `runstore alias`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

import runstore
from runstore.cli.options import Command, FormatOption, StoreOption, complete_run
from runstore.cli.tables import Format, print_table
from runstore.errors import InvalidError, NotFoundError, suggestion

if TYPE_CHECKING:
    from runstore import Checkpoint, Store

WhichOption = Annotated[
    str | None, typer.Option(help="Of a run: last, best, a name or a step. [default: last]")
]
IsAliasOption = Annotated[
    bool, typer.Option("--alias", help="RUN is an alias, though a run has that id too.")
]

app = typer.Typer(help="List and export checkpoints.", no_args_is_help=True, rich_markup_mode=None)


@app.command(cls=Command)
def ls(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Only this run's.")] = None,
    store: StoreOption = None,
    form: FormatOption = Format.table,
) -> None:
    """List the checkpoints that can be loaded."""
    opened = runstore.open(store)
    if run is not None:
        opened.run(run)  # a misspelt id is an error, not an empty table
    query = "from checkpoints where run_id = coalesce(?, run_id) order by run_id, step, time"
    print_table(opened.sql(query, [run]), form)


@app.command(cls=Command)
def export(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run's id, or an alias.", autocompletion=complete_run),
    ],
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A .pt or .safetensors file, or with --format a folder."
        ),
    ],
    which: WhichOption = None,
    only: Annotated[
        str | None, typer.Option(metavar="NAME", help="One registered object, such as model.")
    ] = None,
    store: StoreOption = None,
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="huggingface or dcp, for a folder."),
    ] = None,
    max_file_size: Annotated[
        int, typer.Option(metavar="BYTES", help="In a folder. It bounds the memory too.")
    ] = 2_000_000_000,
    is_alias: IsAliasOption = False,
) -> None:
    """Write a checkpoint as files that torch, safetensors or transformers loads."""
    checkpoint = _chosen(runstore.open(store), run, which, is_alias)
    checkpoint.export(path, only, format=form, max_file_size=max_file_size)
    print(f"Exported step {checkpoint.step} of run {checkpoint.run_id} to {path}.")


def alias(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Such as sentiment/release.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]", help="A run's id, or another alias.", autocompletion=complete_run
        ),
    ] = None,
    which: WhichOption = None,
    is_alias: IsAliasOption = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias.")] = False,
    store: StoreOption = None,
    form: FormatOption = Format.table,
) -> None:
    """Give a checkpoint a name in the store, or list such names.

    NAME alone lists the moves of that alias.
    """
    if remove and (name is None or run is not None):
        raise typer.BadParameter("--remove takes the NAME of one alias")
    if run is None and (which is not None or is_alias):
        raise typer.BadParameter("name the RUN that the alias should point to")
    opened = runstore.open(store)
    if name is None:
        query = "select name, run_id, step, time from aliases where is_current order by name"
        print_table(opened.sql(query), form)
    elif remove:
        opened.unalias(name)
        print(f"Removed the alias {name}.")
    elif run is not None:
        (checkpoint := _chosen(opened, run, which, is_alias)).alias(name)
        print(f"{name} now points to step {checkpoint.step} of run {checkpoint.run_id}.")
    elif (moves := opened.sql("from aliases where name = ?", [name])).is_empty():
        opened.checkpoint(name)  # which says why there are none
    else:
        print_table(moves, form)


def _chosen(store: "Store", named: str, which: str | None, is_alias: bool) -> "Checkpoint":
    """Return the checkpoint of a run or an alias. A name that could be either is refused."""

    def by_alias() -> "Checkpoint":
        if which is not None:
            raise typer.BadParameter("an alias points to one checkpoint, so it takes no --which")
        return store.checkpoint(named)

    if is_alias:
        return by_alias()
    query = "select name, bool_or(is_current) from aliases group by name"
    aliases: dict[str, bool] = dict(store.sql(query).rows())
    try:
        stored = store.run(named)
    except NotFoundError as error:
        if named in aliases:
            return by_alias()
        if hint := suggestion(named, filter(aliases.get, aliases)):
            raise NotFoundError(f"there is no run or alias {named!r}{hint}") from error
        raise
    if aliases.get(named) and which is None:
        raise InvalidError(f"{named!r} is both a run and an alias: add --which last, or --alias")
    try:
        return stored.checkpoint("last" if which is None else which)
    except KeyError:
        # Digits are a step, unless they are a name.
        if not (which and re.fullmatch(r"-?[0-9]+", which)):
            raise
        return stored.checkpoint(int(which))
