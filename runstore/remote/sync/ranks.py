"""Keeping the ranks of a job at one step, when each has a disk of its own.

A node that knows of ranks on other disks refuses to start from a checkpoint that they cannot have
seen. A node that has never heard of them finds out from its first pushes, and stops then.
"""

from collections.abc import Collection

from runstore.events import Restored
from runstore.history.state.attempts import Attempt
from runstore.history.state.snapshot import Snapshot
from runstore.remote.replicate import log_replication
from runstore.remote.replicate.blob_replication import is_unsent
from runstore.storage import fs
from runstore.storage.run_files import Log, RunFiles


def flag_other_disks(files: RunFiles, run: Snapshot, foreign: Collection[Log], rank: int) -> None:
    """Put on record that other ranks write to other disks, if `foreign` has a log of theirs.

    `foreign` are logs that came from another disk. One flag is enough, for the last to start.
    """
    others = (a for a in run.metadata.trainings if a.log in foreign and a.log.rank != rank)
    starts = [(attempt.started.time, attempt.log) for attempt in others if attempt.started]
    if starts and not (flag := files.apart(max(starts)[1])).exists():
        fs.publish(flag, [])


def span_disks(run: Snapshot, pulled: Collection[Log]) -> bool:
    """Whether some ranks write to other disks: their events were just pulled, or once were."""
    newest = {attempt.log.rank: attempt.log for attempt in run.metadata.trainings}
    return len(run.metadata.ranks) > 1 and (
        bool(pulled) or any(run.files.apart(log).exists() for log in newest.values())
    )


def has_unsent_shard(run: Snapshot | None, replica: Snapshot) -> bool:
    """Whether this disk has a checkpoint's shard that the remote's replica lacks."""
    return run is not None and any(is_unsent(shard, replica) for shard in run.assembly.needed)


def resume_step_mismatch(replica: Snapshot, own: Log) -> str | None:
    """Return a message if this attempt runs beside one that has resumed from another step."""
    newest = {attempt.log.rank: attempt for attempt in replica.metadata.trainings}
    if not (leader := newest.get(0)) or own not in (attempt.log for attempt in newest.values()):
        return None
    saved_at = {shard.at: shard.event.time for shard in replica.assembly.shards if not shard.rank}
    for other in (a for rank, a in newest.items() if rank and own.rank in (0, rank)):
        first, second = _resumption(leader), _resumption(other)
        if not (first and second and leader.started and other.started) or first.step == second.step:
            continue
        # A rank that starts again by itself may rightly get what was saved since the other began.
        starts = leader.started.time, other.started.time
        later = first if first.step > second.step else second
        was_missed = later.checkpoint and saved_at.get(later.checkpoint, min(starts)) < min(starts)
        if was_missed and all(_is_alive_after(replica, a, max(starts)) for a in (leader, other)):
            return (
                f"rank 0 has resumed from step {first.step} and rank {other.log.rank} from step "
                f"{second.step}, since one of their disks was ahead of the remote. It is sent "
                "now: start the job again"
            )
    return None


def _resumption(attempt: Attempt) -> Restored | None:
    return next((event for _, event in attempt.control_events if isinstance(event, Restored)), None)


def _is_alive_after(run: Snapshot, attempt: Attempt, time: int) -> bool:
    last = max(run.cursors[attempt.log].time, log_replication.heartbeat(run, attempt.log) * 1e6)
    return run.status_of(attempt) == "running" and last >= time
