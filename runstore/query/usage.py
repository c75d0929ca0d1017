"""What takes up the disk, and what deduplication has saved."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from runstore import progress
from runstore.errors import DamageError, NotFoundError, StorageError, storage_errors, warn
from runstore.history.checkpoints import aliases
from runstore.history.maintenance import blob_refs
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.query.cache.run_cache import RunCache
from runstore.storage import layout
from runstore.storage.blobs import Blobs
from runstore.storage.run_files import Contents

_COLUMNS = ("history", "checkpoints", "values", "bytes", "deduplicated")
_Row = tuple[str | None, int, int, int, int, int]
_NOTHING: _Row = (None, 0, 0, 0, 0, 0)


def du(run_cache: RunCache, run_ids: list[str], shown: bool) -> pl.DataFrame:
    """Return the table of `Store.du`. A shared blob counts for the first of `run_ids` with it."""
    with storage_errors(f"measure {(root := run_cache.root)}"):
        # One look at the disk, so that the rows add up while runs go on writing.
        sizes = {path: size for name in layout.TOP_LEVEL for path, size in _files(root / name)}
    unclaimed = dict(sizes)
    by_run: dict[str, _Row] = {}
    for run_id in progress.each("Measuring", run_ids, shown):
        try:
            run = run_cache.snapshot(run_id)
            named = {
                area: list(_paths(run.blobs_in(area), blob_refs.of_run(run, area)))
                for area in layout.AREAS
            }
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
        by_run[run_id] = run_id, history, state, values, history + state + values, saved
    for target in aliases.current(run_cache.store_log).values():
        refs = (BlobRef("state", digest, "manifest") for digest in aliases.manifests_of(target))
        if held := sum(unclaimed.pop(name, 0) for name in _paths(Blobs(root, "state"), refs)):
            _, history, state, values, total, saved = by_run.get(target.run_id, _NOTHING)
            by_run[target.run_id] = (
                target.run_id,
                history,
                state + held,
                values,
                total + held,
                saved,
            )
    rows = sorted(by_run.values(), key=lambda row: -row[4])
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


def _paths(blobs: Blobs, refs: Iterable[BlobRef]) -> Iterator[str]:
    """The path of a blob for each time that the references name it."""
    for ref in refs:
        with suppress(DamageError):  # then its blobs count as nobody's
            yield from (str(blobs.path(digest)) for digest in ref.expand(blobs))
