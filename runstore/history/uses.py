"""What a run keeps in blobs, by the names that a user knows it by."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from runstore import events
from runstore.events import Inspected, Media, Position, Saved
from runstore.history import parquet
from runstore.history.references import is_left_out
from runstore.history.snapshot import Snapshot
from runstore.storage.blobs import Blobs
from runstore.values import kinds


class Use(NamedTuple):
    label: str
    blobs: Blobs
    digest: str
    is_manifest: bool = False
    checkpoint: Position | None = None  # where its lead stands


def uses_in(run: Snapshot, without: Collection[str]) -> Iterator[Use]:
    """`without` names the parts that cannot be read."""
    for found in run.assembly.whole:
        label = f"the checkpoint at step {found.lead.event.step}"
        for part in () if found.dropped else found.parts.values():
            if not is_left_out(run, part.event.state):
                yield Use(label, run.state, part.event.state, True, found.lead.at)
    for entry, written in run.journal.written:
        if isinstance(written, Saved):
            yield from (Use(f"the file {written.path!r}", run.blobs, d) for d in written.blobs)
        elif isinstance(written, Inspected):
            label = f"the source and provenance of attempt {entry.attempt}"
            yield from (Use(label, run.blobs, d) for d in (written.details, *written.source))
    for event in _values(run, without):
        if isinstance(event, Media) and event.blob:
            is_manifest = event.kind in kinds.KINDS and event.kind not in kinds.WITHOUT_MANIFEST
            yield Use(f"{event.key!r} at step {event.step}", run.blobs, event.blob, is_manifest)


def _values(run: Snapshot, without: Collection[str]) -> Iterator[events.Event | None]:
    for part in run.records.parts("values"):
        if part.name not in without:
            rows = parquet.read_rows(run.records.path_of(part), "values")
            yield from (events.from_json(p.json) for p in rows.value if p.type == "media")
    for batch in run.batches:
        yield from (
            events.decode(entry.body) for entry, head in batch.keyed if head.type == "media"
        )
