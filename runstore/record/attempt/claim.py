"""Opening an attempt: deciding whether it may start, and winning its number.

The claim is the exclusive creation of the attempt's first segment. There is no lock to leave
behind, and none for a forked worker to inherit.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from runstore import events
from runstore.errors import (
    DamageError,
    ExistsError,
    InvalidError,
    StateError,
    not_found,
    storage_errors,
)
from runstore.events import Configured, Described, Event, Position, Started
from runstore.history.format.generations import Generations
from runstore.history.maintenance import deletion, editing
from runstore.history.state.liveness import this_process
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.record.attempt import takeover
from runstore.record.request import Request
from runstore.storage import fs, layout, root
from runstore.storage.log import background_sync, wal
from runstore.storage.log.lease import Lease
from runstore.storage.run_files import Log, RunFiles

_TRIES = 1000


def claim(
    request: Request, reader: RunReader, on_full: Callable[[], None]
) -> tuple[wal.LogWriter, Log, Snapshot | None, Snapshot]:
    """Claim the rank's next attempt, and write its first events.

    Returns the writer, its log, and the run as it was just before and just after.
    """
    if request.resume in ("must", "attach"):
        root.check(request.root)
    root.create(request.root)
    folder = layout.run_folder(request.root, request.run_id)
    with storage_errors(f"open the run at {folder}"):
        for _ in range(_TRIES):
            generation, before, fenced = _fence_previous_attempt(request, reader)
            files = RunFiles(folder, generation)
            fs.make_folder(folder)
            layout.check_spelling(request.root, request.run_id)  # now that nobody else can make it
            log = Log(request.rank, before.metadata.last_number(request.rank) + 1 if before else 1)
            opening = _opening(request, token := os.urandom(8).hex(), before, fenced)
            if opened := editing.open_log(reader, files, log, opening):
                is_alone = request.world_size == 1 and not request.attached  # no rank skips its log
                writer = wal.LogWriter(opened[0], on_full, None if is_alone else _time_of)
                lease = Lease(writer, partial(_still_counts, request, files, log, opening[0]))
                background_sync.start(writer, lease)
                takeover.writers_here[token] = writer
                return writer, log, before, opened[1]
    raise StateError(f"cannot open run {request.run_id!r}: others keep opening it first")


def seen_of(snapshot: Snapshot, rank: int) -> tuple[Position, ...]:
    """Return how far each attached log of the rank has got."""
    attached = (attempt.log for attempt in snapshot.metadata.of_rank(rank) if attempt.attached)
    return tuple(Position(log.attempt, snapshot.cursors[log].seq) for log in attached)


def _time_of(body: bytes) -> int:
    return events.decode_head(body).time


def _still_counts(request: Request, files: RunFiles, log: Log, started: Event, first: int) -> bool:
    """Whether the history has this attempt, not fenced, up to its segment `first` or its end."""
    run = RunReader(request.root, request.run_id, control_only=True).read()
    if not (run and run.files == files and (attempt := run.metadata.attempts.get(log))):
        return False
    if attempt.started not in (None, started):  # the store was removed and made again
        return False
    is_open = attempt.fence is None and log in run.liveness and run.cursors[log].segment >= first
    return is_open or attempt.ended is not None


def _fence_previous_attempt(
    request: Request, reader: RunReader
) -> tuple[int, Snapshot | None, Log | None]:
    """Stop what stands in the way of a new attempt, or raise if it is running.

    Returns the generation to write to, its history so far, and the log that was fenced.
    """
    folder = layout.run_folder(request.root, request.run_id)
    try:
        run = reader.read()
    except DamageError:
        if request.resume != "overwrite":
            raise
        generations = Generations.of(folder)
        listing = generations.listing
        for log in listing.segments:
            fs.publish(listing.files.fence(log), [])
        return generations.top + 1, None, None
    afresh = _starts_afresh(request, run)
    if run is None:
        # Not the highest on disk, which a rank that starts with us may have just made.
        return Generations.of(folder).pointer.top + 1, None, None
    if afresh:
        in_the_way = list(run.metadata.attempts.values())
    elif not request.attached and (newest := run.metadata.newest(request.rank)):
        in_the_way = [newest]
    else:
        in_the_way = []
    fenced = [a.log for a in in_the_way if takeover.needs_fencing(request, run, a)]
    for log in fenced:
        fs.publish(run.files.fence(log), [])
    if afresh:
        return max(run.files.generation, Generations.of(folder).pointer.top) + 1, None, None
    if fenced:
        # A writer looks for the fence after it writes. So all that it has reported as saved
        # is in a read that starts after the fence is up.
        now = reader.read()
        if not now or now.files != run.files or now.cursors.keys() != run.cursors.keys():
            return _fence_previous_attempt(request, reader)
        run = now
    # A killed attempt's last events are in the kernel, and what follows will build on them.
    with suppress(OSError):
        run.sync_logs(request.rank)
    if request.remote and not fenced:
        # Though its process is gone, another disk may hold more of its log than was sent.
        fenced = [attempt.log for attempt in in_the_way if not attempt.ended]
    return run.files.generation, run, fenced[0] if fenced else None


def _starts_afresh(request: Request, run: Snapshot | None) -> bool:
    """Whether a new generation begins. Raises if `resume` or the project rules the run out."""
    label = f"run {request.run_id!r}"
    if run is None:
        if request.resume in ("must", "attach"):
            message = f"resume={request.resume!r}, but there is no {label} in {request.root}"
            raise not_found(message, request.run_id, deletion.like(request.root, request.run_id))
        return True
    metadata = run.metadata
    if metadata.project and request.project not in metadata.projects:
        raise InvalidError(
            f"{label} belongs to project {metadata.project!r}, not {request.project!r}: "
            f"pass project={metadata.project!r}, or choose another id"
        )
    trainings, size = metadata.trainings, request.world_size
    are_peers = (
        a.log.rank != request.rank and a.started and a.started.world_size == size for a in trainings
    )
    peers_are_starting = size != 1 and bool(trainings) and all(are_peers)
    is_prepared = run.status == "queued" and not trainings
    if request.resume == "never" and not (peers_are_starting or is_prepared):
        raise ExistsError(f"{label} exists in {request.root}, and resume='never'")
    return request.resume == "overwrite" and not peers_are_starting


def _opening(
    request: Request, token: str, before: Snapshot | None, fenced: Log | None
) -> list[Event]:
    now = events.now()
    fences = Position(fenced.attempt, before.cursors[fenced].seq) if before and fenced else None
    opening: list[Event] = [
        Started(
            now,
            request.run_id,
            request.project,
            token=token,
            process=this_process(),
            world_size=request.world_size,
            attached=request.attached,
            seen=seen_of(before, request.rank) if before else (),
            fences=fences,
            queued=request.queued,
            hydra=request.hydra,
            flags_changes=True,
        )
    ]
    labelled = before.metadata.after_labels(now) if before else now
    labels = msgspec.structs.replace(request.labels, time=labelled)
    if request.timestamp:  # once, and then it stays
        is_new = not (request.rank or request.attached or (before and before.metadata.newest(0)))
        stamped = f"{labels.name or request.project}-{time.strftime('%Y%m%d-%H%M%S')}"
        labels = msgspec.structs.replace(labels, name=stamped if is_new else None)
    if labels != Described(labelled):
        opening.append(labels)
    if request.config:
        opening.append(Configured(now, request.config, initial=True))
    return opening
