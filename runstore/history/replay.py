"""A run's events as its logs had them, whether they are still there or in Parquet by now."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from heapq import merge
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING

from runstore import events
from runstore.errors import DamageError
from runstore.history.commit import Cursor, Entry, Part, Table
from runstore.history.snapshot import Snapshot
from runstore.storage import frames, regular
from runstore.storage.blobs import digest_of
from runstore.storage.layout import Log

if TYPE_CHECKING:
    import pyarrow as pa

Numbered = tuple[int, bytes]  # a seq, and the encoded event

_CALLS = 1 << 16  # that are Python objects at a time


def steering(run: Snapshot) -> dict[Log, list[Entry]]:
    """Each log's, in order: those of unknown types and past a fence too."""
    found: dict[Log, list[Entry]] = {log: [] for log in run.cursors}
    for entry in sorted([*run.commit.steering, *(e for b in run.batches for e in b.steering)]):
        found[Log(entry.rank, entry.attempt)].append(entry)
    return found


def logged(run: Snapshot, log: Log, first: int, hint: Cursor | None = None) -> list[Numbered]:
    """The sound events from `first` on that no commit covers.

    `hint` is an earlier snapshot's cursor, which may save reading from the start. Raises
    FileNotFoundError if the run has been compacted since the snapshot.
    """
    start, end = _archived_to(run, log), run.cursors[log]
    if hint and start.seq < hint.seq <= first:
        start = hint
    expected, found = max(first, start.seq), list[Numbered]()
    if expected >= end.seq:
        return found
    listing = run.files.list()
    if listing.commit != run.commit.number:
        raise FileNotFoundError(run.files.commit(run.commit.number))
    firsts = [s for s in listing.segments.get(log, ()) if start.segment <= s <= end.segment]
    for segment, until in zip(firsts, [*firsts[1:], end.seq], strict=False):
        if max(until, run.reaches.get(log, {}).get(segment, 0)) > expected:
            offset = start.offset if segment == start.segment else 0
            data = regular.read(run.files.segment(log, segment), offset=offset)
            for _, _, seq, body in frames.scan(run.files.salt(log), data):
                if expected <= seq < until or expected == seq < end.seq:
                    found.append((seq, body))
                    expected = seq + 1
    if run.files.list().commit != run.commit.number:  # that listing may have missed segments
        raise FileNotFoundError(run.files.commit(run.commit.number))
    return found


class Archive:
    """The events that a run's commit covers. `fetch` gives the bytes of a part, or None."""

    def __init__(self, run: Snapshot, fetch: Callable[[Part], bytes | None]) -> None:
        self._run, self._fetch = run, fetch

    def read(self, part: Part) -> bytes:
        """Checked against its hash."""
        data = self._fetch(part)
        if data is None or digest_of(data) != part.digest:
            state = "missing" if data is None else "damaged"
            raise DamageError(f"{self._run.files.folder / part.name} is {state}")
        return data

    def since(self, firsts: Mapping[Log, int]) -> dict[Log, Iterator[Numbered]]:
        """Each of these logs from a seq on. The keys of a call may come in another order."""
        numbers, others = self._rows(firsts, "metrics"), self._rows(firsts, "values", "events")
        exact = steering(self._run)
        return {
            log: merge(
                _calls(numbers.get(log)),
                _bodies(others.get(log), {entry.seq: entry.body for entry in exact[log]}),
                key=itemgetter(0),
            )
            for log in firsts
        }

    def payloads_since(self, firsts: Mapping[Log, int]) -> Iterator[str]:
        """Yield the JSON of each event that is not a call with numbers, in no order."""
        for rows in self._rows(firsts, "values", "events").values():
            for batch in rows.to_batches(_CALLS):
                yield from batch["payload"].to_pylist()

    def _rows(self, firsts: Mapping[Log, int], *tables: Table) -> dict[Log, "pa.Table"]:
        ends = {cursor.log: cursor.seq for cursor in self._run.commit.cursors}
        wanted = {log: first for log, first in firsts.items() if first < ends.get(log, 0)}
        parts = [part for part in self._run.commit.parts if part.table in tables]
        if not (wanted and parts):
            return {}
        import pyarrow as pa
        import pyarrow.parquet as pq

        own = ["time", "step", "key", "value"] if "metrics" in tables else ["payload"]
        pieces: dict[Log, list[pa.Table]] = {log: [] for log in wanted}
        for part in parts:
            file = pq.ParquetFile(pa.BufferReader(self.read(part)))
            rows = file.read(["rank", "attempt", "seq", *own], use_threads=False)
            rank, attempt, seq = (rows[name].to_numpy() for name in ("rank", "attempt", "seq"))
            for log, first in wanted.items():
                mask = (rank == log.rank) & (attempt == log.attempt) & (seq >= first)
                pieces[log].append(rows.filter(mask))
        return {log: pa.concat_tables(found).sort_by("seq") for log, found in pieces.items()}


def _archived_to(run: Snapshot, log: Log) -> Cursor:
    return next((cursor for cursor in run.commit.cursors if cursor.log == log), Cursor(*log))


def _bodies(rows: "pa.Table | None", exact: Mapping[int, bytes]) -> Iterator[Numbered]:
    for batch in rows.to_batches(_CALLS) if rows else ():
        for seq, payload in zip(
            batch["seq"].to_pylist(), batch["payload"].to_pylist(), strict=True
        ):
            yield seq, exact.get(seq) or events.encode(json.loads(payload))


def _calls(rows: "pa.Table | None") -> Iterable[Numbered]:
    if not rows:
        return
    import numpy as np

    starts = np.flatnonzero(np.diff(rows["seq"].to_numpy(), prepend=-1)).tolist()
    starts.append(len(rows))
    for index in range(0, len(starts) - 1, _CALLS):
        bounds = starts[index : index + _CALLS + 1]
        some = rows.slice(bounds[0], bounds[-1] - bounds[0])
        seq, step, value = (some[name].to_numpy() for name in ("seq", "step", "value"))
        time, keys = some["time"].to_numpy().view(np.int64), some["key"].to_pylist()
        for start, end in pairwise(bound - bounds[0] for bound in bounds):
            numbers = value[start:end].astype("<f8", copy=False).tobytes()
            call = events.Metrics(int(time[start]), int(step[start]), keys[start:end], numbers)
            yield int(seq[start]), events.encode(call)
