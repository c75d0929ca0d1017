"""The subcommands, in the order that --help lists them."""

from functools import partial
from typing import Annotated

import typer

import runstore
from runstore.cli import (
    checkpoints,
    demo,
    disk,
    execution,
    exports,
    importing,
    labels,
    listing,
    queries,
    remote,
    show,
    ui,
    verify,
    watching,
)
from runstore.cli.help import Command

app = typer.Typer(
    help="Query, plot, copy and look after recorded machine-learning runs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"runstore {runstore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


command = partial(app.command, cls=Command)
command()(listing.ls)
command()(show.show)
command()(listing.best)
command()(listing.diff)
command()(watching.plot)
command()(watching.tail)
command()(queries.sql)
command()(queries.views)
command()(ui.ui)
command()(labels.rename)
command()(labels.tag)
command()(labels.edit)
command("import")(importing.import_)
command()(exports.export)
command()(exports.source)
command()(remote.push)
command()(remote.pull)
command()(disk.du)
command()(disk.compact)
command()(disk.rm)
command()(disk.undelete)
command()(disk.gc)
command()(verify.verify)
command(context_settings=execution.SETTINGS)(execution.exec)
command()(demo.demo)
app.add_typer(checkpoints.app, name="checkpoint")
