"""Rewinding the history of ranks that a smaller job no longer has."""

from msgspec.structs import replace

from runstore.events import AbsentRank, Restored, Rewound
from runstore.history.state.metadata import INHERITED
from runstore.history.state.snapshot import Snapshot


def speaking_for_them(
    event: Restored | Rewound, run: Snapshot, world_size: int | None
) -> Restored | Rewound:
    """Extend rank 0's event to the ranks beyond `world_size`, which will write none themselves."""
    if not world_size or not (ranks := [r for r in run.metadata.ranks if r >= world_size]):
        return event
    leader = event.checkpoint if isinstance(event, Restored) else None
    shards = next((saved.shards for saved in run.assembly.whole if saved.leader.at == leader), {})
    absent = []
    for rank in ranks:
        if not (own := [a for a in run.metadata.of_rank(rank) if not a.attached]):
            continue
        last, started = own[-1].log.attempt, own[-1].started
        if last != INHERITED and not (started and started.world_size):
            continue  # it was no part of a job, and may be at work
        done = (e for number, e in run.metadata.in_absence.get(rank, ()) if number == last)
        if not any(_covers(earlier, event) for earlier in done):
            absent.append(AbsentRank(rank, last, shards[rank].mark if rank in shards else None))
    return replace(event, absent=tuple(absent))


def _covers(earlier: Restored | Rewound, event: Restored | Rewound) -> bool:
    """Whether `event` goes back no further than one that has been applied."""
    is_afresh = isinstance(event, Restored) and not event.checkpoint
    return not is_afresh and getattr(earlier, "keys", None) is None and earlier.step <= event.step
