"""`runstore ui`."""

from contextlib import suppress
from typing import Annotated

import typer

import runstore
from runstore.cli.options import StoreOption


def ui(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="[default: 6116, or the next free one]"),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Beyond loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="RUNSTORE_UI_TOKEN", help="Asks for this token, on loopback too."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another name to answer to, as a proxy's. Repeatable."),
    ] = None,
    prefix: Annotated[
        str, typer.Option(metavar="PATH", help="For a proxy that passes its path on.")
    ] = "",
    store: StoreOption = None,
) -> None:
    """Serve the dashboard, until Ctrl-C. It only reads the store."""
    from runstore.dashboard.server import Server

    opened = runstore.open(store)
    server = Server(opened, host, port, token=token, names=allow_host or (), prefix=prefix)
    print(f"The dashboard is at {server.url}", flush=True)
    with suppress(KeyboardInterrupt):
        server.run()
