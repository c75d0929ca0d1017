"""The store log: a folder of files that are written once, each with one event.

Names are unique, so writers need no lock, and two stores merge by union. A file's name gives its
event's clock and *subject*, which is the event's type and a hash of its `name`. So the last event
of a subject is found without reading the others, and a damaged file puts only its own subject in
doubt. schemas/store-log.md has the format.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import msgspec

from runstore import events
from runstore.errors import DamageError, InvalidError, StorageError, storage_errors
from runstore.history.format.store_events import STORE_EVENTS, StoreEvent, type_of
from runstore.storage import fs, host, layout, regular, stamps, workers
from runstore.storage import root as roots
from runstore.storage.blobs import digest_of
from runstore.storage.layout import EventFile, Subject
from runstore.storage.log import frames

_Kind = TypeVar("_Kind", bound=StoreEvent)
Subjects = dict[Subject, list[EventFile]]  # each subject's files, by ascending clock

_MAX_FILE = 3 * frames.MAX_BODY
_LOST = b"lost"  # the body that a repair puts in place of a damaged one


@dataclass(frozen=True)
class Entry:
    """One file of the store log, as it was read."""

    file: EventFile
    body: bytes = b""
    event: StoreEvent | None = None  # only its time and name, if its type is of a later version
    fault: str | None = None  # why it has no event

    @property
    def is_lost(self) -> bool:
        """Whether it has no event, and a repair has accepted that."""
        return self.body == _LOST

    @property
    def order(self) -> tuple[int, float, str]:
        """Its place in the log. One whose time is not known may be the last of its clock."""
        return self.file.clock, self.event.time if self.event else math.inf, self.file.name

    def encoded(self) -> bytes:
        """Return the content of its file."""
        return frames.frame_twice(_salt(self.file), self.file.clock, self.body)


def append(root: Path, event: StoreEvent) -> None:
    """Add an event to a store's log, durably, after all those that the log has now."""
    if len(body := events.encode(event)) > frames.MAX_BODY:
        raise InvalidError(f"an event of {len(body)} bytes is over the limit of {frames.MAX_BODY}")
    roots.create(root)
    with storage_errors(f"write to {(folder := root / layout.STORE_LOG)}"):
        if (clock := StoreLog(root).clock() + 1) > frames.MAX_SEQ:
            raise StorageError(f"{folder} has a file whose clock can go no higher: remove it")
        file = layout.new_event_file(subject_of(type(event), event.name), clock)
        if fault := (entry := _decoded(file, body)).fault:
            raise InvalidError(f"cannot store {event.name!r}: {fault}")
        fs.make_folder(folder)
        fs.publish(folder / file.name, [entry.encoded()])


def advance_clock(log: "StoreLog", clock: int) -> None:
    """Make a folder's later events follow another store's, up to `clock`, without copying those."""
    with storage_errors(f"write to {log.folder}"):
        if clock > log.clock():
            fs.make_folder(log.folder)
            earlier = layout.seen_clocks(log.names())
            fs.publish(log.folder / layout.seen_clock(clock), [])
            for old in earlier[:-1]:  # one stays, since a listing under way may miss the new one
                fs.discard(log.folder / layout.seen_clock(old))


def subject_of(kind: type[StoreEvent], name: str) -> Subject:
    """Return the subject of the events with this class and name."""
    return Subject(type_of(kind), _hash_of(name))


def lost(file: EventFile) -> Entry:
    """Return the entry that stands in for a damaged file after a repair."""
    return _decoded(file, _LOST)


def entry_in(file: EventFile, data: bytes) -> Entry:
    """Decode the content of a file, from the first of its copies that is valid."""
    for _, _, _, body in frames.scan(_salt(file), data):
        return _decoded(file, body)
    return Entry(file, fault="both of its copies fail their checksum")


class StoreLog:
    """Reads a store's log as it is at each call, and a valid file only once. Threads may share it.

    A subclass can read the files from elsewhere, by replacing `names` and `content`.
    """

    def __init__(self, root: Path) -> None:
        self.folder = root / layout.STORE_LOG
        self.place = str(self.folder)  # for messages
        self._valid: dict[str, Entry] = {}  # by the file's name
        self._listed: tuple[stamps.Stamp | None, frozenset[str]] = None, frozenset()
        self._sorted: tuple[frozenset[str], Subjects] = frozenset(), {}

    def names(self) -> frozenset[str]:
        """List the folder. On a local disk, one `stat` shows that it has not changed."""
        with storage_errors(f"read {self.folder}"):
            stamp, listed = stamps.at(self.folder), self._listed
            if stamp and stamp == listed[0]:
                return listed[1]
            settled = stamps.settled(stamp)
            with suppress(FileNotFoundError):
                host.refresh(self.folder.parent)  # or NFS may remember that there was no folder
                names = frozenset(regular.names_in(self.folder))
                self._listed = settled if settled and host.is_local(self.folder) else None, names
                return names
        return frozenset()

    def content(self, file: EventFile) -> bytes | None:
        """Return the bytes of a file, or None if it is gone."""
        with storage_errors(f"read {self.folder / file.name}"), suppress(FileNotFoundError):
            return regular.read(self.folder / file.name, _MAX_FILE)
        return None

    def subjects(self, kind: type[StoreEvent] | None = None) -> Subjects:
        """Return the files of each subject, or of those of one class. No file is read."""
        names, (known, subjects) = self.names(), self._sorted
        if names is not known and names != known:
            subjects = {}
            for file in layout.event_files(names):
                subjects.setdefault(file.subject, []).append(file)
        self._sorted = names, subjects
        if kind is None:
            return subjects
        return {key: files for key, files in subjects.items() if key.type == type_of(kind)}

    def clock(self) -> int:
        """Return the highest clock that this store has seen, or 0."""
        own = (files[-1].clock for files in self.subjects().values())
        return max([0, *own, *layout.seen_clocks(self._sorted[0])])

    def read(self, files: Iterable[EventFile]) -> list[Entry]:
        """Return the entries of these files, damaged ones too, in the order of the log."""
        entries, unread = list[Entry](), list[EventFile]()
        for file in files:
            if entry := self._valid.get(file.name):
                entries.append(entry)
            else:
                unread.append(file)
        workers.each(lambda file: entries.append(self._read(file)), unread, alone=len(unread) < 4)
        return sorted(entries, key=lambda entry: entry.order)

    def entries(self, kind: type[StoreEvent] | None = None) -> list[Entry]:
        """Return every entry, or those of one class, in the order of the log."""
        return self.read(file for files in self.subjects(kind).values() for file in files)

    def last_of(self, files: list[EventFile]) -> Entry:
        """Return the entry that counts among the files of a subject. It may be a damaged one."""
        return self.read(_highest(files))[-1]

    def last(self, kind: type[_Kind], name: str) -> _Kind | None:
        """Return the event that counts for a name, if it has any. Raises if that is damaged."""
        if not (files := self.subjects().get(subject_of(kind, name))):
            return None
        if not isinstance((entry := self.last_of(files)).event, kind):
            raise DamageError(self.report(entry))
        return entry.event

    def current(self, kind: type[_Kind]) -> dict[str, _Kind]:
        """Return the event that counts for each name. A name is left out if that is damaged."""
        entries = self.read(f for files in self.subjects(kind).values() for f in _highest(files))
        lasts = {entry.file.subject: entry.event for entry in entries}
        return {event.name: event for event in lasts.values() if isinstance(event, kind)}

    def report(self, entry: Entry) -> str:
        """Return a message about an entry that has no event."""
        return f"{self.place}/{entry.file.name} is damaged: {entry.fault}"

    def _read(self, file: EventFile) -> Entry:
        try:
            data = self.content(file)
        except DamageError:
            return Entry(file, fault="it is no regular file, or is too large")
        entry = Entry(file, fault="it is missing") if data is None else entry_in(file, data)
        if entry.event:  # any other may yet be replaced by a valid copy
            self._valid[file.name] = entry
        return entry


class _Head(StoreEvent, frozen=True, tag_field="_"):
    """What all events share. It reads an event whose type this version does not know."""


def _decoded(file: EventFile, body: bytes) -> Entry:
    if body == _LOST:
        return Entry(file, body, fault="its event was lost")
    try:
        events.decode(body)  # which refuses what JSON cannot hold
        event = msgspec.msgpack.decode(body, type=STORE_EVENTS.get(file.subject.type, _Head))
    except msgspec.DecodeError as error:
        return Entry(file, fault=f"it holds no event ({error})")
    if Subject(events.decode_head(body).type, _hash_of(event.name)) != file.subject:
        return Entry(file, fault="its event does not match its name")
    return Entry(file, body, event)


def _highest(files: list[EventFile]) -> Iterable[EventFile]:
    return takewhile(lambda file: file.clock == files[-1].clock, reversed(files))


def _hash_of(name: str) -> str:
    return digest_of(name.encode())[:16]


def _salt(file: EventFile) -> int:
    return crc32(file.name.encode())
