"""What a run must be able to load from blobs, by the names that a user knows it by."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from runstore.events import Inspected, Media, Position, Saved
from runstore.history import blob_refs
from runstore.history.blob_refs import BlobRef
from runstore.history.snapshot import Snapshot


class Use(NamedTuple):
    """A blob, and what it is to a user."""

    label: str
    ref: BlobRef
    checkpoint: Position | None = None  # where its lead stands


def uses_in(run: Snapshot, without: Collection[str]) -> Iterator[Use]:
    """Yield all that should load. `without` names the parts that cannot be read."""
    for found in run.assembly.whole:
        label = f"the checkpoint at step {found.lead.event.step}"
        for part in () if found.dropped else found.parts.values():
            if not run.is_omitted(part.event.state):
                yield from (
                    Use(label, ref, found.lead.at) for ref in blob_refs.in_event(part.event)
                )
    attempts = {a.inspected: log.attempt for log, a in run.journal.attempts.items()}
    for ref in blob_refs.of_run(run, "values", without):
        match ref.event:
            case Saved(path=path):
                yield Use(f"the file {path!r}", ref)
            case Inspected() as event:
                which = f"attempt {attempts[event]}" if event in attempts else "a fenced attempt"
                yield Use(f"the source and provenance of {which}", ref)
            case Media(key=key, step=step):
                yield Use(f"{key!r} at step {step}", ref)
