"""The public surface, from the code. `make reference` writes api.md and the list that pins it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

from runstore.cli.commands import app
from runstore.query.analysis import frames

REPO = Path(__file__).parents[1]

# By heading: each name as users write it, and where it is defined. A lower-case name of a class
# stands for an object that runstore makes. The source is parsed, so no extra need be installed.
PUBLIC = {
    "Recording": {
        "runstore.init": "record.opening.init",
        "runstore.prepare": "record.opening.prepare",
        "runstore.Keep": "history.checkpoints.retention.Keep",
        "runstore.cycle": "record.checkpoints.cycling.cycle",
        "run": "record.run.Run",
        "meters": "record.logging.meters.Meters",
    },
    "Values": {
        "runstore.Image": "values.media.image.Image",
        "runstore.Animation": "values.media.animation.Animation",
        "runstore.Arrays": "values.media.array.Arrays",
        "runstore.Audio": "values.media.audio.Audio",
        "runstore.Histogram": "values.media.histogram.Histogram",
        "runstore.Mesh": "values.media.geometry.Mesh",
        "runstore.PointCloud": "values.media.geometry.PointCloud",
        "runstore.Stats": "values.media.tensor_stats.Stats",
        "runstore.Table": "values.media.table.Table",
    },
    "Reading": {
        "runstore.open": "__init__.open",
        "store": "store.Store",
        "stored_run": "query.runs.stored_run.StoredRun",
        "checkpoint": "history.checkpoints.catalog.Checkpoint",
    },
    "Results": {
        "results": "query.runs.stored_run.Results",
        "event": "query.runs.event_stream.Event",
        "problem": "history.integrity.verification.Problem",
        "collected": "history.maintenance.garbage.Collected",
        "copied": "remote.replicate.transfer.Copied",
        "exported": "interchange.exports.request.Exported",
        "report": "interchange.imports.report.Report",
    },
    "Other tools": {
        "runstore.compat.install": "compat.hook.install",
        "runstore.integrations.lightning.RunstoreLogger": "",
        "runstore.integrations.lightning.RunstoreCheckpoint": "",
        "runstore.integrations.lightning.RunstoreCheckpointIO": "",
        "runstore.integrations.transformers.RunstoreCallback": "",
        "runstore.integrations.transformers.store_checkpoints": "",
        "runstore.integrations.accelerate.RunstoreTracker": "",
        "runstore.integrations.accelerate.store_checkpoints": "",
        "runstore.integrations.keras.RunstoreCallback": "",
        "runstore.integrations.optuna.optimize": "",
    },
}
_INTRODUCTION = """\
# API reference

What is on this page, the [views](querying.md#views), the [commands](commands.md) and the
[drop-ins](../how-to/switching.md) keep working in every later release. Everything else in the
package is internal.
`run`, `store` and the like stand for the objects that runstore gives you. Errors derive from
`runstore.Error`, and warnings are `runstore.RunstoreWarning`s. This page is made from the code.
"""


class Entry(NamedTuple):
    call: str
    doc: str
    is_member: bool = False


def entries(name: str, place: str) -> Iterator[Entry]:
    module, _, defined = (place or name.removeprefix("runstore.")).rpartition(".")
    path = REPO / "runstore" / module.replace(".", "/")
    tree = ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )
    node: Any = next(node for node in tree.body if getattr(node, "name", "") == defined)
    if isinstance(node, ast.FunctionDef):
        yield Entry(name + _arguments(node), _doc(node))
        return
    methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
    fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
    call = name
    if name.startswith("runstore."):
        made = next((method for method in methods if method.name == "__init__"), None)
        given = (f"{ast.unparse(f.target)}={ast.unparse(f.value)}" for f in fields if f.value)
        call += _arguments(made) if made else f"({', '.join(given)})"
    yield Entry(call, _doc(node))
    if name.startswith("runstore.integrations"):  # their methods are the frameworks'
        methods = [method for method in methods if method.name == "run"]
    held = [ast.unparse(field.target) for field in fields]
    if place.startswith("values."):  # what a loaded value is read by
        stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
        held += (n.attr for n in stored if isinstance(n, ast.Attribute))
    for attribute in dict.fromkeys(held):
        if not attribute.startswith("_"):
            yield Entry(f"{name}.{attribute}", "", True)
    for method in methods:
        if not method.name.startswith("_") and not method.name.endswith("state_dict"):
            is_property = "property" in map(ast.unparse, method.decorator_list)
            arguments = "" if is_property else _arguments(method)
            yield Entry(f"{name}.{method.name}{arguments}", _doc(method), True)


def commands(command: Any, words: str) -> Iterator[str]:
    parts = [
        "/".join([*p.opts, *p.secondary_opts]) if p.param_type_name == "option" else p.name.upper()
        for p in command.params
    ]
    yield " ".join([words, *parts])
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{words} {name}")


def surface() -> list[str]:
    names = (item for section in PUBLIC.values() for item in section.items())
    calls = [entry.call for name, place in names for entry in entries(name, place)]
    return [*calls, *commands(typer.main.get_command(app), "$ runstore")]


def page() -> str:
    blocks = [_INTRODUCTION.strip()]
    for heading, section in PUBLIC.items():
        blocks.append(f"## {heading}")
        for name, place in section.items():
            head, *members = entries(name, place)
            blocks += [f"### {name}", *[f"`{head.call}`"] * (head.call != name), head.doc]
            if bare := [f"`{m.call.rpartition('.')[2]}`" for m in members if _is_bare(m)]:
                blocks.append(f"It has {', '.join(bare)}.")
            for member in (member for member in members if not _is_bare(member)):
                blocks.append(f"**`{member.call}`**\n{member.doc}".strip())
    return "\n\n".join(filter(None, blocks)) + "\n"


def _is_bare(member: Entry) -> bool:
    return not member.doc and "(" not in member.call


def _arguments(function: ast.FunctionDef) -> str:
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    text = ast.unparse(function.args).replace("frames.MAX", repr(frames.MAX))
    return f"({re.sub(r'^(self|cls)(, |$)', '', text)})"


def _doc(node: Any) -> str:
    text, _, arguments = (ast.get_docstring(node) or "").partition("Args:\n")
    listed = re.sub(r"^ {4}(\w[\w, ]*):", r"- `\1`:", arguments, flags=re.M)
    return (text + re.sub(r"^ {8}", "  ", listed, flags=re.M)).strip()


if __name__ == "__main__":
    (REPO / "docs/reference/api.md").write_text(page())
    (REPO / "tests/golden/surface.txt").write_text("\n".join(surface()) + "\n")
