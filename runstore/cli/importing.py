"""`runstore import`."""

import sys
from typing import Annotated

import typer

from runstore.cli.options import StoreOption
from runstore.cli.tables import inert
from runstore.storage import root


def import_(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files and folders.")],
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: the tool's own, else default]")
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that counts a table's steps.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="A table's decimal mark: . or ,")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of text that is not Unicode, as cp1252.")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Import runs from TensorBoard, W&B, MLflow, CSV and JSON. Safe to repeat."""
    from runstore.interchange.imports.importer import import_into
    from runstore.interchange.imports.report import summary

    report = import_into(root.locate(store), paths, project, step, decimal, encoding)
    for kind, messages in (("note", report.notes), ("failed", report.failures)):
        for message in messages:
            print(f"{kind}: {inert(message)}", file=sys.stderr)
    print(summary(report))
    if report.failures:
        raise typer.Exit(1)
