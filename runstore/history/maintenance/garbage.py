"""`gc`: removing deleted runs, and the blobs that nothing needs."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runstore import progress
from runstore.errors import DamageError, StorageError, storage_errors, warn
from runstore.history.format.generations import Generations
from runstore.history.maintenance import deletion, reference_index
from runstore.history.maintenance.reachability import Reachability, dead_pins
from runstore.history.maintenance.reference_index import IndexFolder, ReferenceIndex
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import ABANDON_AFTER
from runstore.storage import fs, layout, trash
from runstore.storage import root as roots
from runstore.storage.blobs import Blobs
from runstore.storage.run_files import Contents


@dataclass(frozen=True)
class Collected:
    """What `gc` removed, or would: the ids of deleted and overwritten runs, files and bytes."""

    runs: tuple[str, ...]
    files: int
    bytes: int


def collect(root: Path, dry_run: bool, shown: bool = False) -> Collected:
    """Remove deleted runs, abandoned temporary files and the blobs that nothing needs.

    A run that cannot be purged stops nothing else, and its error is raised at the end.
    """
    runs, sizes = list[str](), list[int]()
    with storage_errors(f"collect the garbage of {root}"):
        refusals = _collect(root, dry_run, shown, runs, sizes)
        if refusals and sizes:  # a purge has to write first, and now there may be room
            refusals = _collect(root, dry_run, shown, runs, sizes)
    if refusals:
        raise refusals[0]
    return Collected(tuple(sorted(set(runs))), len(sizes), sum(sizes))


def _collect(
    root: Path, dry_run: bool, shown: bool, runs: list[str], sizes: list[int]
) -> list[StorageError]:
    doomed, refusals = set[tuple[str, int]](), []
    for folder in (root, root / layout.BLOBS, root / layout.STORE_LOG, layout.references(root)):
        sizes += _remove_temp_files(Contents.of(folder), dry_run)
    for run_id in progress.each("Looking for deleted runs", layout.run_ids(root), shown):
        try:
            generations = Generations.of(layout.run_folder(root, run_id))
        except (DamageError, PermissionError):  # which the sweep reports
            continue
        sizes += _remove_temp_files(generations.contents, dry_run)
        if dry_run:
            purgeable = deletion.purgeable(root, generations)
            doomed.update((run_id, generation) for generation in purgeable)
            own = deletion.sizes_of(generations, purgeable)
        else:
            try:
                own = deletion.purge(root, run_id)
            except StorageError as error:
                refusals.append(error)
                continue
            with suppress(PermissionError):
                _remove_dead_pins(root, run_id)
        runs += [run_id] * bool(own)
        sizes += own
    for area in layout.AREAS:
        blobs = Blobs(root, area)
        reachability = Reachability(blobs, doomed, shown)
        try:
            sizes += _sweep(blobs, reachability, dry_run, shown)
        except StorageError as error:
            warn_of_doubt(area, error)
            continue  # and the index stays, since it may know what the unreadable run needs
        if area == "state" and not dry_run:
            reindex(IndexFolder(root), reachability, roots.format_of(root), shown)
    return refusals


def warn_of_doubt(area: layout.Area, error: object) -> None:
    """Say that an area's blobs all stay, since something that may need them cannot be read."""
    what = "checkpoints" if area == "state" else "logged values"
    warn(f"no blob of {what} is removed, since not all that needs them can be read: {error}")


def reindex(folder: IndexFolder, reachability: Reachability, version: int, shown: bool) -> None:
    """Make the reference index anew, if the store's format allows one."""
    if version >= reference_index.FORMAT:
        with suppress(OSError):  # then the one before still counts
            ReferenceIndex(folder, reachability, warn=lambda _: None).rebuild(shown)


def _remove_temp_files(contents: Contents, dry_run: bool) -> list[int]:
    """Remove the temporary files that killed processes have left. Returns their sizes."""
    sizes = []
    for path in (contents.folder / name for name in contents.names if layout.is_temp_file(name)):
        with suppress(PermissionError):
            if fs.age_of(path) > fs.ABANDONED:
                size = fs.size_of(path)
                if not dry_run:
                    fs.remove(path)
                sizes.append(size)
    return sizes


def _remove_dead_pins(root: Path, run_id: str) -> None:
    generations = Generations.of(layout.run_folder(root, run_id))
    for pin in (pin for area in layout.AREAS for pin in generations.contents.copy_pins(area)):
        if fs.age_of(pin) > ABANDON_AFTER:
            fs.remove(pin)
    if generations.listing.pins:
        with suppress(StorageError):  # which the sweep reports
            if run := RunReader(root, run_id, control_only=True).read():
                for pin in dead_pins(run):
                    fs.remove(pin)


def _sweep(blobs: Blobs, reachability: Reachability, dry_run: bool, shown: bool) -> list[int]:
    paths = [Path(entry.path) for entry in trash.stored_files(blobs)]
    stored = {path: path.name for path in paths if layout.is_digest(path.name)}
    temp_files = [
        path for path in paths if layout.is_temp_file(path.name) and fs.age_of(path) > fs.ABANDONED
    ]
    sizes = list(map(fs.size_of, temp_files))
    if dry_run:
        stored |= blobs.in_trash()
        needed = reachability.among(set(stored.values()))
        return sizes + [fs.size_of(path) for path, digest in stored.items() if digest not in needed]
    for path in temp_files:
        fs.remove(path)
    return sizes + trash.sweep(blobs, stored.values(), reachability.among, shown)
