"""Deleting a run, bringing it back, and purging what is deleted."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runstore import naming
from runstore.errors import (
    DamageError,
    ExistsError,
    NotFoundError,
    StateError,
    StorageError,
    not_found,
    storage_errors,
)
from runstore.history.format.generations import Generations
from runstore.history.state.liveness import Liveness
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, layout, run_files
from runstore.storage.log import lease

_MAX_ALIKE = 20  # runs that are looked at for a suggestion


def delete(root: Path, run_id: str) -> None:
    """Hide a run behind a tombstone. Raises if it is being written."""
    folder = layout.run_folder(root, naming.check_id(run_id))
    with _deciding("delete", folder):
        layout.check_spelling(root, run_id)
        while True:
            generations = Generations.of(folder)
            if not generations.current:
                raise not_found(f"there is no run {run_id!r} in {root}", run_id, like(root, run_id))
            if _switch(root, generations, generations.current, deleted=True):
                return


def undelete(root: Path, run_id: str, replace: bool) -> None:
    """Bring back the last hidden generation. With `replace`, it hides the one that counts now."""
    folder = layout.run_folder(root, naming.check_id(run_id))
    with storage_errors(f"undelete the run at {folder}"):
        layout.check_spelling(root, run_id)
        while True:
            generations = Generations.of(folder)
            if not (hidden := generations.hidden):
                raise NotFoundError(f"no run {run_id!r} was deleted or overwritten since gc ran")
            if generations.current and not replace:
                raise ExistsError(
                    f"the id {run_id!r} is in use again: replace=True (--replace) deletes that "
                    "run and brings back the one before"
                )
            ceiling = (
                generations.current - 1 if generations.current else generations.pointer.generation
            )
            wanted = max((g for g in hidden if g <= ceiling), default=hidden[-1])
            if _switch(root, generations, wanted, deleted=False):
                return


def purgeable(root: Path, generations: Generations) -> list[int]:
    """List the hidden generations that nobody writes, and those that a purge left files of."""
    run_id = generations.contents.folder.name
    idle = [g for g in generations.hidden if not _is_running(root, run_id, g)]
    return [*idle, *(g for g in generations.pointer.purged if generations.contents.paths_of(g))]


def purge(root: Path, run_id: str) -> list[int]:
    """Remove the hidden generations for good. Returns the sizes of their files."""
    folder = layout.run_folder(root, run_id)
    with _deciding("purge", folder):
        while True:
            generations = Generations.of(folder)
            if not (doomed := purgeable(root, generations)):
                return []
            current, logs = generations.current, logs_of(root, run_id, generations.hidden)
            if generations.decide(current, deleted=not current, purge=tuple(doomed), forget=logs):
                sizes = sizes_of(generations, doomed)
                for path in (path for g in doomed for path in generations.contents.paths_of(g)):
                    fs.remove_tree(path)
                return sizes


def logs_of(root: Path, run_id: str, generations: list[int]) -> dict[str, int]:
    """Return the next seq of each readable log of these generations, by the log's token."""
    logs = {}
    for generation in generations:
        if run := _read(root, run_id, generation):
            for log, attempt in run.metadata.attempts.items():
                if attempt.started:
                    logs[attempt.started.token] = run.cursors[log].seq
    return logs


def sizes_of(generations: Generations, numbers: list[int]) -> list[int]:
    """List the sizes of all files of these generations."""
    paths = (path for generation in numbers for path in generations.contents.paths_of(generation))
    return [fs.size_of(f) for path in paths for f in (path, *path.rglob("*")) if not f.is_dir()]


def like(root: Path, run_id: str) -> list[str]:
    """List some runs whose ids are near this one, to suggest one. It looks at no others."""
    from difflib import get_close_matches

    others = (other for other in layout.run_ids(root) if other != run_id)
    return not_deleted(root, get_close_matches(run_id, others, _MAX_ALIKE))


def not_deleted(root: Path, run_ids: Iterable[str]) -> list[str]:
    """Return those of some runs that are not deleted, for suggesting one."""

    def exists(run_id: str) -> bool:
        try:
            return bool(Generations.of(layout.run_folder(root, run_id)).current)
        except OSError:
            return True

    return list(filter(exists, run_ids))


@contextmanager
def _deciding(verb: str, folder: Path) -> Iterator[None]:
    try:
        with storage_errors(f"{verb} the run at {folder}"):
            yield
    except StorageError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "If you cannot free a few KiB, remove that folder yourself, and then run gc."
            error.args = (f"{error}. {advice}",)
        raise


def _switch(root: Path, generations: Generations, generation: int, *, deleted: bool) -> bool:
    """Publish a generation pointer, unless that would hide a run from its writer."""
    folder, old = generations.contents.folder, generations.current
    refusal = StateError(f"run {folder.name!r} is being written: stop it first")
    if old and _is_running(root, folder.name, old):
        raise refusal
    if old:
        fence_silent_writers(root, folder.name, old)
    if not generations.decide(generation, deleted=deleted):
        return False
    # A writer claims its log and then reads the decision, so one of us sees the other.
    if old and _is_running(root, folder.name, old):
        while (now := Generations.of(folder)).top == generations.top and old in now.hidden:
            now.decide(old, deleted=False)
        raise refusal
    return True


def fence_silent_writers(root: Path, run_id: str, generation: int) -> None:
    """Stop the jobs that may only be suspended, so that none writes on into a hidden run."""
    if run := _read(root, run_id, generation):
        for log in _silent_logs(run):
            fs.publish(run.files.fence(log), [b"its run was deleted or replaced"])


def _is_running(root: Path, run_id: str, generation: int) -> bool:
    if not (run := _read(root, run_id, generation)):
        return False
    if "running" in map(run.status_of, run.metadata.attempts.values()):
        return True
    for log in _silent_logs(run):  # by this host's clock, which may be ahead of the writer's
        with suppress(OSError):
            if fs.clock(run.files.folder) - fs.modified_at(run.last_segment(log)) < lease.LEASE:
                return True
    return False


def _silent_logs(run: Snapshot) -> list[run_files.Log]:
    lapsed = (log for log, liveness in run.liveness.items() if liveness is Liveness.LAPSED)
    return [log for log in lapsed if run.metadata.attempts[log].fence is None]


def _read(root: Path, run_id: str, generation: int) -> Snapshot | None:
    try:
        return RunReader(root, run_id, generation, control_only=True).read()
    except DamageError:
        return None  # a damaged run must be removable
