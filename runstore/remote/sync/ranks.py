"""Keeping the ranks of a job at one step, though each has a disk of its own.

A node that knows of ranks elsewhere does not start from a checkpoint that they cannot have seen.
One that has never heard of them finds out from its first pushes.
"""

from collections.abc import Collection

from runstore.events import Restored
from runstore.history.state.metadata import Attempt
from runstore.history.state.snapshot import Snapshot
from runstore.remote.replicate import log_replication
from runstore.storage import fs
from runstore.storage.layout import Log, RunFiles


def mark_apart(files: RunFiles, run: Snapshot, foreign: Collection[Log], rank: int) -> None:
    """Of the logs that other disks have sent, the latest to start will do as the evidence."""
    others = (a for a in run.metadata.trainings if a.log in foreign and a.log.rank != rank)
    starts = [(attempt.started.time, attempt.log) for attempt in others if attempt.started]
    if starts and not (mark := files.apart(max(starts)[1])).exists():
        fs.publish(mark, [])


def are_apart(here: Snapshot, news: Collection[Log]) -> bool:
    """Whether there are ranks that do not write to this disk, though they may have no news."""
    newest = {attempt.log.rank: attempt.log for attempt in here.metadata.trainings}
    return len(here.metadata.ranks) > 1 and (
        bool(news) or any(here.files.apart(log).exists() for log in newest.values())
    )


def is_ahead(here: Snapshot | None, there: Snapshot) -> bool:
    """Whether a checkpoint's part was saved here and never sent."""
    sent, parts = log_replication.progress(there), here.assembly.needed if here else ()
    return any(part.at.seq >= sent.get(Log(part.rank, part.at.attempt), 0) for part in parts)


def resume_step_mismatch(there: Snapshot, own: Log) -> str | None:
    """Says so if this attempt runs beside one that has resumed from another step."""
    newest = {attempt.log.rank: attempt for attempt in there.metadata.trainings}
    if not (leader := newest.get(0)) or own not in (attempt.log for attempt in newest.values()):
        return None
    saved_at = {part.at: part.event.time for part in there.assembly.shards if not part.rank}
    for other in (a for rank, a in newest.items() if rank and own.rank in (0, rank)):
        first, second = _resumption(leader), _resumption(other)
        if not (first and second and leader.started and other.started) or first.step == second.step:
            continue
        # A rank that starts again by itself may rightly get what was saved since the other began.
        starts, later = (leader.started.time, other.started.time), max(first, second, key=_step)
        was_missed = later.checkpoint and saved_at.get(later.checkpoint, min(starts)) < min(starts)
        if was_missed and all(_is_alive_after(there, a, max(starts)) for a in (leader, other)):
            return (
                f"rank 0 has resumed from step {first.step} and rank {other.log.rank} from step "
                f"{second.step}, since one of their disks was ahead of the remote. It is sent "
                "now: start the job again"
            )
    return None


def _resumption(attempt: Attempt) -> Restored | None:
    return next((event for _, event in attempt.control_events if isinstance(event, Restored)), None)


def _step(restored: Restored) -> int:
    return restored.step


def _is_alive_after(run: Snapshot, attempt: Attempt, time: int) -> bool:
    last = max(run.cursors[attempt.log].time, log_replication.heartbeat(run, attempt.log) * 1e6)
    return run.status_of(attempt) == "running" and last >= time
