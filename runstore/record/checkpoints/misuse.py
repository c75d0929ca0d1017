"""Warnings for checkpoints that are saved, and yet will not do what their script expects."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Any

from runstore.errors import warn
from runstore.events import Checkpointed
from runstore.record.attempt.recorder import Recorder
from runstore.record.process import exits
from runstore.record.process.rehearsal import Rehearsal

if TYPE_CHECKING:
    from runstore.record.checkpoints.mid_step import MidStep
    from runstore.record.checkpoints.omissions import Omissions
    from runstore.values.state.tree import Encoded

_AHEAD = 4  # saves: rank 0 does not get this far ahead of ranks that do save

Arrays = Mapping[str, list[str]]  # the digests of each object's arrays


class MisuseChecker:
    """Watches the saves and loads of one attempt, and warns of common mistakes."""

    def __init__(self, recorder: Recorder, rehearsal: Rehearsal | None) -> None:
        self._recorder, self._rehearsal = recorder, rehearsal
        self._previous: tuple[int, Arrays] | None = None  # of the last save, with its step
        self._held: set[str] = set()  # objects that the script had at restore()
        self._let_go: set[str] = set()  # those of them that it no longer has
        self._saves = self._saves_of_all = 0
        self._past_is_checked = not recorder.has_past
        self._of_torch: tuple[Omissions, MidStep] | None = None
        self._classes: dict[str, set[str] | None] = {}  # that each object holds before training

    def note_classes(self, objects: Mapping[str, Any]) -> None:
        """Note which classes a restore into these objects could rebuild."""
        if objects:
            from runstore.values.live.live_objects import classes_in

            self._classes |= {name: classes_in(value) for name, value in objects.items()}

    def check_classes(self, trees: Mapping[str, Encoded]) -> None:
        """Warn of saved values whose classes a new process would not find in its objects."""
        for name, tree in trees.items():
            known = self._classes.get(name)
            for label, path in tree.classes.items():
                if known is not None and label not in known:
                    known.add(label)
                    warn(
                        f"{path} is a {label}, and {name} held none at the start. A resume takes "
                        f"classes from live objects, so it will fail unless {name} then holds a "
                        f"{label}: start with one, or keep a dict in its place"
                    )

    def look(
        self, objects: Mapping[str, Any], step: int = 0, trees: Mapping[str, Encoded] | None = None
    ) -> None:
        """Check the objects for what a checkpoint misses. Without `trees`, only note them."""
        recorder, held = self._recorder, _held_elsewhere(objects)
        if trees:
            self._let_go = self._held - held
        elif recorder.request.check_resume:
            self._held = held
        # With several runs open, another's model would look like an omission.
        is_wanted = recorder.request.check_resume and not recorder.disabled and exits.count() == 1
        if is_wanted and "torch" in sys.modules:
            from runstore.record.checkpoints.mid_step import MidStep
            from runstore.record.checkpoints.omissions import Omissions

            self._of_torch = self._of_torch or (Omissions(self._tell), MidStep(self._tell))
            omissions, mid_step = self._of_torch
            omissions.look(objects, trees)
            if trees:
                mid_step.saved(step, omissions.optimizers_and_schedulers, trees)

    def stop_watching(self) -> None:
        """Take the hooks off torch's objects."""
        if self._of_torch:
            self._of_torch[1].stop()

    def loaded(self, rewinds: bool) -> None:
        """Note that state was loaded, and whether history was rewound with it."""
        self._previous = None
        self.stop_watching()
        self._past_is_checked |= rewinds

    def saved(self, event: Checkpointed, plain: Set[str], arrays: Arrays) -> None:
        """Check a save. `plain` names the registered objects that are data alone."""
        self._saves += 1
        if self._recorder.request.rank:
            self._check_leader_is_there(event)
        else:
            self._check_others_follow(event)
            self._check_is_last(event)
        earlier, self._previous = self._previous, (event.step, arrays)
        if earlier and earlier[0] != event.step and not event.non_finite:  # NaN stays NaN
            self._check_left_behind({n for n in plain if earlier[1].get(n) == arrays[n]}, arrays)

    def _check_left_behind(self, unchanged: set[str], arrays: Arrays) -> None:
        """Warn if `params = update(params)` seems to have left a registered container behind."""
        if unchanged == arrays.keys() and any(arrays.values()):
            warn(
                "no registered array has changed since the last checkpoint. If training "
                "makes new ones, put them in the registered dict: state['params'] = params"
            )
            return
        for name in sorted(filter(arrays.get, unchanged & self._let_go)):
            self._held.discard(name)
            self._tell(
                f"the script no longer has the object that it registered as {name!r}, so every "
                f"checkpoint holds its old values. In place of `{name} = ...`, change that object "
                f"itself, as with {name}.update(...)"
            )

    def _tell(self, message: str) -> None:
        """Warn that a resume will not be exact."""
        if self._rehearsal:
            self._rehearsal.warned(message)
        warn(message)

    def _check_leader_is_there(self, event: Checkpointed) -> None:
        may_be_elsewhere = self._recorder.request.remote is not None
        if self._saves == 1 and event.beside == (0,) and not may_be_elsewhere:
            warn(
                f"rank {self._recorder.request.rank} has saved its shard, but a checkpoint needs "
                "rank 0's, and rank 0 has not opened this run. For a run of its own, pass "
                "world_size=1 to init()."
            )

    def _check_others_follow(self, event: Checkpointed) -> None:
        self._saves_of_all += event.ranks > 1
        if event.ranks > 1 and self._saves_of_all == _AHEAD and (run := self._recorder.read()):
            others = map(run.metadata.newest, range(1, event.ranks))
            are_here = all(other and run.status_of(other) == "running" for other in others)
            if self._recorder.request.remote is not None and not are_here:
                return  # their shards may be on other disks
            if sum(p.at.attempt == self._recorder.attempt for p in run.assembly.pending) >= _AHEAD:
                warn(
                    f"none of the last {_AHEAD} checkpoints is whole: with all_ranks=True, every "
                    "rank must call checkpoint(), with the same step"
                )

    def _check_is_last(self, event: Checkpointed) -> None:
        if self._past_is_checked or event.step <= 0 or event.name:
            return
        self._past_is_checked = True
        steps = run.assembly.steps if (run := self._recorder.read()) else []
        if steps and (top := steps[-1]) > event.step:
            warn(
                f"the run has a checkpoint at step {top} from before, which stays its last, and "
                f"not this one at step {event.step}. Go on from restore(), or call rewind() first."
            )


def _held_elsewhere(objects: Mapping[str, Any]) -> set[str]:
    """Name the objects to which anything refers, besides this mapping."""
    alone: dict[str, Any] = {"": []}
    return {name for name in objects if sys.getrefcount(objects[name]) > sys.getrefcount(alone[""])}
