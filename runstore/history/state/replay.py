"""A run's events as its logs had them, whether they are still there or in Parquet by now."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runstore import events
from runstore.history.format import segments
from runstore.history.format.commit import Cursor, Entry, Part, Table
from runstore.history.format.segments import Batch
from runstore.history.state.snapshot import Snapshot
from runstore.storage import regular
from runstore.storage.run_files import Log

if TYPE_CHECKING:
    import pyarrow as pa

Numbered = tuple[int, bytes]  # a seq, and the encoded event

_ROWS = 1 << 16  # that are Python objects at a time


def control_events(run: Snapshot) -> dict[Log, list[Entry]]:
    """List each log's control events in order, unknown and fenced too, as the metadata has them."""
    by_log: dict[Log, list[Entry]] = {log: [] for log in run.cursors}
    for entry, _ in run.metadata.entries:
        by_log[Log(entry.rank, entry.attempt)].append(entry)
    return by_log


def logged(run: Snapshot, log: Log, first: int, hint: Cursor | None = None) -> list[Numbered]:
    """Read a log's valid events from the seq `first` on, as far as no commit covers them.

    `hint` is an earlier snapshot's cursor, which may save reading from the start. Raises
    FileNotFoundError if the run has been compacted since the snapshot.
    """
    start, end = _archived_to(run, log), run.cursors[log]
    if hint and start.seq < hint.seq <= first:
        start = hint
    expected, bodies = max(first, start.seq), list[Numbered]()
    if expected >= end.seq:
        return bodies
    listing = run.files.list()
    if listing.commit != run.commit.number:
        raise FileNotFoundError(run.files.commit(run.commit.number))
    firsts = [first for first in listing.segments.get(log, ()) if first <= end.segment]
    reaches, cursor = run.reaches.get(log, {}), replace(start, seq=expected)
    for segment in segments.unread(firsts, start):
        if max(segment.until or end.seq, reaches.get(segment.first, 0)) > cursor.seq:
            data = regular.read(run.files.segment(log, segment.first), offset=segment.offset)
            batch, cursor = segments.read_segment(run.files, cursor, segment, data, growing=True)
            bodies += (event for event in batch.bodies() if event[0] < end.seq)
    if run.files.list().commit != run.commit.number:  # that listing may have missed segments
        raise FileNotFoundError(run.files.commit(run.commit.number))
    return bodies


class Archive:
    """Reads back the events that a run's commit covers.

    `read` gives the checked bytes of a part, or None to leave it out.
    """

    def __init__(self, run: Snapshot, read: Callable[[Part], bytes | None]) -> None:
        self._run, self._read = run, read

    def since(self, firsts: Mapping[Log, int]) -> dict[Log, Batch]:
        """Rebuild each of these logs from a seq on. The keys of a call come back sorted."""
        batches = {log: Batch(log) for log in firsts}
        numbers, others = self._rows(firsts, "metrics"), self._rows(firsts, "values", "events")
        if not (numbers or others):
            return batches
        from runstore.history.format import parquet

        exact = {(e.rank, e.attempt, e.seq): e for e in self._run.commit.control_events}
        for log, rows in numbers.items():
            parquet.add_calls(batches[log], rows)
        for log, rows in others.items():
            for entry in parquet.entries_in(rows):
                head = events.decode_head(entry.body)
                batches[log].add(exact.get((*log, entry.seq), entry), head)
        return batches

    def payloads_since(self, firsts: Mapping[Log, int]) -> Iterator[str]:
        """Yield the JSON of each event that is not `Metrics`, in no order."""
        for _, rows in self._pieces(firsts, "values", "events"):
            for batch in rows.to_batches(_ROWS):
                yield from batch["payload"].to_pylist()

    def _rows(self, firsts: Mapping[Log, int], *tables: Table) -> dict[Log, "pa.Table"]:
        pieces: dict[Log, list[pa.Table]] = {}
        for log, rows in self._pieces(firsts, *tables):
            pieces.setdefault(log, []).append(rows)
        if not pieces:
            return {}
        from pyarrow import concat_tables

        return {log: concat_tables(some).sort_by("seq") for log, some in pieces.items()}

    def _pieces(
        self, firsts: Mapping[Log, int], *tables: Table
    ) -> Iterator[tuple[Log, "pa.Table"]]:
        """Yield the rows of each log from its seq on, a part at a time."""
        wanted = {log: at for log, at in firsts.items() if at < _archived_to(self._run, log).seq}
        parts = [p for p in self._run.commit.parts if p.table in tables and p.may_hold(wanted)]
        if not (wanted and parts):
            return
        import pyarrow as pa
        import pyarrow.parquet as pq

        from runstore.history.format import columns

        own = ["time", "step", "key", "value"] if "metrics" in tables else ["payload"]
        for data in filter(None, map(self._read, parts)):
            file = pq.ParquetFile(pa.BufferReader(data))
            rows = file.read(["rank", "attempt", "seq", *own], use_threads=False)
            rank, attempt, seq = (columns.as_numpy(rows[n]) for n in ("rank", "attempt", "seq"))
            for log, first in wanted.items():
                mask = (rank == log.rank) & (attempt == log.attempt) & (seq >= first)
                if mask.any():
                    yield log, rows.filter(columns.of_numbers(mask, pa.bool_()))


def _archived_to(run: Snapshot, log: Log) -> Cursor:
    return run.commit.cursor_by_log.get(log, Cursor(*log))
