"""The summary index: the idle runs' rows of the summary views, in memory and in a file.

It is derived. An entry counts only while its run's folder holds the same files. The file has
the hash of the rest, a version, an Arrow stream for each view, and then the entries in MessagePack.
The tables are used where they lie in its bytes, with no copy.
"""

import os
from bisect import bisect_left, bisect_right
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import pyarrow as pa

from runstore.history.format.commit import Damage, Part
from runstore.query.cache import packs
from runstore.query.cache.sources import Renamed
from runstore.query.cache.summary_views import VIEWS, table_of
from runstore.storage import fs, layout, regular
from runstore.storage.blobs import digest_of
from runstore.storage.stamps import Stamp

_VERSION = 4  # raise it when a change of the code gives other rows for the same events
_DIGEST = 64  # bytes of a hash in hex, which the version is too
_MAX_CHUNKS = 100  # of a table, before it is copied into one
_MAX_WAITING = 1000  # runs whose tables have not been merged into the others yet


class IdlePart(Part, frozen=True, gc=False):
    """A part without its statistics. Python's garbage collector need not visit it, for each run."""


class IdleRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is remembered of an idle run. It changes only when the names in its folder do."""

    names: str  # the hash of those names
    commit: str = ""  # the commit's file name
    stamp: tuple[int, int] = (0, 0)  # the commit's size and modification time
    parts: tuple[IdlePart, ...] = ()
    damage: tuple[Damage, ...] = ()
    renamed: Renamed = ()
    folder: Stamp | None = None  # on a local disk, which saves the next process a listing


class SummaryIndex:
    """Holds the idle runs and their rows. The caller checks that each entry is still current."""

    def __init__(self, root: Path) -> None:
        self._path = layout.index(root)
        self.runs: dict[str, IdleRun] = {}
        self.unsaved = 0  # changes since the file was read or written
        self._tables = {name: table_of(name, []) for name in VIEWS}
        self._added: dict[str, dict[str, pa.Table]] = {}  # by run; not yet in `_tables`
        self._dropped: set[str] = set()  # still in `_tables`

    def put(self, run_id: str, idle: IdleRun, tables: dict[str, pa.Table]) -> None:
        """Add or replace a run, with its rows of the summary views."""
        self.drop(run_id)
        self.runs[run_id], self._added[run_id] = idle, tables
        self.unsaved += 1
        if len(self._added) >= _MAX_WAITING:
            self.tables()

    def note_folder(self, run_id: str, stamp: Stamp | None) -> None:
        """Remember the stamp that a run's folder had when its entry was found to be current."""
        if stamp and (idle := self.runs[run_id]).folder != stamp:
            self.runs[run_id] = msgspec.structs.replace(idle, folder=stamp)
            self.unsaved += run_id not in self._added

    def drop(self, run_id: str) -> None:
        """Remove a run, if it is there."""
        if self.runs.pop(run_id, None) and self._added.pop(run_id, None) is None:
            self._dropped.add(run_id)

    def tables(self) -> dict[str, pa.Table]:
        """Return each summary view of all the runs, after merging in the changes that wait."""
        if self._added or self._dropped:
            changed = sorted(self._dropped.union(self._added))
            self._tables = {name: self._merged(name, changed) for name in VIEWS}
            self._added, self._dropped = {}, set()
        return self._tables

    def load(self) -> bool:
        """Replace the runs with those in the file. Return False if there is no usable file."""
        with suppress(OSError, msgspec.DecodeError, pa.ArrowException, KeyError):
            if (body := _body(self._path)) is not None and body[:_DIGEST] == _version():
                streams = pa.BufferReader(body := body[_DIGEST:])
                tables = {name: _table(streams, name) for name in VIEWS}
                self.runs = msgspec.msgpack.decode(body[streams.tell() :], type=dict[str, IdleRun])
                self._tables, self._added, self._dropped, self.unsaved = tables, {}, set(), 0
                return True
        return False

    def save(self) -> None:
        """Write the file, for the next process."""
        self.unsaved, sink = 0, pa.BufferOutputStream()
        sink.write(_version())
        for table in self.tables().values():
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table.combine_chunks())
        sink.write(msgspec.msgpack.encode(self.runs))
        body = memoryview(sink.getvalue()).cast("B")
        with suppress(FileExistsError):
            fs.mkdir(self._path.parent)
        fs.place(self._path, [digest_of(body).encode(), body])

    def _merged(self, name: str, changed: list[str]) -> pa.Table:
        """Return a view with the rows of these runs replaced. The others' are not copied."""
        table, start = self._tables[name], 0
        run_ids, pieces = table["run_id"], []
        added: list[pa.Table] = []
        for run_id in changed:  # in order, as the rows are
            if (end := bisect_left(run_ids, run_id, start, key=str)) > start:
                pieces += [*_joined(added), table.slice(start, end - start)]
                added = []
            start = bisect_right(run_ids, run_id, end, key=str) if run_id in self._dropped else end
            if name in (own := self._added.get(run_id, {})):
                added.append(own[name])
        pieces += [*_joined(added), table.slice(start)]
        if not (pieces := list(filter(len, pieces))):
            return table_of(name, [])
        table = pa.concat_tables(pieces)
        return table.combine_chunks() if table["run_id"].num_chunks > _MAX_CHUNKS else table


def damaged_files(root: Path) -> list[tuple[Path, str]]:
    """Return each damaged file of the index, with what is wrong. Readers pass over them."""
    damaged = []
    for path, digest in [(layout.index(root), None), *layout.packs(root).items()]:
        with suppress(FileNotFoundError):
            if not path.is_file() and path.exists():
                damaged.append((path, "it is not a regular file"))
            elif digest_of(regular.read(path)) != digest if digest else _body(path) is None:
                damaged.append((path, "it is damaged"))
    return damaged


def discard(root: Path) -> None:
    """Remove the summary index and the damaged packs. A connection may be reading the others."""
    for path in (layout.index(root), *(path for path, _ in damaged_files(root))):
        fs.remove(path)
    packs.tidy(root)


def names_hash(names: list[str]) -> str:
    """Return a hash of the names in a run's folder, whatever their order."""
    return digest_of(os.fsencode("/".join(sorted(names))))[:32]


@cache
def _version() -> bytes:
    schemas = [schema.to_string() for _, schema in VIEWS.values()]
    return digest_of(repr([_VERSION, *schemas]).encode()).encode()


def _body(path: Path) -> memoryview | None:
    data = memoryview(regular.read(path))
    return data[_DIGEST:] if digest_of(data[_DIGEST:]).encode() == data[:_DIGEST] else None


def _joined(tables: list[pa.Table]) -> list[pa.Table]:
    return [pa.concat_tables(tables).combine_chunks()] if tables else []


def _table(streams: pa.BufferReader, name: str) -> pa.Table:
    table = pa.ipc.open_stream(streams).read_all()
    table.validate(full=True)
    if table.schema != VIEWS[name][1]:
        raise KeyError(name)
    return table
