"""Reading and hashing all that a store's runs need, and saying what is wrong.

It takes no lock. A file that compaction, `Keep` or `gc` removes meanwhile looks missing, so a
problem counts only if a second look, which starts from the run as it is by then, finds it too.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from runstore import events, progress
from runstore.errors import DamageError, StorageError, decoding, first_few, storage_errors
from runstore.events import Inspected, Media, Position, Saved
from runstore.history.format import commit as commits
from runstore.history.format import parts, segments
from runstore.history.format.commit import Commit, Damage, Part
from runstore.history.format.generations import GenerationPointer, Generations
from runstore.history.integrity import salvage
from runstore.history.maintenance import blob_refs
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, layout, regular, run_files, workers
from runstore.storage import root as roots
from runstore.storage.blobs import MAX_BLOB, Blobs, digest_of
from runstore.storage.log import frames
from runstore.values.state.chunking import MAX_MANIFEST
from runstore.values.state.manifest import Manifest, blobs_of

_LOOKS = 5
_NAMED = 3  # of the things that a blob costs
_UNREADABLE = "the run cannot be read"
_HARMLESS = segments.lost(0, 0)


@dataclass(frozen=True)
class Problem:
    """Something that `Store.verify` found wrong.

    `fault` says what is wrong with the file at `path`, and `cost` what cannot be read because of
    it: None if nothing is lost. It is `repaired` once a repair has nothing more to do for it. Then
    a `cost` is a loss for good. `run_id` is None for a file that is no run's.
    """

    run_id: str | None
    path: Path
    fault: str
    cost: str | None = None
    repaired: bool = False


# In the order in which they are applied.
Remedy = Literal["copy", "pointer", "commit", "part", "log", "blob", "note"]


class Use(NamedTuple):
    """A blob, and what it is to a user."""

    label: str
    ref: BlobRef
    checkpoint: Position | None = None  # where its leader stands


class Finding(NamedTuple):
    """A problem, and what a repair needs in order to mend it."""

    problem: Problem
    remedy: Remedy | None = None  # None where the disk may only be refusing, or nothing helps
    run: Snapshot | None = None
    checkpoints: tuple[Position, ...] = ()  # that it keeps from loading
    note: Damage | None = None  # of the commit, which is no longer of use


def verify(root: Path, verifier: "Verifier") -> list[Problem]:
    """Check the store's marker and all its runs, and return the problems."""
    problems = [f.problem for run_id in layout.run_ids(root) for f in verifier.examine(run_id)]
    return [*marker_problems(root), *problems]


@contextmanager
def verifying(root: Path, doing: str, shown: bool) -> Iterator["Verifier"]:
    """Yield a `Verifier` for the store, with a progress bar if it is to be `shown`."""
    with (
        storage_errors(f"verify the store at {root}"),
        progress.bar(doing, _bytes_in(root) if shown else None, shown) as advance,
    ):
        yield Verifier(root, advance)


def marker_problems(root: Path) -> list[Problem]:
    """List what is wrong with the store's `runstore.json`."""
    path = root / layout.MARKER
    try:
        roots.check(root)
    except DamageError:
        return [Problem(None, path, "it is damaged", "the store cannot be opened")]
    # A store that is being made has its marker before it has a run.
    lacks_it = layout.run_ids(root) and not fs.size_of(path)
    return [Problem(None, path, "it is missing or empty")] if lacks_it else []


class Verifier:
    """Examines runs. It hashes a valid blob or part once, however many runs or looks need it."""

    def __init__(self, root: Path, advance: Callable[[float], None]) -> None:
        self._root, self._advance = root, advance
        self._valid: set[Path] = set()

    def examine(self, run_id: str) -> list[Finding]:
        """Return what is wrong with a run, as far as two looks in a row have found it."""
        before: set[Problem] = set()
        for _ in range(_LOOKS):
            findings = self._look(run_id)
            if not (new := {f.problem for f in findings if not f.problem.repaired} - before):
                break
            before = {finding.problem for finding in findings}
        return [finding for finding in findings if finding.problem not in new]

    def examine_checkpoint(
        self, blobs: Blobs, manifests: list[str], run_id: str, cost: str
    ) -> list[Problem]:
        """Return what is wrong with the blobs of a checkpoint, which its run may no longer have."""
        errors: dict[str, OSError] = {}
        digests = set[str]()
        for manifest in manifests:
            try:
                Manifest(blobs, manifest)
                digests.update(blobs_of(blobs, manifest))
            except StorageError as error:
                errors[manifest] = error

        def check(digest: str) -> None:
            if error := self._error_of(blobs, digest):
                errors[digest] = error

        workers.each(check, digests, alone=len(digests) < 4)
        return [_problem(run_id, blobs.path(d), errors[d], cost) for d in sorted(errors)]

    def _look(self, run_id: str) -> list[Finding]:
        folder, findings = layout.run_folder(self._root, run_id), list[Finding]()
        try:
            with decoding(folder), storage_errors(f"read {folder}"):
                findings += self._findings(folder)
        except StorageError as error:
            findings.append(Finding(Problem(run_id, folder, str(error), _UNREADABLE)))
        return findings

    def _findings(self, folder: Path) -> Iterator[Finding]:
        for number in run_files.Contents.of(folder).pointers[-1:]:
            if finding := _of_copies(
                run_files.pointer(folder, number), GenerationPointer, "pointer"
            ):
                yield finding
                if finding.problem.cost:
                    return
        listing = Generations.of(folder).listing
        for number in listing.commits[-1:]:
            if finding := _of_copies(listing.files.commit(number), Commit, "commit"):
                yield finding
                if finding.problem.cost:
                    return
        try:
            run = RunReader(self._root, folder.name).read()
        except DamageError as error:
            newest = max((origin.commit for origin in listing.parts.values()), default=0)
            if newest <= listing.commit:
                raise
            path = listing.files.commit(newest)
            yield Finding(_problem(folder.name, path, error, _UNREADABLE), "commit")
            return
        if run:
            damaged = [finding for part in run.commit.parts for finding in self._of_part(run, part)]
            yield from damaged
            yield from self._of_notes(run)
            yield from self._of_blobs(run, {finding.problem.path.name for finding in damaged})
            run.status  # noqa: B018 - raises for events that contradict each other
            run.records.top_step()

    def _of_part(self, run: Snapshot, part: Part) -> Iterator[Finding]:
        def check() -> None:
            data = regular.read(path)
            if digest_of(data) != part.digest:
                raise DamageError(f"{path} is damaged")
            with decoding(path):
                _check_content(run, part, data)

        path = run.files.folder / part.name
        if error := self._error_in(path, check):
            problem = _problem(run.run_id, path, error, f"its rows ({part.rows}) cannot be read")
            yield Finding(problem, "part" if _is_for_good(path, error) else None, run)

    def _of_notes(self, run: Snapshot) -> Iterator[Finding]:
        """Yield the damage that the logs show now, and what the commit has on record."""
        for index, damage in enumerate(run.damage):
            path = Path(os.path.normpath(run.files.folder / damage.file))
            fault, _, cost = damage.what.partition("; ")
            recorded, harmless = index < len(run.commit.damage), cost == _HARMLESS
            is_over = recorded and (
                not path.exists() if harmless else self._is_valid_again(run, path)
            )
            lost = None if harmless or is_over else cost
            problem = Problem(run.run_id, path, fault, lost, recorded and not is_over)
            if is_over:
                yield Finding(problem, "note", run, note=damage)
            else:
                yield Finding(problem, None if recorded else "log", run)

    def _is_valid_again(self, run: Snapshot, path: Path) -> bool:
        is_value = layout.is_digest(path.name) and path == run.blobs.path(path.name)
        return is_value and not self._error_of(run.blobs, path.name)

    def _of_blobs(self, run: Snapshot, without: set[str]) -> Iterator[Finding]:
        users: dict[tuple[Blobs, str], list[Use]] = {}
        errors: dict[tuple[Blobs, str], OSError] = {}
        for use in _uses_in(run, without):
            blobs, digests = run.blobs_in(use.ref.area), [use.ref.digest]
            try:
                if use.ref.kind == "manifest":
                    Manifest(blobs, use.ref.digest)
                digests = use.ref.expand(blobs)
            except StorageError as error:
                errors[blobs, use.ref.digest] = error
            for digest in digests:
                users.setdefault((blobs, digest), []).append(use)

        def check(blob: tuple[Blobs, str]) -> None:
            if blob not in errors and (error := self._error_of(*blob)):
                errors[blob] = error

        workers.each(check, users, alone=len(users) < 4)
        recorded = {Path(damage.file).name for damage in run.commit.damage}
        for (blobs, digest), uses in users.items():
            checkpoints = tuple(sorted({use.checkpoint for use in uses if use.checkpoint}))
            if (failure := errors.get((blobs, digest))) and (checkpoints or digest not in recorded):
                problem = _problem(run.run_id, blobs.path(digest), failure, _cost_of(uses))
                is_for_good = _is_for_good(problem.path, failure)
                yield Finding(problem, "blob" if is_for_good else None, run, checkpoints)

    def _error_of(self, blobs: Blobs, digest: str) -> OSError | None:
        limit = MAX_MANIFEST if blobs.area == "state" else MAX_BLOB
        return self._error_in(blobs.path(digest), lambda: blobs.get(digest, limit=limit))

    def _error_in(self, path: Path, check: Callable[[], object]) -> OSError | None:
        if path not in self._valid:
            try:
                check()
            except FileNotFoundError:
                return DamageError(f"{path} is missing")
            except OSError as error:
                return error
            self._valid.add(path)
            self._advance(fs.size_of(path))
        return None


def _check_content(run: Snapshot, part: Part, data: bytes) -> None:
    """Check the rows of a part that passes its hash. Only a forgery or a broken machine fails."""
    try:
        rows, whole = salvage.valid_rows(data, part.table, run.run_id)
    except DamageError as error:
        raise ValueError(str(error)) from None
    if not (whole and parts.looks_like(part, data) and salvage.are_covered(rows, run.commit)):
        raise ValueError("its rows are not those that the commit describes")
    for payload in rows["payload"].to_pylist() if part.table != "metrics" else ():
        events.from_json(payload)


def _of_copies(
    path: Path, kind: type[Commit | GenerationPointer], remedy: Remedy
) -> Finding | None:
    """Check a file that holds two copies of one structure."""
    run_id = path.parent.name
    with suppress(FileNotFoundError):  # a later one has replaced it
        try:
            commits.read(path) if kind is Commit else commits.read_twice(path, kind)
        except DamageError as error:
            return Finding(_problem(run_id, path, error, _UNREADABLE), remedy)
        if (data := regular.read(path)) != as_written(data):
            return Finding(Problem(run_id, path, "it is damaged, but has a valid copy"), "copy")
    return None


def as_written(data: bytes) -> bytes:
    """Rebuild a file of two copies from the first copy that is valid."""
    _, _, number, body = next(frames.scan(0, data))
    return frames.frame_twice(0, number, body)


def _is_for_good(path: Path, error: OSError) -> bool:
    """Whether a file is lost. A disk may only be refusing, or a link's target not mounted."""
    dangles = any(p.is_symlink() and not p.exists() for p in (path, *path.parents[:3]))
    return isinstance(error, DamageError) and not dangles


def _problem(run_id: str, path: Path, error: OSError, cost: str) -> Problem:
    return Problem(run_id, path, str(error).replace(str(path), "it", 1).replace("; ", ", "), cost)


def _cost_of(uses: list[Use]) -> str:
    return f"{first_few(dict.fromkeys(use.label for use in uses), _NAMED)} cannot be loaded"


def _bytes_in(root: Path) -> int:
    patterns = (f"{layout.RUNS}/*/*.parquet", f"{layout.BLOBS}/*/??/*")
    return sum(fs.size_of(path) for pattern in patterns for path in root.glob(pattern))


def _uses_in(run: Snapshot, without: Collection[str]) -> Iterator[Use]:
    """Yield all that should load. `without` names the parts that cannot be read."""
    for saved in run.assembly.loadable:
        label, at = f"the checkpoint at step {saved.leader.event.step}", saved.leader.at
        for shard in saved.shards.values():
            if not run.is_omitted(shard.event.state):
                yield from (Use(label, ref, at) for ref in blob_refs.in_event(shard.event))
    attempts = {a.inspected: log.attempt for log, a in run.metadata.attempts.items()}
    for ref in blob_refs.of_run(run, "values", without):
        match ref.event:
            case Saved(path=path):
                yield Use(f"the file {path!r}", ref)
            case Inspected() as event:
                which = f"attempt {attempts[event]}" if event in attempts else "a fenced attempt"
                yield Use(f"the source and provenance of {which}", ref)
            case Media(key=key, step=step):
                yield Use(f"{key!r} at step {step}", ref)
