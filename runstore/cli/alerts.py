"""`runstore watch` and `stop`: hearing of a run's trouble, and ending it from outside."""

from datetime import timedelta
from typing import Annotated

import typer

import runstore
from runstore.cli.options import ProjectOption, RunArgument, StoreOption

# Typer's own message would quote a stray argument, which may be a URL with a secret.
WATCH_SETTINGS = {"allow_extra_args": True}

_YEAR = 365 * 86400  # seconds


def watch(
    context: typer.Context,
    notify: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", envvar="RUNSTORE_NOTIFY", help="Send through Apprise. Repeatable."
        ),
    ] = None,
    commands: Annotated[
        list[str] | None,
        typer.Option("--exec", metavar="COMMAND", help="Run it for each alert. Repeatable."),
    ] = None,
    when: Annotated[
        list[str] | None, typer.Option(metavar="SQL", help="Each new row is an alert. Repeatable.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Look once and exit, as from cron.")] = False,
    every: Annotated[float, typer.Option(metavar="SECONDS", help="The pause between looks.")] = 30,
    stall: Annotated[
        float | None,
        typer.Option(
            metavar="MINUTES",
            help="How long a run may log nothing; 0 for ever. [default: 60, more for a slow run]",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A metric that may be NaN; * is a wildcard. Repeatable."),
    ] = None,
    project: ProjectOption = None,
    store: StoreOption = None,
) -> None:
    """Tell of runs that crash, fail, stall, log a NaN, resume inexactly or raise an alert.

    Each alert is told once, also across restarts. The first start looks back 24 hours. Without
    --notify or --exec, alerts are printed.
    """
    from runstore.store import PolledStore
    from runstore.watch.destinations import Command, Destination, Service, Terminal
    from runstore.watch.rules import Settings
    from runstore.watch.watcher import Watcher

    if context.args:
        raise typer.BadParameter("watch takes only options: give a URL with --notify")
    if not 0 < every <= _YEAR:
        raise typer.BadParameter("--every takes seconds, above 0 and up to a year")
    if stall is not None and not 0 <= stall * 60 <= _YEAR:
        raise typer.BadParameter("--stall takes minutes, from 0 up to a year")
    destinations: list[Destination] = [
        *(Service(url, number) for number, url in enumerate(notify or (), start=1)),
        *(Command(line, number) for number, line in enumerate(commands or (), start=1)),
    ]
    settings = Settings(None if stall is None else timedelta(minutes=stall), ignore or ())
    opened = PolledStore(store, every)
    watcher = Watcher(opened, destinations or [Terminal()], settings, when or (), project or ())
    if not once:
        watcher.forever(every)
    raise typer.Exit(0 if watcher.look() else 1)


def stop(
    run: RunArgument,
    wait: Annotated[bool, typer.Option("--wait", help="Return only once it has ended.")] = False,
    store: StoreOption = None,
) -> None:
    """Ask a running run to save and end, on all ranks at one step."""
    opened = runstore.open(store)
    opened.stop(run, wait=wait)
    if (status := opened.run(run).status) == "running":
        print(f"Run {run} has agreed to stop.")
    else:
        print(f"Run {run} has ended: its status is {status}.")
