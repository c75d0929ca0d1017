"""Copying deletions, undeletions and overwrites between stores.

The later generation pointer counts. It may hide only events that the store which wrote it had. A
copy never purges.
"""

from msgspec.structs import replace

from runstore import events
from runstore.errors import ExistsError
from runstore.history.format.generations import GenerationPointer, Generations
from runstore.history.maintenance import deletion
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.remote.backends.endpoints import Endpoint
from runstore.storage import run_files


def hidden_logs(endpoint: Endpoint, generations: Generations) -> dict[str, int]:
    """Return the next seq of each log that a store has deleted or overwritten, by its token."""
    logs = deletion.logs_of(endpoint.root, generations.contents.folder.name, generations.hidden)
    earlier = generations.pointer.forgotten
    return earlier | {token: max(seq, earlier.get(token, 0)) for token, seq in logs.items()}


def is_within(run: Snapshot, logs: dict[str, int]) -> bool:
    """Whether `logs`, as `hidden_logs` gives them, include every event of the run."""
    tokens = {a.log: a.started.token for a in run.metadata.opened if a.started}
    return all(run.cursors[log].seq <= logs.get(token, 0) for log, token in tokens.items())


def check_may_hide(source: Endpoint, at_source: Generations, dest: Endpoint, hidden: int) -> None:
    """Raise unless the source had all of the generation `hidden` at `dest`, and it is not open."""
    run_id = at_source.contents.folder.name
    if not (replica := RunReader(dest.root, run_id, hidden, control_only=True).read()):
        return
    logs = hidden_logs(source, at_source)
    refusal = f"it was deleted or overwritten in {source.name}, but in {dest.name} it"
    if not is_within(replica, logs):
        raise ExistsError(f"{refusal} has other or newer events")
    for attempt in replica.metadata.opened:
        # If the source has seen more of the log, it is not written here: this is a stale copy.
        lags = attempt.started and replica.cursors[attempt.log].seq < logs[attempt.started.token]
        if replica.status_of(attempt) == "running" and not lags:
            raise ExistsError(f"{refusal} is being written")


def following(source: Endpoint, at_source: Generations, at_dest: Generations) -> GenerationPointer:
    """Make the pointer with which the destination follows the source's decision."""
    logs = at_dest.pointer.forgotten | hidden_logs(source, at_source)
    generation = at_source.current or at_source.pointer.generation
    top, time = at_source.decided
    purged = tuple(g for g in at_dest.pointer.purged if g != at_source.current)
    return GenerationPointer(time, generation, not at_source.current, top, purged, logs)


def reviving(at_dest: Generations, generation: int) -> GenerationPointer:
    """Make the pointer that brings a hidden or purged generation back."""
    pointer = unpurging(at_dest, generation)
    return replace(pointer, time=events.now(), generation=generation, deleted=False)


def unpurging(at_dest: Generations, generation: int) -> GenerationPointer:
    """Make a pointer like the one in force, but under which `generation` may have files again."""
    pointer, (top, time) = at_dest.pointer, at_dest.decided
    purged = tuple(g for g in pointer.purged if g != generation)
    return GenerationPointer(
        time, at_dest.current or generation, not at_dest.current, top, purged, pointer.forgotten
    )


def publish(dest: Endpoint, at_dest: Generations, pointer: GenerationPointer) -> bool:
    """Write the next generation pointer at `dest`. False if another came first."""
    folder, earlier = at_dest.contents.folder, at_dest.contents.pointers
    number = max(earlier, default=0) + 1
    if not dest.backend.create(
        dest.key(run_files.pointer(folder, number)), pointer.encoded(number)
    ):
        return False
    for old in earlier:
        dest.backend.delete(dest.key(run_files.pointer(folder, old)))
    return True
