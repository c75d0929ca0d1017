"""The view `resumes`. It takes a run's numbers to work out, so it is made only when asked for."""

from collections.abc import Iterator

from runstore.history.checkpoints.overlap import Resume, resumes_of
from runstore.history.state.snapshot import Snapshot
from runstore.query.cache.summary_views import Row


class ResumeRows:
    """Makes the rows of the view, and remembers those that can no longer change."""

    def __init__(self) -> None:
        self._final: dict[tuple[str, object], Row] = {}

    def of(self, run: Snapshot) -> Iterator[Row]:
        """Yield a row for each resume of each rank of a run."""
        for rank in run.metadata.ranks:
            for resume in resumes_of(run, rank):
                name = run.run_id, (rank, resume.stretch.at, resume.event, run.metadata.key_names)
                row, is_final = (self._final[name], True) if name in self._final else _row(resume)
                if is_final:
                    self._final[name] = row
                yield row


def _row(resume: Resume) -> tuple[Row, bool]:
    comparison, began = resume.replay()
    outcome: Row = comparison.verdict, comparison.compared, *(comparison.difference or [None] * 4)
    if comparison.difference and resume.intended_changes(began):
        outcome = "unchecked", 0, *[None] * 4
    rank, attempt = resume.stretch.attempt.log
    row = resume.run.run_id, attempt, rank, resume.event.step, *outcome
    return row, comparison.is_done or resume.stretch.is_over
