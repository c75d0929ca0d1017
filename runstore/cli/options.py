"""What several subcommands share: their arguments, and how --help shows them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

import runstore
from runstore import naming
from runstore.cli.tables import Format
from runstore.errors import Error
from runstore.history.maintenance import deletion
from runstore.storage import layout

if TYPE_CHECKING:
    from runstore.store import Store


def complete_run(context: typer.Context, incomplete: str) -> list[str]:
    """Return the run ids that the shell may complete a word to."""
    try:
        root = naming.locate(context.params.get("store"))
        fitting = (run_id for run_id in layout.run_ids(root) if run_id.startswith(incomplete))
        return deletion.not_deleted(root, fitting)
    except (Error, OSError):
        return []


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


@contextmanager
def opened(store: str | None) -> Iterator["Store"]:
    """Open the store for a command whose queries share one look at all runs."""
    from runstore.store import one_look

    with one_look(result := runstore.open(store)):
        yield result


def filters(
    project: list[str] | None,
    tag: list[str] | None,
    status: list[str] | None,
    config: list[str] | None,
) -> dict[str, Any]:
    """Return the arguments of `Store.runs` for the options that were given."""
    entries: dict[str, list[Any]] = {}
    for entry in config or ():
        key, equals, text = entry.partition("=")
        if not equals:
            raise typer.BadParameter(f"--config takes KEY=VALUE, not {entry!r}")
        entries.setdefault(key, []).extend(_readings(text))
    given = {"project": project, "tag": tag, "status": status, "config": entries}
    return {name: value for name, value in given.items() if value}


def chosen(store: "Store", named: list[str] | None, wanted: dict[str, Any]) -> list[str] | None:
    """Return the runs that are named and pass the filters, or None for all."""
    if not wanted:
        return named or None
    for run_id in named or ():
        store.run(run_id)  # a misspelt id is an error, not filtered out
    passing = store.runs(**wanted)["run_id"].to_list()
    return [run_id for run_id in passing if not named or run_id in named]


def value_of(text: str) -> Any:
    """Return the number, list or the like that a text spells, or else the text. 007 is text."""
    value = _readings(text)[-1]
    return text if text.isdigit() and isinstance(value, float) else value


def _readings(text: str) -> list[Any]:
    """The text itself, and what it means in JSON or Python."""
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return [text, parse(spelt)]
    return [text]


class Command(TyperCommand):
    """A subcommand, with two changes to what --help says of it."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Give each metavar as it is written. Typer would add braces and dots to it."""
        arguments = (p for p in self.params if p.param_type_name == "argument")
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def get_short_help_str(self, limit: int = 45) -> str:
        """Give the whole first sentence, which the list of commands then wraps."""
        return super().get_short_help_str(len(self.help or ""))
