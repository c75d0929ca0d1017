"""`Keep`: which checkpoints a run keeps."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

from runstore import events
from runstore.history.checkpoints.catalog import Catalog, Checkpoint, assembled
from runstore.storage.log import wal
from runstore.values.scalars import as_count

if TYPE_CHECKING:
    from runstore.history.state.assembly import Assembly


@dataclass(frozen=True)
class Keep:
    """Which checkpoints to keep, for `init(keep=...)`. The disk that the others take is freed.

    The `last` with the highest steps stay, the `best` by score, and the first at or past each
    multiple of `every` steps. So do the newest, the named, the aliased, the last whose weights are
    finite, and those that were saved for another objective.
    """

    last: int = 1
    best: int = 1
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1)):
            if name != "every" or self.every is not None:
                count = as_count(getattr(self, name), f"Keep's {name}", least)
                object.__setattr__(self, name, count)


def surplus(keep: Keep, catalog: Catalog, *, final: bool) -> list[Checkpoint]:
    """List the checkpoints to drop. Unless this is the `final` call, training goes on."""
    if not (loadable := catalog.all):
        return []
    newest = max(loadable, key=lambda checkpoint: assembled(checkpoint).leader.at)
    kept = {newest, *loadable[-max(keep.last, 1) :], *(c for c in loadable if c.name)}
    kept.update(c for c in loadable if catalog.scorer.was_judged_otherwise(assembled(c)))
    kept.update(before_blow_ups(catalog))
    if non_finite_in(loadable[-1]) and all(non_finite_in(c) != Counter() for c in loadable):
        kept.update(c for c in loadable if non_finite_in(c) is None)  # any may be the last finite
    ranked = catalog.rank(loadable)
    kept.update(ranked[: keep.best])
    if not final and catalog.scorer.is_provisional(assembled(newest)):
        # A value at its own step may follow, and give it another score.
        kept.update([checkpoint for checkpoint in ranked if checkpoint is not newest][: keep.best])
    if every := keep.every:
        kept.update(c for c in loadable if _is_first_past(every, c, catalog.assembly))
    return [checkpoint for checkpoint in loadable if checkpoint not in kept]


def _is_first_past(every: int, checkpoint: Checkpoint, assembly: "Assembly") -> bool:
    """Whether it is at a multiple of `every`, or is the first past one. Dropped ones count."""
    step, steps = checkpoint.step, assembly.steps
    before = steps[place - 1] if (place := bisect_left(steps, step)) else 0
    is_first = assembly.at(step)[0] is assembled(checkpoint)
    return step % every == 0 or (is_first and step // every > before // every)


def last_uploaded_and_next(catalog: Catalog) -> list[Checkpoint]:
    """List the last checkpoint that a mount must have uploaded, and the one saved after it.

    A removal takes effect at once there, so these stay until a later one has surely arrived.
    """
    by_age = sorted(catalog.all, key=lambda checkpoint: assembled(checkpoint).leader.at)
    limit = events.now() - wal.UPLOAD_DELAY * 1e6
    uploaded = sum(assembled(checkpoint).leader.event.time <= limit for checkpoint in by_age)
    return by_age[max(uploaded - 1, 0) : uploaded + 1]


def before_blow_ups(catalog: Catalog) -> list[Checkpoint]:
    """List the checkpoints that have fewer non-finite arrays than any later one, latest first.

    Some arrays hold NaN by design, so only a rise counts. There may be several rises.
    """
    examined = [(c, n.total()) for c in catalog.all if (n := non_finite_in(c)) is not None]
    fewest, before = examined[-1][1] if examined else 0, []
    for checkpoint, count in reversed(examined):
        if count < fewest:
            fewest = count
            before.append(checkpoint)
    return before


def non_finite_in(checkpoint: Checkpoint) -> Counter[str] | None:
    """Count its non-finite arrays by name, in the rank with the most. None if it is not known."""
    saved = assembled(checkpoint)
    if saved.leader.event.non_finite is None:
        return None
    return reduce(or_, (Counter(shard.event.non_finite) for shard in saved.shards.values()))
