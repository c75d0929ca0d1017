"""The arguments that several subcommands take."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runstore.cli.tables import Format
from runstore.errors import Error
from runstore.history.maintenance import deletion
from runstore.storage import root

if TYPE_CHECKING:
    from runstore.store import Store


def complete_run(context: typer.Context, incomplete: str) -> list[str]:
    try:
        run_ids = deletion.run_ids(root.locate(context.params.get("store")))
    except (Error, OSError):
        return []
    return [run_id for run_id in run_ids if run_id.startswith(incomplete)]


RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="The run's id.", autocompletion=complete_run)
]
RunsArgument = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="The runs' ids.", autocompletion=complete_run)
]
FolderArgument = Annotated[str, typer.Argument(metavar="DIR", help="Where to write.")]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="DIR", help="The store. [default: $RUNSTORE_DIR, else ./runstore-data]"
    ),
]
FormatOption = Annotated[Format, typer.Option("--format", help="csv and json are never cut.")]

ProjectOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only this project's runs. Repeatable.")
]
TagOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs with it. Repeatable.")
]
StatusOption = Annotated[
    list[str] | None,
    typer.Option("--status", metavar="STATUS", help="Only running, crashed, ... Repeatable."),
]
ConfigOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Only runs with this config entry. Repeatable."),
]
ByOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="The mean of runs alike in this config entry. Repeatable."),
]
CrashedOption = Annotated[
    bool, typer.Option("--crashed", help="With --by, count crashed and failed runs too.")
]


def filters(
    project: list[str] | None,
    tag: list[str] | None,
    status: list[str] | None,
    config: list[str] | None,
) -> dict[str, Any]:
    """The arguments of `Store.runs`, for the options that were given."""
    entries: dict[str, list[Any]] = {}
    for entry in config or ():
        key, equals, text = entry.partition("=")
        if not equals:
            raise typer.BadParameter(f"--config takes KEY=VALUE, not {entry!r}")
        entries.setdefault(key, []).extend(_readings(text))
    given = {"project": project, "tag": tag, "status": status, "config": entries}
    return {name: value for name, value in given.items() if value}


def chosen(store: "Store", named: list[str] | None, wanted: dict[str, Any]) -> list[str] | None:
    """The runs that are named and pass the filters. None for all."""
    if not wanted:
        return named or None
    for run_id in named or ():
        store.run(run_id)  # a misspelt id is an error, not filtered out
    return [run_id for run_id in store.runs(**wanted)["run_id"] if not named or run_id in named]


def _readings(text: str) -> list[Any]:
    """The text itself, and what it means in JSON or Python."""
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    for parse in (json.loads, float):
        try:
            return [text, parse(spelt)]
        except (ValueError, RecursionError):
            continue
    return [text]
