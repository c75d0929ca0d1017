"""`Keep`: which checkpoints a run holds on to."""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import or_

from runstore.history.checkpoints import Catalog, Checkpoint, assembled
from runstore.values.scalars import as_count


@dataclass(frozen=True)
class Keep:
    """Which checkpoints to keep, for `init(keep=...)`. The disk that the others take is freed.

    The `last` with the highest steps stay, the `best` by score, and the first at or past each
    multiple of `every` steps. So do the newest, the named, the last whose weights are finite, and
    those that were saved for another objective.
    """

    last: int = 1
    best: int = 1
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1)):
            if name != "every" or self.every is not None:
                object.__setattr__(
                    self, name, as_count(getattr(self, name), f"Keep's {name}", least)
                )


def surplus(keep: Keep, catalog: Catalog, *, final: bool) -> list[Checkpoint]:
    """The checkpoints to give up. Unless it is the `final` call, training goes on."""
    if not (loadable := catalog.all):
        return []
    newest = max(loadable, key=lambda checkpoint: assembled(checkpoint).lead.at)
    kept = {newest, *loadable[-max(keep.last, 1) :], *(c for c in loadable if c.name)}
    kept.update(c for c in loadable if catalog.scorer.was_judged_otherwise(assembled(c)))
    kept.add(last_finite(catalog))
    ranked = [checkpoint for checkpoint in catalog.ranked if not assembled(checkpoint).dropped]
    kept.update(ranked[: keep.best])
    if not final and catalog.scorer.is_provisional(assembled(newest)):
        # A value at its own step may follow, and give it another score.
        kept.update([checkpoint for checkpoint in ranked if checkpoint is not newest][: keep.best])
    if every := keep.every:
        steps = pairwise([0, *(checkpoint.step for checkpoint in catalog.ever)])
        for checkpoint, (before, step) in zip(catalog.ever, steps, strict=True):
            if step % every == 0 or step // every > before // every:
                kept.add(checkpoint)
    return [checkpoint for checkpoint in loadable if checkpoint not in kept]


def last_finite(catalog: Catalog) -> Checkpoint:
    """Return the last checkpoint from before its arrays blew up, or simply the last.

    Some arrays hold NaN by design, in every checkpoint. So it is the last of those that have the
    fewest such arrays.
    """
    return min(reversed(catalog.all), key=lambda checkpoint: non_finite_in(checkpoint).total())


def non_finite_in(checkpoint: Checkpoint) -> Counter[str]:
    """Count its non-finite arrays by registered name, in the rank that has the most."""
    parts = assembled(checkpoint).parts.values()
    return reduce(or_, (Counter(part.event.non_finite) for part in parts))
