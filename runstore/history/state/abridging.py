"""Leaving the control events that decide nothing any more out of a commit, and reading them back.

Such an event is *spent*: a config update or label that a later one has overwritten, or a dropped
checkpoint's shard other than its leader. It stays in the table `events`. The first release takes a
commit's list for complete, so a run is abridged only once it has very many of them.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from runstore import events
from runstore.errors import storage_errors, warn
from runstore.history.format.commit import Abridgment, Commit, Entry
from runstore.history.format.parts import PartChecker
from runstore.history.state.metadata import RunMetadata
from runstore.storage.run_files import Log, RunFiles

if TYPE_CHECKING:
    from runstore.history.state.assembly import Assembly

TYPES = ("configured", "described", "checkpointed")  # of the events that may be left out
# A run is abridged once it has so many of either kind, and from then on.
MAX_OVERWRITTEN, MAX_SHARDS = 1000, 5000


def for_commit(assembly: "Assembly") -> tuple[tuple[Entry, ...], Abridgment | None]:
    """Return the control events that a run's next commit repeats, and what it says of the rest."""
    metadata, spent = assembly.metadata, assembly.spent()
    overwritten = {
        (*log, seq)
        for log, attempt in metadata.attempts.items()
        for seq, event in attempt.control_events
        if attempt.is_overwritten(seq, event)
    }
    shards = {(s.rank, s.at.attempt, s.at.seq) for own in spent.values() for s in own}
    if not metadata.abridged and len(overwritten) < MAX_OVERWRITTEN and len(shards) < MAX_SHARDS:
        return tuple(entry for entry, _ in metadata.entries), None
    left_out = overwritten | shards
    kept = tuple(
        entry
        for entry, event in metadata.entries
        # A field of a later version may mean anything.
        if (entry.rank, entry.attempt, entry.seq) not in left_out
        or events.encode(event) != entry.body
    )
    return kept, Abridgment(tuple(sorted({*metadata.lone_leaders, *spent})))


def is_undercut(metadata: RunMetadata, commit: Commit) -> bool:
    """Whether a fence that the commit did not know of may have made spent events count again."""
    if not metadata.abridged:
        return False
    archived = {cursor.log: cursor.seq for cursor in commit.cursors}
    return any(
        fences.seq < archived.get(Log(log.rank, fences.attempt), 0)
        for log, attempt in metadata.attempts.items()
        if not archived.get(log) and attempt.started and (fences := attempt.started.fences)
    )


def completed(
    metadata: RunMetadata,
    files: RunFiles,
    commit: Commit,
    checker: PartChecker,
    types: Collection[str] = TYPES,
) -> RunMetadata:
    """Add the events of these types that the commit leaves out. A damaged part only warns."""
    if not metadata.abridged:
        return metadata
    from runstore.history.format import parquet

    entries = {(e.rank, e.attempt, e.seq): e for e, _ in metadata.entries}
    is_complete = set(types) == set(TYPES)
    for part in commit.parts_of("events"):
        path = files.folder / part.name
        if error := checker.error_in(str(path), part):
            warn(str(error))
            is_complete = False
            continue
        with storage_errors(f"read {path}"):
            rows = parquet.of_types(parquet.read_table(path, "events"), types)
        for entry in parquet.entries_in(rows):
            entries.setdefault((entry.rank, entry.attempt, entry.seq), entry)
    abridged = None if is_complete else metadata.abridged
    return RunMetadata.of(metadata.attempts, entries.values(), metadata, abridged)
