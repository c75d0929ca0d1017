"""Saving the registered objects, restoring them, and the rewinds that go with it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from runstore import events
from runstore.errors import (
    DamageError,
    InvalidError,
    MismatchError,
    StateError,
    UnsupportedError,
    type_name,
    warn,
)
from runstore.events import Checkpointed, Objective, Position, Restored, Rewound
from runstore.history import checkpoints
from runstore.history.checkpoints import Catalog, Checkpoint, ReadState, Which
from runstore.history.snapshot import Snapshot
from runstore.record.claim import seen_of
from runstore.record.recorder import Recorder
from runstore.record.series import Series
from runstore.values.scalars import as_number, as_step, checked_text, checked_texts

if TYPE_CHECKING:
    from runstore.values.nodes import Extent


class Resumer:
    def __init__(self, recorder: Recorder, series: Series, objective: Objective | None) -> None:
        self._recorder, self._series, self._objective = recorder, series, objective
        self._rank = recorder.request.rank
        self._objects: dict[str, Any] = {}
        self._restored_step: int | None = None
        self._has_restored = False
        self._saved: tuple[int, list[list[Extent]]] | None = None  # the last step and arrays

    @property
    def step(self) -> int:
        known = (self._series.top, self._restored_step)
        return max((step for step in known if step is not None), default=0)

    def register(self, objects: dict[str, Any]) -> None:
        from runstore.values import state, tree

        objects = {checked_text(k, "a name"): v for k, v in objects.items() if v is not None}
        for name, value in objects.items():
            if name == checkpoints.GLOBALS:
                raise InvalidError("a registered object needs a name")
            state.check_restorable(name, value)
            if state.is_plain(value):  # objects may not be ready yet, as lazy modules are not
                tree.check(name, value)
        late = [name for name in objects if name not in self._objects and self._has_restored]
        self._objects.update(objects)
        if late:
            warn(
                f"{', '.join(late)} is registered after restore(), so a resume will not restore it"
            )

    def checkpoint(self, step: object, score: object, name: object) -> None:
        from runstore.values import generators, state, tree

        self._check_may_steer("checkpoint")
        step = self.step if step is None else as_step(step)
        name, score = _checked_name(name), _checked_score(score)
        recorder = self._recorder
        if recorder.blobs is None:
            return
        mark = recorder.mark()
        nearby = self._series.nearby_score(self._objective.key, step) if self._objective else None
        trees = {key: state.capture(value) for key, value in self._objects.items()}
        trees[checkpoints.GLOBALS] = generators.global_state()
        stored = tree.save(recorder.blobs, trees)
        recorder.sync()  # so that a power cut cannot keep the checkpoint and lose what led to it
        recorder.steer(
            Checkpointed(events.now(), step, mark, stored.digest, stored.size, name, score, nearby)
        )
        recorder.sync()
        self._warn_if_stuck(step, [stored.arrays[key] for key in self._objects])

    def _warn_if_stuck(self, step: int, arrays: list[list[Extent]]) -> None:
        """`params = update(params)` leaves the registered dict behind, as JAX code tends to."""
        from runstore.values.state import is_plain

        earlier, self._saved = self._saved, (step, arrays)
        if earlier and earlier[0] != step and earlier[1] == arrays and any(arrays):
            if all(map(is_plain, self._objects.values())):
                warn(
                    "no registered array has changed since the last checkpoint. If training "
                    "makes new ones, put them in the registered dict: state['params'] = params"
                )

    def restore(self, rewind_to: Which | None) -> int:
        self._check_may_steer("restore")
        if not (snapshot := self._read()):
            return 0
        catalog, top = Catalog(snapshot), self._series.top
        if rewind_to in (None, "last") and not catalog.all:
            self._turn(Restored(events.now(), 0, seen=self._seen()))
            self._has_restored = True
            if top is not None and self._recorder.resumed:
                self._say(f"no checkpoint, so the earlier steps up to {top} are superseded")
            return 0
        if rewind_to in (None, "last"):
            checkpoint, state = self._newest_sound(snapshot, catalog)
        else:
            checkpoint = catalog.find(rewind_to)
            state = self._read_state(snapshot, checkpoint, with_globals=True)
        if state.unclaimed:
            names = ", ".join(state.unclaimed)
            if not self._objects:
                raise MismatchError(f"{checkpoint!r} holds {names}: register() before restore()")
            warn(f"{checkpoint!r} also holds {names}, which is not registered and not restored")
        state.put_back()
        own = checkpoints.part_of(snapshot, checkpoint, self._rank)
        lead = checkpoints.lead_of(checkpoint).at
        if not own and snapshot.records.saved(self._rank):
            warn(f"rank {self._rank} has no part in {checkpoint!r}: it gets rank 0's state")
        mark = own.mark if own else None
        self._turn(Restored(events.now(), checkpoint.step, lead, mark, self._seen()))
        self._restored_step, self._has_restored, self._saved = checkpoint.step, True, None
        cut = top is not None and top > checkpoint.step
        self._say(
            f"restored the checkpoint at step {checkpoint.step}"
            + (f"; the steps after it, up to {top}, are superseded" if cut else "")
        )
        return checkpoint.step

    def load_state(self, which: Which) -> int:
        if not (snapshot := self._recorder.read()):
            return 0
        if not self._objects:
            raise MismatchError("there is nothing to load into: register() before load_state()")
        checkpoint = Catalog(snapshot).find(which)
        self._read_state(snapshot, checkpoint, with_globals=False).put_back()
        return checkpoint.step

    def rewind(self, step: object, keys: object) -> None:
        self._check_may_steer("rewind")
        step, named = as_step(step), checked_texts(keys, "keys")
        self._turn(
            Rewound(events.now(), step, None if named is None else tuple(named), self._seen())
        )
        if named is None and self._restored_step is not None:
            self._restored_step = min(self._restored_step, step)

    def _say(self, message: str) -> None:
        if not self._recorder.request.quiet:
            print(f"runstore: {message}", file=sys.stderr)

    def _read(self) -> Snapshot | None:
        self._recorder.sync()  # what a refusing disk has held up is not in the log yet
        return self._recorder.read()

    def _seen(self) -> tuple[Position, ...]:
        snapshot = self._recorder.read()
        return seen_of(snapshot, self._rank) if snapshot else ()

    def _turn(self, event: Restored | Rewound) -> None:
        self._recorder.steer(event)
        self._series.forget()
        self._recorder.sync()

    def _newest_sound(self, snapshot: Snapshot, catalog: Catalog) -> tuple[Checkpoint, ReadState]:
        faults = []
        for checkpoint in reversed(catalog.all):
            try:
                state = self._read_state(snapshot, checkpoint, with_globals=True)
            except DamageError as error:
                faults.append(f"step {checkpoint.step}: {error}")
                continue
            if faults:
                warn(
                    f"falling back to the checkpoint at step {checkpoint.step}. {'; '.join(faults)}"
                )
            return checkpoint, state
        raise DamageError(
            f"no checkpoint of run {snapshot.run_id!r} is sound ({'; '.join(faults[:3])}). "
            "To start again, pass resume='overwrite'."
        )

    def _read_state(
        self, snapshot: Snapshot, checkpoint: Checkpoint, *, with_globals: bool
    ) -> ReadState:
        own = checkpoints.part_of(snapshot, checkpoint, self._rank)
        return checkpoints.read_state(checkpoint, own, self._objects, with_globals=with_globals)

    def _check_may_steer(self, call: str) -> None:
        self._recorder.check_open()
        if self._recorder.request.resume == "attach":
            raise StateError(
                f"an attached run only adds records, so it cannot {call}(); "
                "load_state() loads a checkpoint"
            )


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    text = checked_text(name, "a checkpoint's name")
    if not text or text in checkpoints.RESERVED_NAMES:
        raise InvalidError(
            f"a checkpoint cannot be named {text!r}: 'last' and 'best' are worked out from steps "
            "and scores"
        )
    return text


def _checked_score(score: object) -> float | None:
    try:
        number = None if score is None else as_number(score)
    except InvalidError as error:
        raise InvalidError(f"invalid score: {error}") from None
    if score is not None and number is None:
        raise UnsupportedError(f"score must be one number, not {type_name(score)}")
    return number
