"""wandb.plot. A chart of a table is logged as that table."""

from typing import Any

from runstore.compat.unsupported import missing
from runstore.compat.wandb.values import Table


def line(table: Table, *arguments: Any, **keywords: Any) -> Table:
    """Return the table, to be logged in place of its chart."""
    return table


bar = histogram = scatter = line


def __getattr__(name: str) -> Any:
    return missing("wandb.plot", name)
