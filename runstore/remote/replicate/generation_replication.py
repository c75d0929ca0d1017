"""Deletions, undeletions and overwrites between stores.

The later decision counts, and hides only history that its maker had. A copy never purges.
"""

from msgspec.structs import replace

from runstore import events
from runstore.errors import ExistsError
from runstore.history.format.generations import GenerationPointer, Generations
from runstore.history.maintenance import deletion
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.remote.backends.endpoints import Endpoint
from runstore.storage import layout


def dropped_logs(endpoint: Endpoint, found: Generations) -> dict[str, int]:
    """The next seq of each log that was deleted or overwritten there, by its token."""
    logs = deletion.logs_of(endpoint.root, found.contents.folder.name, found.hidden)
    earlier = found.pointer.forgotten
    return earlier | {token: max(seq, earlier.get(token, 0)) for token, seq in logs.items()}


def is_within(run: Snapshot, logs: dict[str, int]) -> bool:
    attempts = (attempt for attempt in run.metadata.opened if attempt.started)
    return all(
        a.started and run.cursors[a.log].seq <= logs.get(a.started.token, 0) for a in attempts
    )


def check_may_hide(source: Endpoint, ours: Generations, dest: Endpoint, generation: int) -> None:
    run_id = ours.contents.folder.name
    if not (there := RunReader(dest.root, run_id, generation, control_only=True).read()):
        return
    logs = dropped_logs(source, ours)
    refusal = f"it was deleted or overwritten in {source.name}, but in {dest.name} it"
    if not is_within(there, logs):
        raise ExistsError(f"{refusal} has other or newer events")
    for attempt in there.metadata.opened:
        # One of which the source has seen more is only a copy that lags.
        lags = attempt.started and there.cursors[attempt.log].seq < logs[attempt.started.token]
        if there.status_of(attempt) == "running" and not lags:
            raise ExistsError(f"{refusal} is being written")


def follow(source: Endpoint, ours: Generations, theirs: Generations) -> GenerationPointer:
    """The source's decision, for the destination."""
    logs = theirs.pointer.forgotten | dropped_logs(source, ours)
    generation = ours.current or ours.pointer.generation
    top, time = ours.decided
    purged = tuple(g for g in theirs.pointer.purged if g != ours.current)
    return GenerationPointer(time, generation, not ours.current, top, purged, logs)


def reviving(theirs: Generations, generation: int) -> GenerationPointer:
    return replace(
        unpurging(theirs, generation), time=events.now(), generation=generation, deleted=False
    )


def unpurging(theirs: Generations, generation: int) -> GenerationPointer:
    """The decision in force, but that the generation may have files again."""
    pointer, (top, time) = theirs.pointer, theirs.decided
    purged = tuple(g for g in pointer.purged if g != generation)
    return GenerationPointer(
        time, theirs.current or generation, not theirs.current, top, purged, pointer.forgotten
    )


def publish(dest: Endpoint, theirs: Generations, pointer: GenerationPointer) -> bool:
    """False if another decision came first."""
    folder, earlier = theirs.contents.folder, theirs.contents.pointers
    number = max(earlier, default=0) + 1
    if not dest.backend.create(dest.key(layout.pointer(folder, number)), pointer.encoded(number)):
        return False
    for old in earlier:
        dest.backend.delete(dest.key(layout.pointer(folder, old)))
    return True
