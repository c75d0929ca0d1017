"""`runstore exec`, `check-resume`, `ui` and `demo`, each of which starts a program."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import runstore
from runstore import naming
from runstore.cli.options import StoreOption
from runstore.errors import InvalidError
from runstore.printing import inert

# All from the script's name on belongs to the script.
SCRIPT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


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
    _share_the_package()
    compat.install()
    command = [sys.executable, *arguments]
    if os.name == "nt":  # where exec would return to the shell at once
        import subprocess

        raise typer.Exit(subprocess.call(command))
    os.execv(sys.executable, command)


def check_resume(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]", help="Or a launcher, as in torchrun ... SCRIPT."),
    ],
    timeout: Annotated[
        float | None, typer.Option(min=1, metavar="SECONDS", help="For each start of the script.")
    ] = None,
) -> None:
    """Prove that a script resumes exactly, in a scratch store.

    The exit code is 0 if it does, 1 if it does not, and 2 if that could not be told.
    """
    from runstore.proof.checking import check
    from runstore.record.process.ranks import place_of

    first = arguments[0]
    is_python = first.startswith("-") or first.endswith(".py") or not shutil.which(first)
    if is_python and not (first.startswith("-") or os.path.exists(first)):
        raise typer.BadParameter(f"there is no script or program {first!r}")
    if place_of(None, None).world_size != 1:
        raise typer.BadParameter("put the launcher last: runstore check-resume torchrun ... SCRIPT")
    _share_the_package()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    result = check([sys.executable] * is_python + arguments, timeout)
    print("\n".join(map(inert, result.lines)))
    raise typer.Exit(result.code)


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
    """Serve the dashboard, until Ctrl-C. It writes nothing to the store but named views."""
    from runstore.dashboard.server import Server
    from runstore.dashboard.store import DashboardStore
    from runstore.printing import notify

    opened = DashboardStore(store)
    server = Server(opened, host, port, token=token, names=allow_host or (), prefix=prefix)
    print(f"The dashboard is at {server.url}", flush=True)
    if not opened.path.exists():
        notify(f"there is no store at {opened.path} yet: the page waits for its first run")
    with suppress(KeyboardInterrupt):
        server.run()


def demo(store: StoreOption = None) -> None:
    """Train a small sweep, kill one run, resume it, and query the results."""
    from runstore.demo import run_demo

    run_demo(store)


def _share_the_package() -> None:
    """Let the programs that are started import this copy of runstore."""
    if (home := Path(runstore.__file__).parent.parent) == Path.cwd():  # a clone, not installed
        paths = filter(None, [os.getenv("PYTHONPATH"), str(home)])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
