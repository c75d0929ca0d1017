"""`runstore exec`, `ui` and `demo`, each of which starts a program."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import runstore
from runstore import naming
from runstore.cli.options import StoreOption
from runstore.errors import InvalidError

# All from the script's name on belongs to the script.
EXEC_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def exec(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]", help="As after python: -m MODULE serves too."),
    ],
    store: StoreOption = None,
) -> None:
    """Run a script with wandb, Comet and TensorBoard's writer recording into the store."""
    from runstore import compat

    if not os.path.exists(first := arguments[0]) and (program := shutil.which(first)):
        raise InvalidError(
            f"{program} is a program, and exec takes what would follow python: a script, or -m "
            "MODULE, as in runstore exec -m torch.distributed.run train.py"
        )
    os.environ["RUNSTORE_DIR"] = str(naming.locate(store))
    if (home := Path(runstore.__file__).parent.parent) == Path.cwd():  # a clone, not installed
        paths = filter(None, [os.getenv("PYTHONPATH"), str(home)])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    compat.install()
    command = [sys.executable, *arguments]
    if os.name == "nt":  # where exec would return to the shell at once
        import subprocess

        raise typer.Exit(subprocess.call(command))
    os.execv(sys.executable, command)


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
    from runstore.dashboard.store import DashboardStore

    opened = DashboardStore(store)
    server = Server(opened, host, port, token=token, names=allow_host or (), prefix=prefix)
    print(f"The dashboard is at {server.url}", flush=True)
    with suppress(KeyboardInterrupt):
        server.run()


def demo(store: StoreOption = None) -> None:
    """Train a small sweep, kill one run, resume it, and query the results."""
    from runstore.demo import run_demo

    run_demo(store)
