"""Noticing when `best` ranks, by default, the wrong way round."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal, cast

import polars as pl

from runstore.errors import Error, warn
from runstore.query.stored_run import StoredRun

Mode = Literal["max", "min"]


class _Unsaid(str):
    """Equal to a mode that the caller gives, and yet told from it."""


MAX = cast(Mode, _Unsaid("max"))


def checked(
    run: Callable[[str], StoredRun], ranked: pl.DataFrame, key: str, mode: Mode, cleared: set[str]
) -> pl.DataFrame:
    """The first run is asked for its objective, unless the key has been `cleared` before."""
    if mode is MAX and key not in cleared and len(ranked):
        objective = None
        with suppress(Error):
            objective = run(ranked["run_id"][0]).objective
        if objective == (key, "min"):
            warn(f"these runs minimize {key!r}, and the highest comes first: pass mode='min'")
        else:
            cleared.add(key)
    return ranked
