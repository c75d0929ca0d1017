"""Writing a run's archive anew from what is left of it: one damaged part, or a lost commit."""

from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from runstore import events
from runstore.errors import DamageError, first_few
from runstore.history.format import parquet, segments
from runstore.history.format.commit import Commit, Cursor, Damage, Part, Table
from runstore.history.format.generations import Generations
from runstore.history.format.rows import RECORD_TABLES, Mask, Rows
from runstore.history.integrity import salvage
from runstore.history.maintenance import compaction, tiers
from runstore.history.state.metadata import INHERITED, RunMetadata
from runstore.history.state.resume_rules import Timeline
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, layout, quarantine, regular
from runstore.storage.log import frames
from runstore.storage.run_files import Listing, Log

_PART_ROWS = 1 << 23
_NAMED = 5  # keys or gaps in a message


def replace_part(run: Snapshot, part: Part) -> None:
    """Put what is valid of a damaged part in its place, and record what is not."""
    path, old = run.files.folder / part.name, run.commit
    quarantine.add(path)
    data = regular.read(path) if path.is_file() else b""
    if corrected := salvage.corrected(data, part):
        fs.publish(path, [corrected])
        return
    rows = salvage.no_rows(part.table)
    with suppress(DamageError):
        salvaged, _ = salvage.valid_rows(data, part.table, run.run_id)
        rows = salvaged if _fits(run, part, salvaged) else rows
    made, cost = [], ""
    if part.table == "events":
        if len(rows := _with_control_events(run, part, rows)):
            made.append(_write_events(run, rows))
        cost = ", of output and system readings" + " and spent control events" * bool(old.abridged)
    elif len(rows):
        made.append(compaction.write_records(run, part.table, salvage.as_records(rows)))
    damage = old.damage
    if (lost := part.rows - len(rows)) > 0:
        what = f"rows are lost ({lost} of {part.rows}){cost or _keys_hit(part, made)}"
        damage += (Damage(part.name, f"it was {'damaged' if data else 'missing'}; {what}"),)
    parts = tuple(new for p in old.parts for new in (made if p.name == part.name else [p]))
    new = msgspec.structs.replace(old, number=old.number + 1, parts=parts, damage=damage)
    compaction.publish(run, new, made)


def _fits(run: Snapshot, part: Part, rows: pa.Table) -> bool:
    """Whether the commit's summary allows the rows. Another file's page passes its checksum too."""
    if len(rows) > part.rows or not salvage.are_covered(rows, run.commit):
        return False
    if part.table == "events":
        return True
    if not salvage.distinct(rows).select(["seq", "key"]).equals(rows.select(["seq", "key"])):
        return False
    # The summary of the whole table bounds the rows too, though less closely.
    bounds = run.commit.merged_stats.get(part.table) if part.stats is None else part.stats
    if bounds is None:
        return True
    summary = {(s.rank, s.key, s.stream): s for s in bounds}
    for actual in run.records.summarise(salvage.as_records(rows)):
        known = summary.get((actual.rank, actual.key, actual.stream))
        if known is None or actual.count > known.count or actual.top_step > known.top_step:
            return False
        if actual.count == known.count and events.encode(actual) != events.encode(known):
            return False  # compared as bytes, because of NaN
        for extreme in (value for value in (actual.min, actual.max) if value is not None):
            if known.min is None or known.max is None or not known.min <= extreme <= known.max:
                return False
    return True


def _keys_hit(part: Part, made: list[Part]) -> str:
    if part.stats is None:
        return ""
    left = {(s.rank, s.key, s.stream): s.count for new in made for s in new.stats or ()}
    hit = {s.key: None for s in part.stats if s.count > left.get((s.rank, s.key, s.stream), 0)}
    return f", of {first_few(list(map(repr, hit)), _NAMED)}" if hit else ", all superseded"


def _with_control_events(run: Snapshot, part: Part, rows: pa.Table) -> pa.Table:
    """Add the control events that no other part has. The commit repeats all but the spent."""
    others = [other for other in run.records.parts("events") if other.name != part.name]
    paths = [run.records.path_of(other) for other in others if not run.records.error_in(other)]
    by_log = salvage.events_of([parquet.read_table(path, "events") for path in paths])
    elsewhere = {(*log, seq) for log, seqs in by_log.items() for seq in seqs.tolist()}
    own = [e for e in run.commit.control_events if (e.rank, e.attempt, e.seq) not in elsewhere]
    added = parquet.events_table(run.run_id, [segments.Batch(Log(0, 0), control_events=own)])
    added = added.drop_columns("run_id").cast(rows.schema)
    return salvage.distinct(pa.concat_tables([added, rows]))


def _write_events(run: Snapshot, rows: pa.Table) -> Part:
    whole = rows.add_column(0, "run_id", pa.repeat(run.run_id, len(rows)).dictionary_encode())
    return compaction.write(run, "events", whole.cast(parquet.SCHEMAS["events"]))


def rebuild_commit(root: Path, run_id: str, lost: Path) -> None:
    """Make a commit from every part in the folder.

    Which of them the lost one named is unknown, and does not matter: replaced parts and those of
    a dead compaction hold true events too. So each event is taken once, and all are judged anew.
    """
    listing = Generations.of(layout.run_folder(root, run_id)).listing
    number = max([listing.commit + 1, *(origin.commit for origin in listing.parts.values())])
    tables, damage = _gather(listing)
    cursors, gaps = _cursors(listing, tables)
    if gaps or not cursors:
        cost = first_few(gaps, _NAMED) or "all events are lost"
        damage.append(Damage(lost.name, f"it was rebuilt; {cost}"))
    cursors = cursors or {Log(0, 1): Cursor(0, 1)}
    tables = {table: _before(cursors, rows) for table, rows in tables.items()}
    entries = parquet.entries_in(tables["events"])
    control_events = tuple(entry for entry in entries if events.decode_head(entry.body).key is None)
    metadata = RunMetadata.of(cursors, control_events)
    run = Snapshot(
        root=root,
        run_id=run_id,
        files=listing.files,
        commit=Commit(number - 1),
        batches=(),
        cursors=cursors,
        metadata=metadata,
        liveness={},
        whole=True,
    )

    with compaction.writing_parts(run) as made:
        records = _judged(metadata, [salvage.as_records(tables[table]) for table in RECORD_TABLES])
        for table, rows in zip(RECORD_TABLES, records, strict=True):
            for start, stop in _stretches(tables[table]):
                made.append(compaction.write_records(run, table, rows.take(np.arange(start, stop))))
        for start, stop in _stretches(tables["events"]):
            made.append(_write_events(run, tables["events"][start:stop]))
        retired = dict.fromkeys(sorted(listing.parts), events.now())
        new = Commit(number, (*cursors.values(),), (*made,), retired, (*damage,), control_events)
        # With no batch at all, the scores would be taken from the commit.
        scores = replace(run, commit=new, batches=(segments.Batch(Log(0, 0)),)).records.scores
        key = metadata.logged_objective.key if metadata.logged_objective else None
        quarantine.add(lost)
    if listing.files.list().commit == listing.commit:  # else another repair was quicker
        compaction.publish(run, msgspec.structs.replace(new, scored_by=key, scores=scores), made)


def _stretches(rows: pa.Table) -> list[tuple[int, int]]:
    """Say where each of the parts starts and stops into which these rows are to be cut."""
    by_bytes = accumulate(map(len, parquet.cut_by_bytes(rows, tiers.SMALL_BYTES)))
    return list(pairwise(sorted({*range(0, len(rows), _PART_ROWS), *by_bytes})))


def _gather(listing: Listing) -> tuple[dict[Table, pa.Table], list[Damage]]:
    folder, tables, damage = listing.files.folder, {}, []
    for table in parquet.SCHEMAS:
        pieces = [salvage.no_rows(table)]
        for name in sorted(name for name in listing.parts if name.split(".")[1] == table):
            with suppress(FileNotFoundError):
                rows, whole = salvage.valid_rows(regular.read(folder / name), table, folder.name)
                pieces.append(rows)
                if not whole:
                    quarantine.add(folder / name)
                    damage.append(Damage(name, "it was damaged; some of its rows may be lost"))
        tables[table] = salvage.distinct(pa.concat_tables(pieces))
    return tables, damage


def _cursors(
    listing: Listing, tables: dict[Table, pa.Table]
) -> tuple[dict[Log, Cursor], list[str]]:
    """Work out each log's cursor, and describe the gaps before it.

    A cursor stands at the first event that a segment has and the parts lack, or else at the end.
    """
    cursors, gaps = {}, []
    for log, seqs in sorted(salvage.events_of(list(tables.values())).items()):
        first = listing.segments.get(log, [int(seqs[-1]) + 1])[0]
        later = seqs[seqs >= first]
        end = first + int((later - np.arange(len(later)) == first).sum())
        if end <= seqs[-1] and _reach(listing, log, int(seqs[-1])) <= seqs[-1]:
            end = int(seqs[-1]) + 1  # a copy's segments need not have what came to it as Parquet
        edges = np.concatenate([[-1], seqs[seqs < end], [end]])
        if log.attempt != INHERITED:  # which has gaps by design
            where = f"of rank {log.rank}, attempt {log.attempt}"
            for at in np.flatnonzero(np.diff(edges) > 1).tolist():
                gaps.append(f"{segments.lost(int(edges[at]) + 1, int(edges[at + 1]))} ({where})")
        lasts = [
            rows.filter(_of(log, rows) & (rows["seq"].to_numpy() == edges[-2]))
            for rows in tables.values()
        ]
        time = next((rows["time"][0].value for rows in lasts if len(rows)), 0)
        cursors[log] = Cursor(*log, first if log in listing.segments else 0, 0, end, time)
    return cursors, gaps


def _reach(listing: Listing, log: Log, seq: int) -> int:
    """Return the next seq after the segment in which `seq` would be."""
    for first in [first for first in listing.segments.get(log, ()) if first <= seq][-1:]:
        data = regular.read(listing.files.segment(log, first))
        return max((n + 1 for _, _, n, _ in frames.scan(listing.files.salt(log), data)), default=0)
    return 0


def _of(log: Log, rows: pa.Table) -> Mask:
    own: Mask = (rows["rank"].to_numpy() == log.rank) & (rows["attempt"].to_numpy() == log.attempt)
    return own


def _before(cursors: dict[Log, Cursor], rows: pa.Table) -> pa.Table:
    covered, seqs = np.zeros(len(rows), bool), rows["seq"].to_numpy()
    for log, cursor in cursors.items():
        covered |= _of(log, rows) & (seqs < cursor.seq)
    return rows.filter(covered)


def _judged(metadata: RunMetadata, tables: list[Rows]) -> list[Rows]:
    lives = [rows.live.copy() for rows in tables]
    for rank in metadata.ranks:
        timeline = Timeline(metadata, rank)
        own = [rows.take(rows.rank == rank) for rows in tables]
        for live, rows, of_rank in zip(lives, tables, own, strict=True):
            live[rows.rank == rank] &= ~timeline.superseded(of_rank, own)
    return [replace(rows, live=live) for rows, live in zip(tables, lives, strict=True)]
