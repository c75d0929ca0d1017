"""The subcommands, in the order that --help lists them."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import runstore
from runstore.cli import checkpoints, listing, programs
from runstore.cli.alerts import WATCH_SETTINGS, stop, watch
from runstore.cli.disk import compact, du, gc, rm, undelete
from runstore.cli.interchange import export, import_, source
from runstore.cli.labels import edit, rename, tag
from runstore.cli.options import Command
from runstore.cli.queries import sql, views
from runstore.cli.remote import pull, push
from runstore.cli.show import show
from runstore.cli.verify import verify
from runstore.cli.watching import plot, tail

_COMMANDS: list[Callable[..., None]] = [
    *(listing.ls, show, listing.best, listing.seeds, listing.diff, listing.diverge, plot, tail),
    *(sql, views, programs.ui),
    *(watch, stop),
    *(rename, tag, edit, checkpoints.alias),
    *(import_, export, source, push, pull),
    *(du, compact, rm, undelete, gc, verify),
    *(programs.exec, programs.check_resume, programs.demo),
]
_SETTINGS: dict[object, dict[str, Any]] = {
    programs.exec: programs.SCRIPT_SETTINGS,
    programs.check_resume: programs.SCRIPT_SETTINGS,
    watch: WATCH_SETTINGS,
}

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


for command in _COMMANDS:
    name = command.__name__.rstrip("_").replace("_", "-")
    app.command(name, cls=Command, context_settings=_SETTINGS.get(command))(command)
app.add_typer(checkpoints.app, name="checkpoint")
