"""Opening an attempt: deciding whether it may start, and winning its number.

The claim is the exclusive creation of the attempt's first segment. There is no lock to leave
behind, and none for a forked worker to inherit.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from runstore import events
from runstore.errors import ExistsError, InvalidError, StateError, not_found, storage_errors
from runstore.events import Configured, Described, Event, Position, Started
from runstore.history.journal import Attempt
from runstore.history.liveness import Pulse, this_process
from runstore.history.reader import RunReader
from runstore.history.snapshot import Snapshot
from runstore.record.request import Request
from runstore.storage import fs, layout, root, wal
from runstore.storage.layout import Log, RunFiles

_TRIES = 1000


def claim(
    request: Request, reader: RunReader, on_full: Callable[[], None]
) -> tuple[wal.LogWriter, Log, Snapshot | None, Snapshot]:
    """Returns the writer, its log, and the run as it was just before and just after."""
    if request.resume in ("must", "attach"):
        root.check(request.root)
    root.create(request.root)
    folder = layout.run_folder(request.root, request.run_id)
    with storage_errors(f"open the run at {folder}"):
        for _ in range(_TRIES):
            before = reader.read()
            afresh = _starts_afresh(request, before)
            presumed_dead = _wait_for_predecessor(request, before) if before else None
            if presumed_dead and before is not reader.read():
                continue  # judge again, now that its heartbeat has lapsed
            generation = before.files.generation if before else 0
            files = RunFiles(folder, generation + afresh)
            fs.make_folder(folder.parent)
            fs.make_folder(folder)
            if before and presumed_dead:
                fs.publish(before.files.fence(presumed_dead.log), [])
            if afresh:
                before = presumed_dead = None
            earlier = before.journal.of_rank(request.rank) if before else []
            log = Log(request.rank, earlier[-1].log.attempt + 1 if earlier else 1)
            opening = _opening(request, before, presumed_dead)
            try:
                writer = wal.LogWriter(files, log, [events.encode(e) for e in opening], on_full)
            except FileExistsError:
                continue
            try:
                # The name is also free once compaction has archived an attempt of that number.
                after = reader.read()
                if after and after.files == files:
                    if after.journal.attempts[log].started == opening[0]:
                        return writer, log, before, after
            except BaseException:
                _withdraw(writer, files, log)
                raise
            _withdraw(writer, files, log)
    raise StateError(f"cannot open run {request.run_id!r}: others keep opening it first")


def seen_of(snapshot: Snapshot, rank: int) -> tuple[Position, ...]:
    """How far each attached log of the rank has got."""
    attached = (attempt.log for attempt in snapshot.journal.of_rank(rank) if attempt.attached)
    return tuple(Position(log.attempt, snapshot.cursors[log].seq) for log in attached)


def _starts_afresh(request: Request, found: Snapshot | None) -> bool:
    run = f"run {request.run_id!r}"
    if found is None:
        if request.resume in ("must", "attach"):
            message = f"resume={request.resume!r}, but there is no {run} in {request.root}"
            raise not_found(message, request.run_id, layout.run_ids(request.root))
        return True
    journal = found.journal
    if journal.run_id != request.run_id and journal.run_id.lower() == request.run_id.lower():
        raise InvalidError(f"this file system cannot tell {run} from run {journal.run_id!r}")
    if journal.project not in ("", request.project):
        raise InvalidError(
            f"{run} belongs to project {journal.project!r}, not {request.project!r}: "
            f"pass project={journal.project!r}, or choose another id"
        )
    peers_are_starting = (
        request.world_size > 1 and not journal.of_rank(request.rank) and found.status == "running"
    )
    if request.resume == "never" and not peers_are_starting:
        raise ExistsError(f"{run} exists in {request.root}, and resume='never'")
    return request.resume == "overwrite" and not peers_are_starting


def _wait_for_predecessor(request: Request, found: Snapshot) -> Attempt | None:
    """Raise if the rank's last attempt is running. Return it if it is only presumed dead."""
    attempt = found.journal.newest(request.rank)
    pulse = found.pulses.get(attempt.log, Pulse.DEAD) if attempt else Pulse.DEAD
    if request.resume == "attach" or attempt is None or pulse is Pulse.DEAD:
        return None
    process = attempt.started.process if attempt.started else None
    holder = f"process {process.pid} on {process.host}" if process else "another process"
    if pulse is Pulse.BEATING:
        if not request.quiet:
            print(
                f"runstore: run {request.run_id} was last written by {holder}; "
                f"waiting up to {wal.LEASE:.0f} s to see whether it has stopped",
                file=sys.stderr,
            )
        pulse = _watch_heartbeat(found, attempt.log)
    if pulse is Pulse.LAPSED:
        return attempt
    if process == this_process():
        raise StateError(f"run {request.run_id!r} is open in this process: finish() it first")
    raise StateError(
        f"run {request.run_id!r} (rank {request.rank}) is being written by {holder}: stop it, "
        "choose another id or rank, or pass resume='attach' to add records beside it"
    )


def _watch_heartbeat(found: Snapshot, log: Log) -> Pulse:
    segment = found.files.segment(log, found.cursors[log].segment)

    def heartbeat() -> float:
        with segment.open("rb") as file:  # opening makes NFS refresh what it has cached
            return os.fstat(file.fileno()).st_mtime

    # By our own clock too, in case the other host's is ahead.
    deadline = time.monotonic() + wal.LEASE
    with suppress(FileNotFoundError):
        first = heartbeat()
        while heartbeat() == first:
            if time.time() - first >= wal.LEASE or time.monotonic() >= deadline:
                return Pulse.LAPSED
            time.sleep(wal.SYNC_INTERVAL)
    return Pulse.ALIVE


def _opening(request: Request, before: Snapshot | None, fenced: Attempt | None) -> list[Event]:
    now = events.now()
    fences = None
    if before and fenced:
        fences = Position(fenced.log.attempt, before.cursors[fenced.log].seq)
    opening: list[Event] = [
        Started(
            now,
            request.run_id,
            request.project,
            token=os.urandom(8).hex(),
            process=this_process(),
            world_size=request.world_size,
            attached=request.resume == "attach",
            seen=seen_of(before, request.rank) if before else (),
            fences=fences,
        )
    ]
    if request.labels != Described(request.labels.time):
        opening.append(msgspec.structs.replace(request.labels, time=now))
    if request.config:
        opening.append(Configured(now, request.config))
    return opening


def _withdraw(writer: wal.LogWriter, files: RunFiles, log: Log) -> None:
    writer.close("the claim was withdrawn")
    fs.remove(files.segment(log, 0))
