"""Files that stand for a checkpoint in a store, for frameworks that look for files."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from runstore.errors import DamageError, storage_errors
from runstore.values import output_files

_START = b'{"runstore":'


class Stub(NamedTuple):
    """Names a checkpoint in a store."""

    store: Path
    run: str
    name: str
    step: int


def write(path: Path, stub: Stub) -> None:
    """Write a stub's file."""
    path = path.resolve()
    try:  # relative, so that a project can be moved or copied as a whole
        store = os.path.relpath(stub.store.resolve(), path.parent)
    except ValueError:  # another drive
        store = str(stub.store)
    fields = {"runstore": store, "run": stub.run, "name": stub.name, "step": stub.step}
    output_files.write(path, [f"{json.dumps(fields)}\n".encode()])


def read(path: Path) -> Stub | None:
    """Read a stub's file. Returns None if it is missing, or another kind of file."""
    if not path.is_file():
        return None
    with storage_errors(f"read {path}"), path.open("rb") as file:
        if file.read(len(_START)) != _START:
            return None
        content = _START + file.read()
    try:
        fields = json.loads(content)
        store = (path.resolve().parent / fields["runstore"]).resolve()
        return Stub(store, fields["run"], fields["name"], fields["step"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{path} should name a checkpoint, and is damaged: {error!r}") from None
