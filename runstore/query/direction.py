"""Noticing when `best` ranks, by default, the wrong way round."""

from typing import Literal, cast

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from runstore.errors import warn
from runstore.history import columns

Mode = Literal["max", "min"]


class _Unsaid(str):
    """Equal to a mode that the caller gives, and yet told from it."""


MAX = cast(Mode, _Unsaid("max"))


def warn_if_minimized(minimized: pa.Table, key: str, ranked: pl.DataFrame) -> None:
    """`minimized` is the small view of that name."""
    if len(minimized):
        own = pc.is_in(minimized["key"], columns.of_texts([key], pa.string()))
        run_ids = set(minimized["run_id"].filter(own).to_pylist())
        if run_ids and not run_ids.isdisjoint(ranked["run_id"]):
            warn(f"these runs minimize {key!r}, and the highest comes first: pass mode='min'")
