"""The summary index: the idle runs' rows of the summary views, in memory and in a file.

It is derived. An entry counts only while its run's folder holds the same files.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from runstore.history.format import columns
from runstore.history.format.commit import Damage, Part
from runstore.query.cache import packs
from runstore.query.cache.sources import Renamed
from runstore.query.cache.summary_views import VIEWS, table_of
from runstore.storage import fs, layout, regular
from runstore.storage.blobs import digest_of
from runstore.storage.stamps import Stamp

_VERSION = 4  # raise it when a change of the code gives other rows for the same events
_DIGEST = 64  # bytes at the start of the file: the hash of the rest, in hex
_MAX_WAITING = 1000  # runs whose tables have not been merged into the others yet


class IdleRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is remembered of an idle run. It changes only when the names in its folder do."""

    names: str  # the hash of those names
    commit: str = ""  # the commit's file name
    stamp: tuple[int, int] = (0, 0)  # the commit's size and modification time
    parts: tuple[Part, ...] = ()
    damage: tuple[Damage, ...] = ()
    renamed: Renamed = ()
    folder: Stamp | None = None  # on a local disk, which saves the next process a listing


class _Index(msgspec.Struct):
    """The body of the file `index/overview`."""

    version: str
    runs: dict[str, IdleRun]
    tables: dict[str, bytes]  # the summary views, as Arrow streams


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
            dropped, tables = columns.of_texts(sorted(self._dropped), pa.string()), {}
            for name, table in self._tables.items():
                if self._dropped:
                    table = table.filter(pc.invert(pc.is_in(table["run_id"], dropped)))
                if added := [own[name] for own in self._added.values() if name in own]:
                    table = pa.concat_tables([table, *added]).sort_by("run_id")
                tables[name] = table.combine_chunks() if len(table) else table_of(name, [])
            self._tables, self._added, self._dropped = tables, {}, set()
        return self._tables

    def load(self) -> bool:
        """Replace the runs with those in the file. Return False if there is no usable file."""
        with suppress(OSError, msgspec.DecodeError, pa.ArrowException, KeyError):
            if (body := _body(self._path)) is not None:
                index = msgspec.msgpack.decode(body, type=_Index)
                if index.version == _version():
                    self._tables = {n: _table(index.tables[n], n) for n in VIEWS}
                    self.runs, self._added, self._dropped, self.unsaved = index.runs, {}, set(), 0
                    return True
        return False

    def save(self) -> None:
        """Write the file, for the next process."""
        self.unsaved, streams = 0, {}
        for name, table in self.tables().items():
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table)
            streams[name] = sink.getvalue().to_pybytes()
        body = msgspec.msgpack.encode(_Index(_version(), self.runs, streams))
        with suppress(FileExistsError):
            fs.mkdir(self._path.parent)
        fs.place(self._path, [digest_of(body).encode(), body])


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
def _version() -> str:
    schemas = [schema.to_string() for _, schema in VIEWS.values()]
    return digest_of(repr([_VERSION, *schemas]).encode())


def _body(path: Path) -> memoryview | None:
    data = memoryview(regular.read(path))
    return data[_DIGEST:] if digest_of(data[_DIGEST:]).encode() == data[:_DIGEST] else None


def _table(stream: bytes, name: str) -> pa.Table:
    table = pa.ipc.open_stream(stream).read_all()
    table.validate(full=True)
    if table.schema != VIEWS[name][1]:
        raise KeyError(name)
    return table
