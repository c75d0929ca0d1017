"""The subcommands, in the order that --help lists them."""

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

app = typer.Typer(
    help="Look at recorded machine-learning runs.",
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


app.command()(listing.ls)
app.command()(show.show)
app.command()(listing.best)
app.command()(listing.diff)
app.command()(watching.plot)
app.command()(watching.tail)
app.command()(queries.sql)
app.command()(queries.views)
app.command()(ui.ui)
app.command()(labels.rename)
app.command()(labels.tag)
app.command()(labels.edit)
app.command("import")(importing.import_)
app.command()(exports.export)
app.command()(exports.source)
app.command()(remote.push)
app.command()(remote.pull)
app.command()(disk.du)
app.command()(disk.compact)
app.command()(disk.rm)
app.command()(disk.undelete)
app.command()(disk.gc)
app.command()(verify.verify)
app.command(context_settings=execution.SETTINGS)(execution.exec)
app.command()(demo.demo)
app.add_typer(checkpoints.app, name="checkpoint")
