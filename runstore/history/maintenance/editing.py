"""Adding an event, such as new labels, from outside a run: an attached attempt, written whole."""

import os
from collections.abc import Sequence
from pathlib import Path
from random import SystemRandom

from msgspec.structs import replace

from runstore import events
from runstore.errors import InvalidError, NotFoundError, storage_errors
from runstore.events import Described, Ended, Event, Started
from runstore.history.maintenance import worklist
from runstore.history.state.liveness import this_process
from runstore.history.state.metadata import EDITS
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage.log.segment_builder import SegmentBuilder
from runstore.storage.root import check_writable
from runstore.storage.run_files import Log, RunFiles
from runstore.values.scalars import checked_text, checked_texts


def labels_of(name: object, group: object, notes: object, tags: object) -> Described:
    """Check a run's labels and make their event. Those that are None stay as they were."""

    def optional(value: object, what: str) -> str | None:
        return None if value is None else checked_text(value, what)

    return Described(
        events.now(),
        optional(name, "name"),
        optional(group, "group"),
        optional(notes, "notes"),
        None if tags is None else tuple(checked_texts(tags, "tags") or ()),
    )


def check_project(project: object) -> str:
    """Return the project's name, or raise if it is not valid."""
    if not (text := checked_text(project, "project")):
        raise InvalidError("project must not be empty")
    return text


def edit(
    root: Path, run_id: str, event: Event | list[Event], generation: int | None = None
) -> Snapshot:
    """Add a control event, or several at once, in an attached attempt of their own.

    Returns the run as it is then, without its records.
    """
    check_writable(root)
    added = event if isinstance(event, list) else [event]
    reader, now = RunReader(root, run_id, generation, control_only=True), added[0].time
    while run := reader.read():
        log = Log(0, SystemRandom().choice(EDITS))
        token, project = os.urandom(8).hex(), run.metadata.project
        started = Started(now, run_id, project, token, this_process(), attached=True)
        timed = [replace(each, time=run.metadata.after_labels(now)) for each in added]
        if opened := open_log(reader, run.files, log, [started, *timed, Ended(now, "finished", 0)]):
            return opened[1]
    raise NotFoundError(f"there is no run {run_id!r} in {root}")


def open_log(
    reader: RunReader, files: RunFiles, log: Log, opening: Sequence[Event]
) -> tuple[SegmentBuilder, Snapshot] | None:
    """Publish a log's first segment, with control events of which the first is `Started`.

    Returns the segment and the run with it, or None if another process has that attempt.
    """
    segment, after = SegmentBuilder(files, log), None
    for event in opening:
        segment.add(events.encode(event), twice=True)

    def counts() -> bool:
        nonlocal after
        if not (after := reader.read()) or after.files != files:
            return False
        return after.metadata.attempts[log].started == opening[0]

    with storage_errors(f"write {segment.path}"):
        if not (segment.publish(counts) and after):
            return None
    worklist.add(after.root, after.run_id)
    return segment, after
