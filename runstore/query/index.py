"""The index: what was read from the runs that have no log, kept so that others need not.

It is derived. An entry counts only while its run's folder holds the same files.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import pyarrow as pa

from runstore.history.commit import Damage, Part
from runstore.query import overview, packs
from runstore.storage import fs, layout, regular
from runstore.storage.blobs import digest_of

_VERSION = 3  # raise it when a change of the code gives other rows for the same events
_DIGEST = 64


class Idle(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A run with no log. It can change only by a change of the names in its folder."""

    names: str  # their hash
    commit: str = ""  # its name
    stamp: tuple[int, int] = (0, 0)  # its size and modification time
    parts: tuple[Part, ...] = ()
    damage: tuple[Damage, ...] = ()


class _Index(msgspec.Struct):
    version: str
    runs: dict[str, Idle]
    tables: dict[str, bytes]  # the small views, as Arrow streams


def load(root: Path) -> tuple[dict[str, Idle], dict[str, pa.Table]] | None:
    """None if there is none that can be used."""
    with suppress(OSError, msgspec.DecodeError, pa.ArrowException, KeyError):
        if (body := _body(layout.index(root))) is not None:
            found = msgspec.msgpack.decode(body, type=_Index)
            if found.version == _version():
                return found.runs, {
                    name: _table(found.tables[name], name) for name in overview.VIEWS
                }
    return None


def save(root: Path, runs: dict[str, Idle], tables: dict[str, pa.Table]) -> None:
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


def faults(root: Path) -> list[tuple[Path, str]]:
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
    for path in (layout.index(root), *(path for path, _ in faults(root))):
        fs.remove(path)
    packs.tidy(root)


def names_hash(names: list[str]) -> str:
    return digest_of(os.fsencode("/".join(sorted(names))))[:32]


@cache
def _version() -> str:
    schemas = [schema.to_string() for _, schema in overview.VIEWS.values()]
    return digest_of(repr([_VERSION, *schemas]).encode())


def _body(path: Path) -> memoryview | None:
    data = memoryview(regular.read(path))
    return data[_DIGEST:] if digest_of(data[_DIGEST:]).encode() == data[:_DIGEST] else None


def _table(stream: bytes, name: str) -> pa.Table:
    table = pa.ipc.open_stream(stream).read_all()
    table.validate(full=True)
    if table.schema != overview.VIEWS[name][1]:
        raise KeyError(name)
    return table
