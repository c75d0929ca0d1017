"""The index: what was read from the runs that have no log, kept so that others need not.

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
from runstore.query.cache import packs, summary_views
from runstore.storage import fs, layout, regular
from runstore.storage.blobs import digest_of

_VERSION = 3  # raise it when a change of the code gives other rows for the same events
_DIGEST = 64


class IdleRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A run with no log. It can change only by a change of the names in its folder."""

    names: str  # their hash
    commit: str = ""  # its name
    stamp: tuple[int, int] = (0, 0)  # its size and modification time
    parts: tuple[Part, ...] = ()
    damage: tuple[Damage, ...] = ()


class _Index(msgspec.Struct):
    version: str
    runs: dict[str, IdleRun]
    tables: dict[str, bytes]  # the small views, as Arrow streams


def load(root: Path) -> tuple[dict[str, IdleRun], dict[str, pa.Table]] | None:
    """None if there is none that can be used."""
    with suppress(OSError, msgspec.DecodeError, pa.ArrowException, KeyError):
        if (body := _body(layout.index(root))) is not None:
            found = msgspec.msgpack.decode(body, type=_Index)
            if found.version == _version():
                return found.runs, {
                    name: _table(found.tables[name], name) for name in summary_views.VIEWS
                }
    return None


def save(root: Path, runs: dict[str, IdleRun], tables: dict[str, pa.Table]) -> None:
    streams = {}
    for name, table in tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        streams[name] = sink.getvalue().to_pybytes()
    body = msgspec.msgpack.encode(_Index(_version(), runs, streams))
    path = layout.index(root)
    with suppress(FileExistsError):
        fs.mkdir(path.parent)
    fs.place(path, [digest_of(body).encode(), body])


def damaged_files(root: Path) -> list[tuple[Path, str]]:
    """The derived files that are damaged. Readers pass over them."""
    found = []
    for path, digest in [(layout.index(root), None), *layout.packs(root).items()]:
        with suppress(FileNotFoundError):
            if not path.is_file() and path.exists():
                found.append((path, "it is not a regular file"))
            elif digest_of(regular.read(path)) != digest if digest else _body(path) is None:
                found.append((path, "it is damaged"))
    return found


def discard(root: Path) -> None:
    """Remove the index, and the packs that are damaged. A connection may hold the others."""
    for path in (layout.index(root), *(path for path, _ in damaged_files(root))):
        fs.remove(path)
    packs.tidy(root)


def names_hash(names: list[str]) -> str:
    return digest_of(os.fsencode("/".join(sorted(names))))[:32]


@cache
def _version() -> str:
    schemas = [schema.to_string() for _, schema in summary_views.VIEWS.values()]
    return digest_of(repr([_VERSION, *schemas]).encode())


def _body(path: Path) -> memoryview | None:
    data = memoryview(regular.read(path))
    return data[_DIGEST:] if digest_of(data[_DIGEST:]).encode() == data[:_DIGEST] else None


def _table(stream: bytes, name: str) -> pa.Table:
    table = pa.ipc.open_stream(stream).read_all()
    table.validate(full=True)
    if table.schema != summary_views.VIEWS[name][1]:
        raise KeyError(name)
    return table


_MAX_WAITING = 1000  # runs whose rows are still Python objects


class SummaryIndex:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.runs: dict[str, IdleRun] = {}
        self.unsaved = 0  # changes since the index was read or written
        self._tables = {name: summary_views.table_of(name, []) for name in summary_views.VIEWS}
        self._added: dict[str, dict[str, pa.Table]] = {}
        self._dropped: set[str] = set()

    def put(self, run_id: str, idle: IdleRun, tables: dict[str, pa.Table]) -> None:
        self.drop(run_id)
        self.runs[run_id], self._added[run_id] = idle, tables
        self.unsaved += 1
        if len(self._added) >= _MAX_WAITING:
            self.tables()

    def drop(self, run_id: str) -> None:
        if self.runs.pop(run_id, None) and self._added.pop(run_id, None) is None:
            self._dropped.add(run_id)

    def tables(self) -> dict[str, pa.Table]:
        if self._added or self._dropped:
            dropped, tables = columns.of_texts(sorted(self._dropped), pa.string()), {}
            for name, table in self._tables.items():
                if self._dropped:
                    table = table.filter(pc.invert(pc.is_in(table["run_id"], dropped)))
                if added := [own[name] for own in self._added.values() if name in own]:
                    table = pa.concat_tables([table, *added]).sort_by("run_id")
                tables[name] = (
                    table.combine_chunks() if len(table) else summary_views.table_of(name, [])
                )
            self._tables, self._added, self._dropped = tables, {}, set()
        return self._tables

    def load(self) -> bool:
        """Take the index's runs in place of these. Each has yet to be checked."""
        if found := load(self._root):
            (self.runs, self._tables), self._added, self._dropped = found, {}, set()
            self.unsaved = 0
        return bool(found)

    def save(self) -> None:
        self.unsaved = 0
        save(self._root, self.runs, self.tables())
