"""The kinds of logged value that are neither numbers nor text.

A kind is a module with `accepts`, `encode` and `decode`, and a line in `KINDS`.
"""

from typing import Any, Protocol

from runstore.errors import StorageError, UnsupportedError
from runstore.events import Event, Media, Text
from runstore.storage.blobs import Blobs
from runstore.storage.holds import Hold
from runstore.values import array, histogram, image


class Kind(Protocol):
    def accepts(self, value: Any) -> bool: ...

    def encode(self, value: Any, hold: Hold) -> tuple[dict[str, Any], str | None]:
        """Store what is large, and return the event's `meta` and `blob`."""

    def decode(self, event: Media, blobs: Blobs) -> Any: ...


KINDS: dict[str, Kind] = {"image": image, "histogram": histogram, "array": array}
WITHOUT_MANIFEST = ("image", "histogram")  # their blob is the value itself, and names no other


def kind_of(value: object) -> str:
    for name, kind in KINDS.items():
        if kind.accepts(value):
            return name
    raise UnsupportedError("log numbers, text, PIL images, histograms, arrays or dicts of them")


def value_of(event: Event | None, blobs: Blobs) -> Any:
    """What was logged."""
    if isinstance(event, Text):
        return event.text
    if isinstance(event, Media) and event.kind in KINDS:
        return KINDS[event.kind].decode(event, blobs)
    raise StorageError("this kind of value was logged by a later version: upgrade runstore")
