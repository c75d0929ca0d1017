"""Checking the arguments of an export, and calling the module for its kind of target."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runstore import progress
from runstore.errors import (
    Error,
    InvalidError,
    MissingError,
    StorageError,
    check_known,
    suggestion,
    warn,
)
from runstore.history.state.snapshot import Snapshot
from runstore.interchange.exports import tables
from runstore.query.analysis import selection
from runstore.query.cache.run_cache import RunCache
from runstore.query.sql.database import Database
from runstore.values import output_files
from runstore.values.scalars import as_path, checked_text, checked_texts

TRACKERS = {"tensorboard": "TensorBoard", "wandb": "W&B", "comet": "Comet"}


@dataclass(frozen=True)
class Exported:
    """The ids of the runs that were exported, and the number of their records."""

    runs: tuple[str, ...]
    records: int


def export(
    store: Database,
    target: Any,
    *,
    to: str | None,
    runs: selection.Runs | None,
    keys: selection.Texts | None,
    follow: bool,
) -> Exported:
    """Carry out `Store.export`."""
    path, run_cache = as_path(target), store.run_cache
    to, wanted = _kind_of(path, to), checked_texts(keys, "keys")
    if follow:
        if to != "tensorboard":
            raise InvalidError(f"only an export to tensorboard can follow, not one to {to}")
        from runstore.interchange.exports.live import LiveExport

        counts = LiveExport(run_cache, path, selection.ids_in(runs), wanted).follow()
        return Exported(tuple(counts), sum(counts.values()))
    named = selection.known_ids(store, runs)
    _check_keys(store, named, wanted)
    run_ids = sorted(store.sql("select run_id from runs")["run_id"] if named is None else {*named})
    if to in tables.WRITERS:
        with store.connect() as connection:
            return Exported(tuple(run_ids), tables.write(connection, path, to, named, wanted))
    if to == "tensorboard":
        output_files.check_distinct(path, run_ids)
    return _each_run(run_cache, run_ids, TRACKERS[to], _sender(to, target, wanted))


def _kind_of(target: Path, to: str | None) -> str:
    kinds = [*tables.WRITERS, *TRACKERS]
    if to is None:
        if (to := target.suffix.lower().removeprefix(".")) not in tables.WRITERS:
            raise InvalidError(
                f"cannot tell what to export to {target}: end it in .csv, .parquet or .jsonl, or "
                f"give one of {', '.join(kinds)} as 'to'"
            )
    elif checked_text(to, "to") not in kinds:
        hint = suggestion(to, kinds) or f": use one of {', '.join(kinds)}"
        raise InvalidError(f"cannot export to {to!r}{hint}")
    return to


def _check_keys(store: Database, run_ids: list[str] | None, keys: list[str] | None) -> None:
    if keys:
        test, params = selection.where(run_id=run_ids)
        views = (f"select key from {view} where {test}" for view in ("summary", "texts", "media"))
        known = set(store.sql(" union ".join(views), params * 3)["key"])
        check_known("none of the runs has a key", keys, known)


_Send = Callable[[Snapshot, Counter[str]], int]  # counts what it leaves out, and returns the rest


def _sender(to: str, target: Any, keys: list[str] | None) -> _Send:
    if to == "tensorboard":
        from runstore.interchange.exports.tensorboard import RunFolder

        return lambda run, left: RunFolder(as_path(target) / run.run_id, keys, left).update(run)
    *owner, project = parts = checked_text(target, "a project").split("/")
    if len(parts) > 2 or not all(part.strip(".") for part in parts):
        raise InvalidError(f"the target is PROJECT or OWNER/PROJECT, not {target!r}")
    if to == "wandb":
        from runstore.interchange.exports.wandb import send
    else:
        from runstore.interchange.exports.comet import send
    return lambda run, left: send(run, keys, owner[0] if owner else None, project, left)


def _each_run(run_cache: RunCache, run_ids: list[str], tracker: str, send: _Send) -> Exported:
    left_out, failures, records = Counter[str](), [], 0
    for run_id in progress.each("Exporting", run_ids, shown=True):
        try:
            records += send(run_cache.snapshot(run_id), left_out)
        except MissingError:
            raise
        except Exception as error:  # the clients have no common base
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            failures.append(f"run {run_id!r} was not exported: {cause}")
    if failures:
        done = f"{len(run_ids) - len(failures)} of {len(run_ids)} runs were exported"
        raise StorageError("\n".join([*failures, done]))
    if left_out:
        counts = ", ".join(f"{what} ({count:,})" for what, count in sorted(left_out.items()))
        warn(f"left out of the export to {tracker}: {counts}")
    return Exported(tuple(run_ids), records)
