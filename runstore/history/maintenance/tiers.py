"""Which parts a compaction merges with its new rows, to save files at a bounded cost.

A part's *fill* is its share of a full part, by rows or by bytes. A full part is never merged, and a
tiny one always is. Any other is merged only if the result reaches a higher tier. So once a row is
past the tiny parts, merges rewrite it at most twice.

Replaced parts stay on disk for a while. So if a run is compacted very often, as when it is resumed
again and again, a tiny part is merged only with rows that are not far fewer than its own.
"""

from collections.abc import Sequence

from runstore.history.format.commit import Part, Table

SMALL_ROWS: dict[Table, int] = {"metrics": 1_000_000, "values": 100_000, "events": 100_000}
SMALL_BYTES = 16 << 20  # of payloads. A part with this many, or with so many rows, is full.

OFTEN = 16  # replaced parts that are still on disk

_RATIO = 8
_TINY = 1 / 16
_TIERS = (1, 1 / 4, _TINY)  # the fill at which each ends


def to_merge(
    parts: Sequence[Part], table: Table, rows: int, payload_bytes: int, retired: int = 0
) -> list[Part]:
    """Choose from a table's parts those to merge with so many new rows and bytes.

    They are the last ones, so that each part covers one stretch of the run. `retired` counts the
    run's replaced parts that are still on disk.
    """
    for ceiling in _TIERS:
        start, total = len(parts), 0.0
        while start and total < 1 and (fill := _fill_of(parts[start - 1])) < ceiling:
            start, total = start - 1, total + fill
        if total + _fill(table, rows, payload_bytes) >= ceiling:
            return list(parts[start:])
    if retired >= OFTEN:
        first, start, total = start, len(parts), _fill(table, rows, payload_bytes)
        while start > first and (fill := _fill_of(parts[start - 1])) <= _RATIO * total:
            start, total = start - 1, total + fill
    return list(parts[start:])


def _fill_of(part: Part) -> float:
    if part.table != "metrics" and part.payload_bytes is None:
        return 1  # the first release wrote it, and it may be of any size
    return _fill(part.table, part.rows, part.payload_bytes or 0)


def _fill(table: Table, rows: int, payload_bytes: int) -> float:
    return max(rows / SMALL_ROWS[table], payload_bytes / SMALL_BYTES)
