"""What every reader gives: a run as another tool's files tell it."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from runstore import naming
from runstore.events import Described, Ended, Event, Media, Metrics, Text
from runstore.interchange.imports.points import Points
from runstore.storage.blobs import digest_of
from runstore.storage.pins import BlobWriter

UNTIMED = 0  # the time of a record whose file gives none
LATEST = 253_402_300_800  # seconds to the year 10000

Stored = tuple[str, dict[str, Any], str | None]  # a media event's kind, meta and blob


class Value(msgspec.Struct):
    """A record that needs blobs. Its content is read only if the store lacks the record."""

    time: int
    step: int
    key: str
    store: Callable[[BlobWriter], Stored]


Item = Event | Value | Points


@dataclass
class Attempt:
    """What one process wrote.

    Each of `streams` grows only at its end, so a count says how much of it has been imported.
    Its name is unique in the run, as the attempt's is. `ending` is None if the process died.
    The exceptions are in `stable`, such as a table whose last line has no end: only so many
    records of that stream are sure to stay as they are.
    """

    name: str
    began: int
    streams: dict[str, list[Item]]
    ending: Ended | None
    config: dict[str, Any] = field(default_factory=dict)
    labels: Described = field(default_factory=lambda: Described(0))
    files: dict[str, Path] = field(default_factory=dict)
    rank: int = 0
    stable: dict[str, int] = field(default_factory=dict)


@dataclass
class Source:
    """One run. `origin` is the same wherever its files are moved.

    Where the files have no id of any kind, the run is `anonymous`: others may have its origin.
    `aliases` are the origins and ids that it had before its first record was whole.
    """

    origin: str
    run_id: str
    name: str | None
    path: Path
    attempts: list[Attempt]
    project: str | None = None
    anonymous: bool = False
    aliases: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Shaped:
    """The runs of some files, and those that an earlier import may have made of them instead."""

    sources: list[Source]
    earlier: Callable[[], Iterable[Source]] = tuple


def id_of(name: str, origin: str) -> str:
    """A readable id for a run that its tool gave none, or none that a store takes."""
    slug = re.sub(r"[^A-Za-z0-9._]+", "-", name)[-80:].strip("-.")
    return f"{slug}-{digest_of(origin.encode())[:8]}".lstrip("-")


def own_id(given: str, origin: str) -> str:
    """The id that a tool gave a run, or one made from it if a store does not take that."""
    return given if naming.is_id(given) and len(given) <= 120 else id_of(given, origin)


def numbers(time: int, step: int, values: dict[str, float]) -> Metrics:
    """The event that logs these numbers."""
    return Metrics(time, step, tuple(values), struct.pack(f"<{len(values)}d", *values.values()))


def micros(seconds: object) -> int:
    """A Unix time as events have it, or UNTIMED if it is none."""
    if isinstance(seconds, int | float) and 0 < seconds < LATEST:
        return round(seconds * 1e6)
    return UNTIMED


def modified(path: Path) -> int:
    """When a file was last changed, as events have times."""
    return micros(path.stat().st_mtime)


def last_time(streams: dict[str, list[Item]], began: int) -> int:
    """The time of the streams' last record, or `began` if that is later."""
    return max([began, *(items[-1].time for items in streams.values() if items)])


def keys_of(item: Item) -> Iterable[str]:
    """The keys of the records that an item stands for."""
    if isinstance(item, Points):
        return [item.keys[key] for key in set(item.rows["key"].tolist())]
    if isinstance(item, Metrics):
        return item.keys
    return [item.key] if isinstance(item, Value | Text | Media) else []


def numbers_in(event: Metrics) -> Iterator[tuple[str, float]]:
    """The key and value of each number in an event."""
    return zip(event.keys, struct.unpack(f"<{len(event.keys)}d", event.values), strict=True)


def size_of(item: Item) -> int:
    """How many of a stream's records an item stands for."""
    return len(item.rows) if isinstance(item, Points) else 1


def split(items: list[Item], count: int) -> tuple[list[Item], list[Item]]:
    """The first `count` records of a stream, and the rest."""
    for index, item in enumerate(items):
        if count < size_of(item):
            if not (count and isinstance(item, Points)):
                return items[:index], items[index:]
            head, rest = Points(item.keys, item.rows[:count]), Points(item.keys, item.rows[count:])
            return [*items[:index], head], [rest, *items[index + 1 :]]
        count -= size_of(item)
    return items, []
