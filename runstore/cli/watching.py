"""`runstore tail` and `plot`: watching runs from a terminal."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

import runstore
from runstore.cli import options
from runstore.cli.tables import cell
from runstore.printing import inert

if TYPE_CHECKING:
    from runstore.query.runs.event_stream import Event

_SHOWN = ["metrics", "console", "text", "media", "alerted"]
_SHOWN += ["started", "restored", "rewound", "checkpointed", "ended"]
_MAX_CURVES = 8


def tail(
    run: options.RunArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run ends.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, metavar="N", help="How many to begin with.")
    ] = 10,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="Only console, metrics, ... Repeatable."),
    ] = None,
    store: options.StoreOption = None,
) -> None:
    """Print the last of what a run has logged and printed."""
    from runstore.query.runs import recent

    opened, wanted = runstore.open(store), types or _SHOWN
    stored = opened.run(run)
    # Begun before the look back, so that no event falls between the two.
    coming = opened.follow(run, until_done=True) if follow else ()
    printed: dict[tuple[int, int], int] = {}  # the highest seq of each log
    for event in recent.events(opened, run, wanted, lines):
        log = event.rank, event.attempt
        printed[log] = max(event.seq, printed.get(log, -1))
        _print(event)
    for event in coming:
        if event.type in wanted and event.seq > printed.get((event.rank, event.attempt), -1):
            _print(event)
    if follow:
        print(f"Run {run} is not running: its status is {stored.status}.", file=sys.stderr)


def plot(
    key: Annotated[str, typer.Argument(metavar="KEY", help="The metric.")],
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help=f"[default: the newest {_MAX_CURVES}]",
            autocompletion=options.complete_run,
        ),
    ] = None,
    x: Annotated[
        str, typer.Option("--x", metavar="AXIS", help="step, time, elapsed or a metric.")
    ] = "step",
    smooth: Annotated[float, typer.Option(metavar="WEIGHT", help="From 0 to below 1.")] = 0,
    log: Annotated[bool, typer.Option("--log", help="A logarithmic y axis.")] = False,
    by: options.ByOption = None,
    crashed: options.CrashedOption = False,
    project: options.ProjectOption = None,
    tag: options.TagOption = None,
    status: options.StatusOption = None,
    config: options.ConfigOption = None,
    store: options.StoreOption = None,
) -> None:
    """Draw a metric's curves in the terminal."""
    from rich.console import Console

    from runstore.display.terminal import chart
    from runstore.query.analysis import listing
    from runstore.query.runs import recent

    opened, console = runstore.open(store), Console(highlight=False)
    listing.check_logged(opened, [key] if x in ("step", "time", "elapsed") else [key, x])
    chosen, title = options.chosen(opened, runs, options.filters(project, tag, status, config)), key
    if not (runs or by):
        chosen = recent.runs_with(opened, key, chosen)
        if len(chosen) > _MAX_CURVES:
            title += f", in the newest {_MAX_CURVES} of {len(chosen):,} runs"
            chosen = chosen[-_MAX_CURVES:]
    most = max(4 * console.width, 4)
    curves = opened.curves(key, chosen, x=x, smooth=smooth, points=most, by=by, crashed=crashed)
    plain = console.no_color or not (console.color_system and console.encoding.startswith("utf"))
    height = min(max(console.height - 14, 8), 24)
    print(inert(title))
    drawn = chart(curves, console.width, height, log=log, plain=plain, label=inert)
    console.print(drawn, soft_wrap=True)


def _print(event: Event) -> None:
    rank = f"rank {event.rank}  " if event.rank else ""
    print(f"{event.time:%H:%M:%S}  {rank}{inert(_described(event))}", flush=True)


def _described(event: Event) -> str:
    fields = {name: v for name, v in event.payload.items() if name not in ("type", "time")}
    step = f"step {event.step}"
    match event.type:
        case "metrics" | "system":
            values = (f"{key} {cell(float(value))}" for key, value in fields["values"].items())
            return "  ".join([event.type if event.step is None else step, *values])
        case "console":
            return f"{level} {fields['text']}" if (level := fields.get("level")) else fields["text"]
        case "text":
            return f"{step}  {fields['key']} {fields['text']}"
        case "media":
            return f"{step}  {fields['key']} <{fields['kind']}>"
        case "alerted":
            said = filter(None, (fields["title"], fields.get("text")))
            return f"-- alert at step {fields['at_step']}: {': '.join(said)}"
        case "started":
            how = next((way for way in ("queued", "attached") if fields.get(way)), "started")
            return f"-- attempt {event.attempt} {how} on {fields['process']['host']}"
        case "restored" if not fields.get("checkpoint"):
            return "-- no checkpoint to restore"
        case "restored" | "rewound" | "checkpointed":
            return f"-- {event.type} at {step}"
        case "ended":
            error = f": {fields['error']}" if fields.get("error") else ""
            return f"-- attempt {event.attempt} {fields['status']}{error}"
    return f"-- {event.type} {fields}"
