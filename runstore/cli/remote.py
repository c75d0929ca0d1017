"""`runstore push` and `runstore pull`."""

from typing import TYPE_CHECKING, Annotated

import typer

from runstore.cli.options import StoreOption
from runstore.errors import counted

if TYPE_CHECKING:
    from runstore.remote.replicate.transfer import Copied

_WHERE = "A folder, or s3://BUCKET/PREFIX."

RunsOption = Annotated[
    list[str] | None, typer.Option("--run", metavar="RUN", help="Only this run. Repeatable.")
]
NoCheckpointsOption = Annotated[
    bool, typer.Option("--no-checkpoints", help="Leave the state of checkpoints out.")
]


def push(
    dest: Annotated[str, typer.Argument(metavar="DEST", help=_WHERE)],
    runs: RunsOption = None,
    no_checkpoints: NoCheckpointsOption = False,
    store: StoreOption = None,
) -> None:
    """Copy what is new to another store. Safe to interrupt and repeat."""
    from runstore.remote.backends import address
    from runstore.remote.replicate import transfer

    _print("Pushed", transfer.push(address.locate(store), dest, runs or None, not no_checkpoints))


def pull(
    src: Annotated[str, typer.Argument(metavar="SRC", help=_WHERE)],
    runs: RunsOption = None,
    no_checkpoints: NoCheckpointsOption = False,
    store: StoreOption = None,
) -> None:
    """Copy what is new from another store into this one, which is made if need be."""
    from runstore.remote.backends import address
    from runstore.remote.replicate import transfer

    _print("Pulled", transfer.pull(address.locate(store), src, runs or None, not no_checkpoints))


def _print(verb: str, copied: "Copied") -> None:
    from rich.filesize import decimal

    if not copied.files:
        print("Nothing is new.")
        return
    runs, files = counted(len(copied.runs), "run"), counted(copied.files, "file")
    print(f"{verb} {runs if copied.runs else 'the store log'}: {files}, {decimal(copied.bytes)}.")
