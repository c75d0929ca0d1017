"""The kinds of logged value that are neither numbers nor text.

A kind is a module with the functions of `Kind`, and a line in `KINDS`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from runstore.errors import InvalidError, StorageError, UnsupportedError, decoding, storage_errors
from runstore.events import Event, Media, Text
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.media import animation, array, audio, geometry, histogram, image, table


class Kind(Protocol):
    """The functions that store, load and export one kind of value."""

    def accepts(self, value: Any) -> bool:
        """Whether a logged value is of this kind."""

    def encode(self, value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
        """Store what is large, and return the event's `meta` and `blob`."""

    def decode(self, event: Media, blobs: Blobs) -> Any:
        """Load the value that an event stands for."""

    def suffixes(self, event: Media) -> tuple[str, ...]:
        """The suffixes of the files that it can be exported as, the usual one first."""

    def export(self, event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
        """The value as a file with one of its `suffixes`."""


# An array in its event. As an "array", the first release would take it for one whose blob is lost.
SMALL_ARRAY = "small-array"

KINDS: dict[str, Kind] = {
    "image": image,
    "animation": animation,
    "histogram": histogram,
    "audio": audio,
    "table": table,
    "mesh": geometry.Kind(geometry.Mesh),
    "points": geometry.Kind(geometry.PointCloud),
    "array": array,  # last, since it takes any list
    SMALL_ARRAY: array,
}
# Their blob names no other.
WITHOUT_MANIFEST = ("image", "animation", "histogram", "table", SMALL_ARRAY)


def kind_of(value: object) -> str:
    """The name of the first kind that accepts a value. Raises if none does."""
    for name, kind in KINDS.items():
        if kind.accepts(value):
            return name
    raise UnsupportedError("log numbers, text, arrays, images, runstore's value types, or dicts")


def store(kind: str, value: Any, blob_writer: BlobWriter) -> tuple[str, dict[str, Any], str | None]:
    """Store a value of this kind, and return its event's `kind`, `meta` and `blob`."""
    meta, blob = KINDS[kind].encode(value, blob_writer)
    return SMALL_ARRAY if kind == "array" and blob is None else kind, meta, blob


def shown(kind: str) -> str:
    """The name that users see for an event's kind, as the view `media` has it."""
    return "array" if kind == SMALL_ARRAY else kind


def value_of(event: Event | None, blobs: Blobs) -> Any:
    """Load the value that was logged as this event."""
    if isinstance(event, Text):
        return event.text
    media = _known(event)
    with _decoding(media):
        return KINDS[media.kind].decode(media, blobs)


def file_of(
    event: Event | None, blobs: Blobs, suffix: str | None
) -> tuple[str, bytes | memoryview]:
    """Export a logged value, and return a suffix (the given or the usual one) and the file."""
    if isinstance(event, Text):
        return suffix or ".txt", event.text.encode()
    media = _known(event)
    with _decoding(media):
        choices = KINDS[media.kind].suffixes(media)
    if suffix is not None and suffix.lower() not in choices:
        raise InvalidError(f"{media.key!r} is exported as {' or '.join(choices)}, not {suffix!r}")
    suffix = suffix.lower() if suffix else choices[0]
    with _decoding(media):
        return suffix, KINDS[media.kind].export(media, blobs, suffix)


@contextmanager
def _decoding(media: Media) -> Iterator[None]:
    what = f"{media.key!r} at step {media.step}"
    with storage_errors(f"read {what}"), decoding(what):  # PIL raises OSError for a bad file
        yield


def _known(event: Event | None) -> Media:
    if isinstance(event, Media) and event.kind in KINDS:
        return event
    raise StorageError("this kind of value was logged by a later version: upgrade runstore")
