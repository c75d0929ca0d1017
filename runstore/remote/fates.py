"""Deletions, undeletions and overwrites between stores.

The later decision counts, and hides only history that its maker had. A copy never purges.
"""

from msgspec.structs import replace

from runstore import events
from runstore.errors import ExistsError
from runstore.history import deletion
from runstore.history.fate import Fate, Generations
from runstore.history.reader import RunReader
from runstore.history.snapshot import Snapshot
from runstore.remote.sides import Side
from runstore.storage import layout


def given_up(side: Side, found: Generations) -> dict[str, int]:
    """The next seq of each log that was deleted or overwritten there, by its token."""
    logs = deletion.logs_of(side.root, found.contents.folder.name, found.hidden)
    earlier = found.fate.forgotten
    return earlier | {token: max(seq, earlier.get(token, 0)) for token, seq in logs.items()}


def is_within(run: Snapshot, logs: dict[str, int]) -> bool:
    attempts = (attempt for attempt in run.journal.opened if attempt.started)
    return all(
        a.started and run.cursors[a.log].seq <= logs.get(a.started.token, 0) for a in attempts
    )


def check_may_hide(source: Side, ours: Generations, dest: Side, generation: int) -> None:
    run_id = ours.contents.folder.name
    if not (there := RunReader(dest.root, run_id, generation, steering_only=True).read()):
        return
    logs = given_up(source, ours)
    refusal = f"it was deleted or overwritten in {source.name}, but in {dest.name} it"
    if not is_within(there, logs):
        raise ExistsError(f"{refusal} has other or newer events")
    for attempt in there.journal.opened:
        # One of which the source has seen more is only a copy that lags.
        lags = attempt.started and there.cursors[attempt.log].seq < logs[attempt.started.token]
        if there.status_of(attempt) == "running" and not lags:
            raise ExistsError(f"{refusal} is being written")


def follow(source: Side, ours: Generations, theirs: Generations) -> Fate:
    """The source's decision, for the destination."""
    logs = theirs.fate.forgotten | given_up(source, ours)
    generation = ours.current or ours.fate.generation
    top, time = ours.decided
    purged = tuple(g for g in theirs.fate.purged if g != ours.current)
    return Fate(time, generation, not ours.current, top, purged, logs)


def reviving(theirs: Generations, generation: int) -> Fate:
    return replace(
        unpurging(theirs, generation), time=events.now(), generation=generation, deleted=False
    )


def unpurging(theirs: Generations, generation: int) -> Fate:
    """The decision in force, but that the generation may have files again."""
    fate, (top, time) = theirs.fate, theirs.decided
    purged = tuple(g for g in fate.purged if g != generation)
    return Fate(time, theirs.current or generation, not theirs.current, top, purged, fate.forgotten)


def publish(dest: Side, theirs: Generations, fate: Fate) -> bool:
    """False if another decision came first."""
    folder, earlier = theirs.contents.folder, theirs.contents.fates
    number = max(earlier, default=0) + 1
    if not dest.backend.create(dest.key(layout.fate(folder, number)), fate.encoded(number)):
        return False
    for old in earlier:
        dest.backend.delete(dest.key(layout.fate(folder, old)))
    return True
