"""`push` and `pull`: copying the runs of one store into another."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runstore import naming, progress
from runstore.errors import (
    DamageError,
    Error,
    ExistsError,
    StateError,
    StorageError,
    check_type,
    first_lines,
    not_found,
    warn,
)
from runstore.history.format import store_log
from runstore.naming import StorePath
from runstore.remote.backends import address
from runstore.remote.backends.address import Address
from runstore.remote.backends.backend import UnreachableError
from runstore.remote.backends.endpoints import BucketEndpoint, Endpoint, endpoint_at
from runstore.remote.replicate import blob_replication, store_log_replication
from runstore.remote.replicate.copier import Copier
from runstore.remote.replicate.replicator import Route
from runstore.storage import layout, workers
from runstore.values.scalars import checked_texts

_MAX_LINES = 20

_Runs = str | Iterable[str] | None


@dataclass(frozen=True)
class Copied:
    """What a push or pull wrote: the ids of the runs that changed, files and bytes."""

    runs: tuple[str, ...]
    files: int
    bytes: int


def push(own: Address, dest: StorePath, runs: _Runs, checkpoints: bool) -> Copied:
    """Copy runs from the store at `own` to another."""
    other = address.other_than(own, dest)
    return _transfer(own, other, runs, checkpoints, pins_source=isinstance(own, Path))


def pull(own: Address, src: StorePath, runs: _Runs, checkpoints: bool) -> Copied:
    """Copy runs from another store to the one at `own`."""
    if not isinstance(own, Path):
        raise StateError(f"{own} is read-only: push to it from the other store")
    return _transfer(address.other_than(own, src), own, runs, checkpoints, heals=runs is not None)


def _transfer(
    source: Address,
    dest: Address,
    runs: _Runs,
    checkpoints: bool,
    *,
    pins_source: bool = False,
    heals: bool = False,
) -> Copied:
    named = checked_texts(runs, "runs")
    check_type(checkpoints, bool, "checkpoints must be True or False")
    with endpoint_at(source) as source_end, endpoint_at(dest) as dest_end:
        source_end.check()
        run_ids = source_end.run_ids() if named is None else _existing(source_end, named)
        dest_end.create()
        chosen = blob_replication.needed_by if checkpoints else blob_replication.nothing
        route = Route(source_end, dest_end, chosen, pins_source, heals=heals)
        copied = _copy(route, run_ids, are_named=named is not None)
        # So that the next move of an alias, in our own store, follows all that the other has.
        own, other = (source_end, dest_end) if pins_source else (dest_end, source_end)
        if not isinstance(own, BucketEndpoint):
            with suppress(StorageError):  # the store may not be ours to write to
                store_log.advance_clock(own.store_log, other.store_log.clock())
        return copied


def _existing(endpoint: Endpoint, named: list[str]) -> list[str]:
    for run_id in named:
        if not (naming.is_id(run_id) and endpoint.backend.list(f"{layout.RUNS}/{run_id}", 1)):
            message = f"there is no run {run_id!r} in {endpoint.name}"
            raise not_found(message, run_id, endpoint.run_ids())
    return sorted(set(named))


def _copy(route: Route, run_ids: list[str], are_named: bool) -> Copied:
    dest = route.dest
    sizes: dict[str, list[int]] = {run_id: [] for run_id in run_ids}
    problems: list[tuple[str, type[Error]]] = []
    unfreed: list[str] = []
    losses: list[str] = []
    failed: set[str] = set()
    written: list[int] = []

    def copy(run_id: str) -> None:
        left = 1.0

        def step(share: float) -> None:
            nonlocal left
            advance(share := min(share, left))
            left -= share

        try:
            replicator = Copier(route, run_id, sizes[run_id].append).copy(step, revive=are_named)
        except UnreachableError:
            raise
        except (StorageError, ExistsError) as error:
            problems.append((f"run {run_id!r} was not copied: {error}", type(error)))
            failed.add(run_id)
        else:
            if replicator:
                for damage in replicator.errors:
                    problems.append((f"run {run_id!r} was copied, but {damage}", DamageError))
                for loss in replicator.losses:
                    losses.append(f"run {run_id!r} has damage on record: {loss}")
                if replicator.has_unfreed:
                    unfreed.append(run_id)
        step(1)

    def carries(run_id: str) -> bool:
        return run_id not in failed and (run_id in sizes or not are_named)

    def copy_store_log() -> None:
        mends = not (are_named and isinstance(dest, BucketEndpoint))  # which reads all its files
        try:
            outcome = store_log_replication.replicate(route, carries, written.append, mends)
        except UnreachableError:
            raise
        except (StorageError, ExistsError) as error:
            problems.append((f"the store log was not copied: {error}", type(error)))
        else:
            problems.extend((error, DamageError) for error in outcome.errors)
            losses.extend(outcome.warnings)
            unfreed.extend(outcome.unfreed.difference(unfreed))

    def copy_one_by_one(some: list[str]) -> None:
        for run_id in some:
            copy(run_id)

    # The destination may take ids that are spelled alike for one, and must refuse the second.
    by_spelling: dict[str, list[str]] = {}
    for run_id in run_ids:
        by_spelling.setdefault(layout.folded(run_id), []).append(run_id)
    with progress.bar(f"Copying to {dest.name}", len(run_ids), True) as advance:
        workers.each(copy_one_by_one, list(by_spelling.values()), alone=len(by_spelling) < 2)
        copy_store_log()
        try:
            blob_replication.free(dest, unfreed)
        except StorageError as error:
            problems.append((f"old checkpoints were not freed: {error}", StorageError))
    if losses:
        warn(_summary(route, losses))
    if problems:
        kinds, message = {kind for _, kind in problems}, _summary(route, [p for p, _ in problems])
        raise (kinds.pop() if len(kinds) == 1 else StorageError)(message)
    written += [size for of_run in sizes.values() for size in of_run]
    return Copied(tuple(run_id for run_id in run_ids if sizes[run_id]), len(written), sum(written))


def _summary(route: Route, lines: list[str]) -> str:
    lines = sorted(route.source.worded(route.dest.worded(line)) for line in lines)
    return "\n".join(first_lines(lines, _MAX_LINES))
