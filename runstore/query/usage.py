"""What takes up the disk, and what deduplication has saved."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from runstore import progress
from runstore.errors import DamageError, NotFoundError, StorageError, storage_errors, warn
from runstore.history.maintenance import blob_refs
from runstore.history.state.snapshot import Snapshot
from runstore.query.cache.run_cache import RunCache
from runstore.storage import layout
from runstore.storage.layout import Area, Contents

_COLUMNS = ("history", "checkpoints", "values", "bytes", "deduplicated")


def du(run_cache: RunCache, run_ids: list[str], shown: bool) -> pl.DataFrame:
    """Return the table of `Store.du`. A shared blob counts for the first of `run_ids` with it."""
    with storage_errors(f"measure {(root := run_cache.root)}"):
        # One look at the disk, so that the rows add up while runs go on writing.
        sizes = {path: size for name in layout.TOP_LEVEL for path, size in _files(root / name)}
    unclaimed = dict(sizes)
    rows: list[tuple[str | None, int, int, int, int, int]] = []
    for run_id in progress.each("Measuring", run_ids, shown):
        try:
            run = run_cache.snapshot(run_id)
            named = {area: list(_blobs(run, area)) for area in layout.AREAS}
            paths = Contents.of(run.files.folder).paths_of(run.files.generation)
            own = [name for path in paths for name, _ in _files(path)]
        except NotFoundError:  # deleted meanwhile
            continue
        except StorageError as error:
            warn(f"run {run_id!r} is left out: {error}")
            continue
        history, state, values = (
            sum(unclaimed.pop(name, 0) for name in names)
            for names in (own, named["state"], named["values"])
        )
        unshared = sum(sizes.get(name, 0) for names in named.values() for name in names)
        saved = unshared - state - values
        rows.append((run_id, history, state, values, history + state + values, saved))
    rows.sort(key=lambda row: -row[4])
    state, values = (
        sum(size for name, size in unclaimed.items() if name.startswith(folder))
        for folder in (f"{root / layout.BLOBS / area}{os.sep}" for area in ("state", "values"))
    )
    rest = sum(unclaimed.values())
    rows.append((None, rest - state - values, state, values, rest, 0))
    schema = {"run_id": pl.String, **dict.fromkeys(_COLUMNS, pl.Int64)}
    return pl.DataFrame(rows, schema, orient="row")


def _files(path: Path) -> Iterator[tuple[str, int]]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for name in below if path.is_dir() else [str(path)]:
        with suppress(FileNotFoundError):  # compacted or freed meanwhile
            yield name, os.lstat(name).st_size


def _blobs(run: Snapshot, area: Area) -> Iterator[str]:
    """The path of a blob for each time that the run names it."""
    blobs = run.blobs_in(area)
    for ref in blob_refs.of_run(run, area):
        with suppress(DamageError):  # then its blobs count as nobody's
            yield from (str(blobs.path(digest)) for digest in ref.expand(blobs))
