"""Packs: the metrics of many small runs, copied into one file, since each file costs a query.

A pack stands for parts, by their hashes. Parts never change, so a pack is never stale: a run
that has gone on has another part, and its rows in the pack are left out.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runstore.history.format import parquet
from runstore.history.format.commit import GRACE, Part
from runstore.history.format.parts import PartChecker
from runstore.storage import fs, layout
from runstore.storage.blobs import digest_of

SMALL_ROWS = 32_768  # a part with more takes longer to read than to open
MIN_PARTS = 32  # fewer are quick enough as they are
PACK_ROWS = 2_000_000
VIEWS_KEPT = 7 * 86400.0  # seconds, for the files that were written for Spark
HASHES_KEPT = 90 * 86400.0  # seconds, since a data set was last fingerprinted

_MEMBERS = "runstore.parts"

Members = dict[str, str]  # the run of each part, by the part's hash


class Packs:
    """Finds and writes the packs in a store's index."""

    def __init__(self, root: Path, checker: PartChecker) -> None:
        self._root, self._checker = root, checker
        self._members: dict[Path, Members] = {}

    def current(self) -> dict[Path, Members]:
        """Return the packs that are valid and not retired, each with its members."""
        packs = {}
        with suppress(OSError):
            for path, digest in layout.packs(self._root).items():
                with suppress(OSError, pa.ArrowException, msgspec.DecodeError, KeyError):
                    if not layout.retired(path).exists():
                        if self._checker.is_valid(str(path), digest):
                            packs[path] = self._members.get(path) or _members_of(path)
        self._members = packs
        return packs

    def renew(self, parts: Mapping[str, tuple[str, Part]], *, strict: bool) -> None:
        """Pack `parts`, which has a path and a part for each run, and retire outdated packs.

        With `strict`, no pack is left in use that has rows of any other part.
        """
        unpacked = {part.digest: run_id for run_id, (_, part) in parts.items()}
        retiring, partial = [], []
        for path, members in self.current().items():
            still_used = {digest: unpacked[digest] for digest in members if digest in unpacked}
            if len(still_used) < (len(members) if strict else len(members) / 2):
                retiring.append(path)
                continue
            if sum(parts[run_id][1].rows for run_id in still_used.values()) < PACK_ROWS / 4:
                partial.append((path, still_used))
            for digest in still_used:
                del unpacked[digest]
        written = []
        if len(unpacked) >= MIN_PARTS:
            for path, still_used in partial:  # small packs are merged into the new ones
                retiring.append(path)
                unpacked |= still_used
            written = list(map(self._write, self._groups(sorted(unpacked.values()), parts)))
        for path in retiring:
            if path not in written:
                fs.place(layout.retired(path), [])
        tidy(self._root)

    def _groups(
        self, run_ids: list[str], parts: Mapping[str, tuple[str, Part]]
    ) -> Iterator[dict[str, tuple[str, Part]]]:
        group: dict[str, tuple[str, Part]] = {}
        rows = 0
        for run_id in run_ids:
            if not self._checker.error_in(*parts[run_id]):
                group[run_id], rows = parts[run_id], rows + parts[run_id][1].rows
            if rows >= PACK_ROWS:
                yield group
                group, rows = {}, 0
        if group:
            yield group

    def _write(self, group: dict[str, tuple[str, Part]]) -> Path:
        pieces = [parquet.read_table(Path(path), "metrics") for path, _ in group.values()]
        table = pa.concat_tables(pieces).unify_dictionaries().combine_chunks()
        labels = table["key"].chunk(0)
        places = np.argsort(np.argsort(np.array(labels.dictionary.to_pylist(), object)))
        table = table.take(np.argsort(places[labels.indices.to_numpy()], kind="stable"))
        members = {part.digest: run_id for run_id, (_, part) in group.items()}
        data = parquet.encode(table, {_MEMBERS: json.dumps(members)})
        path = layout.pack(self._root, digest_of(data))
        fs.make_folders_unsynced(path.parent)
        fs.remove(layout.retired(path))
        fs.place(path, [data])
        return path


def tidy(root: Path) -> None:
    """Remove the files in the index that no connection can be reading any more."""
    for path in layout.packs(root):
        if fs.age_of(layout.retired(path)) >= GRACE and layout.retired(path).exists():
            fs.remove(path)
            fs.remove(layout.retired(path))
    lifetimes = {".draft-*": fs.ABANDONED, "*.view": VIEWS_KEPT, "*.hashes": HASHES_KEPT}
    for pattern, kept in lifetimes.items():
        for path in layout.index(root).parent.glob(pattern):
            if fs.age_of(path) > kept:
                fs.remove(path)


def _members_of(path: Path) -> Members:
    with path.open("rb") as source:
        described = (pq.read_metadata(source).metadata or {})[_MEMBERS.encode()]
    return msgspec.json.decode(described, type=Members)
