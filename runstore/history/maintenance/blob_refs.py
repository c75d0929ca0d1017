"""Which blobs an event names. Whatever keeps, checks, measures or copies blobs asks here."""

import json
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from runstore import events
from runstore.errors import DamageError, decoding
from runstore.events import Checkpointed, Event, Inspected, Media, Saved
from runstore.history.format import commit
from runstore.history.format.store_log import Entry
from runstore.storage.blobs import Blobs
from runstore.storage.layout import AREAS, DIGEST, Area
from runstore.values.state.manifest import blobs_of

if TYPE_CHECKING:
    from runstore.history.state.snapshot import Snapshot


class BlobRef(NamedTuple):
    """A blob that an event names.

    A "manifest" lists further blobs. A "guess" looks like a hash, in an event or a field of a later
    version: there may be no such blob, and if there is, it may be a manifest.
    """

    area: Area
    digest: str
    kind: Literal["plain", "manifest", "guess"]
    event: Event | None = None

    def expand(self, blobs: Blobs) -> list[str]:
        """List every blob that it needs, with itself last. Raises for a damaged manifest."""
        try:
            return [self.digest] if self.kind == "plain" else blobs_of(blobs, self.digest)
        except DamageError:
            if self.kind == "guess":
                return [self.digest]
            raise


def in_payload(payload: str) -> Iterator[BlobRef]:
    """Yield the blobs that an event names, from its JSON form."""
    if not DIGEST.search(payload):
        return
    with decoding("a stored event"):
        fields: dict[str, Any] = json.loads(payload)
        event = events.decode(events.encode(fields))
    yield from in_event(event)
    if event and not (isinstance(event, Media) and _blob_kind_of(event) is None):
        fields = {name: v for name, v in fields.items() if name not in event.__struct_fields__}
    # Freeing checkpoints reads no event that has a key, so those can name only logged values.
    areas: tuple[Area, ...] = ("values",) if hasattr(event, "key") or "key" in fields else AREAS
    for digest in DIGEST.findall(events.to_json(fields)):
        yield from (BlobRef(area, digest, "guess") for area in areas)


def in_body(body: bytes) -> Iterator[BlobRef]:
    """Yield the blobs that an event names, from the form that it has in a log."""
    if events.decode_head(body).type != "metrics":
        yield from in_payload(events.body_to_json(body))


def guessed_in(entry: Entry) -> Iterator[BlobRef]:
    """Yield what may be blobs in those fields of a store log's event that this version lacks."""
    if entry.event and DIGEST.search(entry.body.decode("latin-1")):
        fields, known = msgspec.msgpack.decode(entry.body), entry.event.__struct_fields__
        unknown = {name: value for name, value in fields.items() if name not in known}
        for digest in DIGEST.findall(events.to_json(unknown)):
            yield from (BlobRef(area, digest, "guess") for area in AREAS)


def of_run(run: "Snapshot", area: Area, without: Collection[str] = ()) -> Iterator[BlobRef]:
    """Yield a run's blobs in one area, once for each time that it names them.

    Those of checkpoints that can no longer be asked for are left out. It raises if a Parquet file
    cannot be read, unless that is named in `without`.
    """
    if area == "state":
        yield from (ref for shard in run.assembly.needed for ref in in_event(shard.event))
    for attempt in run.metadata.attempts.values():
        yield from (ref for ref in attempt.collect(_besides_state) if ref.area == area)
    if area == "values":
        for payload in run.records.payloads(without):
            yield from in_payload(payload)


def _besides_state(entry: commit.Entry, event: Event | None) -> Iterator[BlobRef]:
    """Yield the blobs that a control event names, except for the state of a checkpoint."""
    # Most hold no hash, or that of a checkpoint alone, and need not be decoded again.
    if len(DIGEST.findall(entry.body.decode("latin-1"))) > isinstance(event, Checkpointed):
        yield from (ref for ref in in_body(entry.body) if not isinstance(ref.event, Checkpointed))


def in_event(event: Event | None) -> Iterator[BlobRef]:
    """Yield the blobs that an event names in the fields that this version knows."""
    match event:
        case Checkpointed():
            yield BlobRef("state", event.state, "manifest", event)
        case Saved():
            yield from (BlobRef("values", digest, "plain", event) for digest in event.blobs)
        case Inspected():
            for digest in (event.details, *event.source):
                yield BlobRef("values", digest, "plain", event)
        case Media(blob=str(digest)) if kind := _blob_kind_of(event):
            yield BlobRef("values", digest, kind, event)


def _blob_kind_of(media: Media) -> Literal["plain", "manifest"] | None:
    """Say what a value's blob is, or return None for a kind of value of a later version."""
    from runstore.values.media import kinds  # loads PIL

    if media.kind not in kinds.KINDS:
        return None
    return "plain" if media.kind in kinds.WITHOUT_MANIFEST else "manifest"
