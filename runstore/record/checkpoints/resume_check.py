"""Telling the running script whether its resume repeats what was logged before it."""

from collections.abc import Mapping

from runstore import events
from runstore.errors import counted, first_few, warn
from runstore.history.checkpoints.overlap import Resume, resumes_of
from runstore.history.checkpoints.verdicts import Difference
from runstore.record.attempt.recorder import Recorder

_STEP_AGAIN = (
    "That step was complete when the checkpoint was saved: go on from restore() + 1, and make "
    "checkpoint() the last thing in its step."
)
_CAUSES = (
    "Likely causes: an object that is not {saved} (the model, optimizer, scheduler or position in "
    "the data); a checkpoint that is not the last thing in its step, as before an update or an "
    "evaluation; a loop that starts from the wrong step; or changed code, data or hardware."
)


class ResumeCheck:
    """Compares the log() calls after the latest restore or rewind, until the overlap is over."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        resume = self._latest()
        self._event, self._comparison = resume.event, resume.comparison()
        self._names = resume.run.metadata.key_names
        self._began = 0  # the time of the first call

    @property
    def is_done(self) -> bool:
        """Whether there is nothing left to compare."""
        return self._comparison.is_done

    def observe(self, step: int, numbers: Mapping[str, float]) -> None:
        """Compare one call's numbers, and give the verdict if that settles it."""
        comparison = self._comparison
        if self._names:
            numbers = {new: n for key, n in numbers.items() if (new := self._names.shown(key))}
        with self._recorder.lock:
            if comparison.is_done:
                return
            self._began = self._began or events.now()
            comparison.add(step, numbers)
            is_settled = comparison.is_done
        if is_settled:
            self._conclude()

    def _conclude(self) -> None:
        comparison, resume = self._comparison, f"the resume from step {self._event.step}"
        notify = self._recorder.request.notify
        numbers = f"{counted(comparison.compared, 'number')} logged again"
        if comparison.difference and (changes := self._latest().intended_changes(self._began)):
            notify(f"{resume} is not checked, because of changes to {first_few(changes, 5)}")
        elif comparison.verdict == "differs" and comparison.difference:
            warn(f"{resume} is not exact: {self._explained(comparison.difference)}")
        elif comparison.verdict == "close":
            notify(f"{resume} is close: {numbers}, with differences of the size of rounding")
        elif comparison.verdict == "identical":
            notify(f"{resume} is verified: {numbers}, all identical")

    def _explained(self, difference: Difference) -> str:
        step, key, before, after = difference
        has_state = isinstance(self._event, events.Restored)
        causes = _CAUSES.format(saved="registered" if has_state else "saved")
        return (
            f"{key!r} at step {step} was {before:.9g}, and is now {after:.9g}. "
            + (_STEP_AGAIN if step == self._event.step else causes)
            + " `runstore check-resume` finds what differs." * has_state
        )

    def _latest(self) -> Resume:
        run = self._recorder.read()
        assert run  # a disabled run restores nothing
        return list(resumes_of(run, self._recorder.request.rank))[-1]
