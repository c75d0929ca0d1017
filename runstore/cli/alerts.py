"""`runstore watch` and `stop`: hearing of a run's trouble, and ending it from outside."""

from typing import Annotated

import typer

import runstore
from runstore.cli.options import RunArgument, StoreOption


def stop(
    run: RunArgument,
    wait: Annotated[bool, typer.Option("--wait", help="Return only once it has ended.")] = False,
    store: StoreOption = None,
) -> None:
    """Ask a running run to save and end, on all ranks at one step."""
    opened = runstore.open(store)
    opened.stop(run, wait=wait)
    if (status := opened.run(run).status) == "running":
        print(f"Run {run} has agreed to save and end.")
    else:
        print(f"Run {run} has ended: its status is {status}.")
