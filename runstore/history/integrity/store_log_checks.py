"""Verifying and repairing the store log, and checking that each alias can be loaded."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runstore.errors import StorageError, storage_errors, warn
from runstore.history.checkpoints import aliases
from runstore.history.format import store_log
from runstore.history.format.store_events import Aliased, Target
from runstore.history.format.store_log import Entry, StoreLog
from runstore.history.integrity.verification import Problem, Verifier
from runstore.storage import fs, quarantine
from runstore.storage.blobs import Blobs


def problems(root: Path, verifier: Verifier, *, repair: bool) -> list[Problem]:
    """List what is wrong with the store log and the aliases. A repair never moves an alias."""
    log = StoreLog(root)
    try:
        entries = log.entries()
        found = [problem for entry in entries for problem in _of_file(log, entry, repair)]
        for name, target in aliases.current(log).items():
            found += _of_alias(log, name, target, Blobs(root, "state"), verifier)
    except StorageError as error:
        return [Problem(None, log.folder, str(error), "the store log cannot be read")]
    return found


def _of_file(log: StoreLog, entry: Entry, repair: bool) -> Iterator[Problem]:
    path = log.folder / entry.file.name
    if entry.fault:
        problem = Problem(None, path, entry.fault, _cost_of(log, entry), entry.is_lost)
    elif log.content(entry.file) != entry.encoded():
        problem = Problem(None, path, "it is damaged, but has a valid copy")
    else:
        return
    if repair and not problem.repaired:
        try:
            with storage_errors(f"write {path}"):
                quarantine.add(path)
                # A lost event keeps its place, so that the one before it does not count again.
                fs.publish(path, [(entry if entry.event else store_log.lost(entry.file)).encoded()])
            problem = replace(problem, repaired=True)
        except StorageError as error:
            warn(f"the store log is not repaired: {error}")
    yield problem


def _cost_of(log: StoreLog, entry: Entry) -> str:
    subject = entry.file.subject
    entries = log.read(log.subjects()[subject])
    name = next((f" {other.event.name!r}" for other in entries if other.event), "")
    if subject not in log.subjects(Aliased):
        return f"an event of the type {subject.type!r} cannot be read"
    alias = f"the alias{name}" if name else "an alias"
    if entries[-1].file == entry.file:
        return f"{alias} cannot be loaded until it is set again"
    return f"an earlier move of {alias} cannot be read"


def _of_alias(
    log: StoreLog, name: str, target: Target, blobs: Blobs, verifier: Verifier
) -> list[Problem]:
    cost = f"the alias {name!r} cannot be loaded"
    found = verifier.examine_checkpoint(blobs, aliases.manifests_of(target), target.run_id, cost)
    # If it has moved meanwhile, a collector may have freed them.
    return found if found and aliases.current(log).get(name) == target else []
