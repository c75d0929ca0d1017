"""`runstore exec`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

import runstore
from runstore.cli.options import StoreOption
from runstore.errors import InvalidError

# All from the script's name on belongs to the script.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def exec(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]", help="As after python: -m MODULE serves too."),
    ],
    store: StoreOption = None,
) -> None:
    """Run a script with wandb, Comet and TensorBoard's writer recording into the store."""
    from runstore import compat
    from runstore.storage import root

    if not os.path.exists(first := arguments[0]) and (program := shutil.which(first)):
        raise InvalidError(
            f"{program} is a program, and exec takes what would follow python: a script, or -m "
            "MODULE, as in runstore exec -m torch.distributed.run train.py"
        )
    os.environ["RUNSTORE_DIR"] = str(root.locate(store))
    if (home := Path(runstore.__file__).parent.parent) == Path.cwd():  # a clone, not installed
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.getenv("PYTHONPATH"), str(home)])
        )
    compat.install()
    command = [sys.executable, *arguments]
    if os.name == "nt":  # where exec would return to the shell at once
        import subprocess

        raise typer.Exit(subprocess.call(command))
    os.execv(sys.executable, command)
