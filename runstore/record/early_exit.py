"""Saving and exiting at the end of a step, for a scheduler's signal or a request to stop."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from runstore import events
from runstore.events import Ended
from runstore.record.attempt.recorder import Recorder
from runstore.record.checkpoints.resume import Resumer
from runstore.record.checkpoints.saving import Saver
from runstore.record.process.preemption import Preemption, highest_of_all_ranks
from runstore.record.process.ranks import process_group
from runstore.values.scalars import as_step

Save = Callable[[], bool | None]  # False puts the exit off

_STOP = 1000  # in place of a signal's number. It is higher, so that a stopped job is not requeued


@dataclass(frozen=True)
class EarlyExit:
    """Ends one run before its script would. `checkpoint` and `end` are the run's own."""

    recorder: Recorder
    preemption: Preemption
    saver: Saver
    resumer: Resumer
    checkpoint: Callable[..., bool]
    end: Callable[[Ended], None]

    def if_preempted(self, step: int | None, all_ranks: bool) -> None:
        """Do as `Run.exit_if_preempted` says."""
        number = self.preemption.signal_caught()
        if all_ranks and process_group():
            is_requested = self.recorder.stop_listener.is_requested()
            number = highest_of_all_ranks(_STOP if is_requested else number)
        elif self._stop_is_due(step, all_ranks):
            number = _STOP
        if number:
            self._exit(number, partial(self._save, step, all_ranks), together=all_ranks)

    def if_stopped(self, step: int | None, all_ranks: bool, save: Save | None = None) -> None:
        """Do as `Run.exit_if_stopped` says."""
        if self._stop_is_due(step, all_ranks):
            self._exit(_STOP, save or partial(self._save, step, all_ranks))

    def after_meters(self, step: int, *, all_ranks: bool, has_checkpoints: bool) -> None:
        """Exit if that is due, at the end of a step of the meters' loop."""
        if self.preemption.active:
            self.if_preempted(step, all_ranks)
        elif has_checkpoints or self._has_objects():
            self.if_stopped(step, all_ranks)
        else:  # from a checkpoint of the meters alone, a new model would go on at this step
            self.if_stopped(step, False, self._say_that_nothing_is_saved)

    def _stop_is_due(self, step: int | None, all_ranks: bool) -> bool:
        step = None if step is None else as_step(step)
        return self.recorder.stop_listener.is_due(step, all_ranks)

    def _has_objects(self) -> bool:
        return bool(self.resumer.objects.keys() - {"meters"})

    def _save(self, step: int | None, all_ranks: bool) -> None:
        if not self._has_objects():
            self._say_that_nothing_is_saved()
        self.checkpoint(step, all_ranks=all_ranks)

    def _say_that_nothing_is_saved(self) -> None:
        self.recorder.request.notify("nothing is registered, so no model is saved")

    def _exit(self, number: int, save: Save, together: bool = False) -> None:
        """Save, end the run and exit. With `together`, every rank is making this call."""
        listener = self.recorder.stop_listener
        self.saver.warn_on_failure()
        if save() is False and not self.recorder.disabled:
            return
        with self.preemption.holding_requeue():
            if number == _STOP:
                self.preemption.cancel_requeue()
                self.end(ended := listener.ending())
                self.recorder.request.notify(
                    f"run {self.recorder.request.run_id} was {ended.error}"
                )
            else:
                self.end(ended := Ended(events.now(), "interrupted", 128 + number))
            # A launcher kills the other ranks soon after one has exited or requeued the job.
            if together and process_group():
                with suppress(RuntimeError):  # one has died, and all is saved here
                    highest_of_all_ranks(0)
            elif number == _STOP or (together and self.preemption.will_requeue):
                listener.wait_for_other_ranks()
        raise SystemExit(ended.exit_code)
