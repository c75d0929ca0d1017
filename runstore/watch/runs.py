"""The runs as a watcher sees them: their attempts, grouped into jobs, and whether they changed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from runstore.store import Store
from runstore.watch.alert import id_of

# Only an open attempt can log. So a run with none has changed only if its attempts have.
_OUTLINES = """
select
    run_id, any_value(project), any_value(name), any_value(runs.started_at),
    md5(list_sort(list((rank, attempt, a.status, a.started_at, a.ended_at)))::varchar),
    bool_or(a.status = 'running'), max(coalesce(a.ended_at, a.started_at))
from runs join attempts a using (run_id)
group by run_id
"""
_NO_TIME = datetime.fromtimestamp(0, UTC)


class Outline(NamedTuple):
    """What is read of every run at every look."""

    id: str
    project: str
    name: str
    started_at: datetime | None
    version: str
    is_running: bool
    active_at: datetime | None

    @property
    def label(self) -> str:
        """The run's id for a message, with its name if that is another."""
        return self.id if self.name == self.id else f"{self.id} ({self.name})"

    def is_in(self, projects: Collection[str]) -> bool:
        """Whether it belongs to one of these projects. None stand for all."""
        return not projects or self.project in projects

    def was_over_by(self, time: datetime) -> bool:
        """Whether nothing has been logged in it since that time."""
        return not self.is_running and (self.active_at or _NO_TIME) < time


class Attempt(NamedTuple):
    """A row of the view `attempts`."""

    rank: int
    attempt: int
    attached: bool
    status: str
    exit_code: int | None
    error: str | None
    host: str | None
    started_at: datetime | None
    ended_at: datetime | None

    @property
    def start(self) -> datetime:
        """When it started, even if that event is damaged."""
        return self.started_at or self.ended_at or _NO_TIME


@dataclass(eq=False)
class Job:
    """The attempts of all ranks that ran together, or one attached attempt. The first leads."""

    run: Outline
    attempts: list[Attempt] = field(default_factory=list)

    @cached_property
    def id(self) -> str:
        """An id that differs from that of any job of an earlier run with the same id."""
        return id_of(self.run.id, self.attempts[0].attempt, self.attempts[0].start)

    def having(self, status: str) -> list[Attempt]:
        """List the attempts with this status."""
        return [attempt for attempt in self.attempts if attempt.status == status]


def outlines(store: Store) -> dict[str, Outline]:
    """Return every run's outline, by its id. That reads no records."""
    return {row[0]: Outline(*row) for row in store.sql(_OUTLINES).iter_rows()}


def jobs_of(run: Outline, attempts: Iterable[Attempt]) -> dict[tuple[int, int], Job]:
    """Return the job of each attempt, by its rank and number.

    Ranks may count their attempts differently, so each joins the leader that started nearest to it.
    """
    jobs: dict[tuple[int, int], Job] = {}
    led: list[Job] = []
    for attempt in sorted(attempts, key=lambda each: each[:2]):
        if attempt.attached or attempt.status == "queued":
            job = Job(run)
        elif not led or led[0].attempts[0].rank == attempt.rank:
            led.append(job := Job(run))
        else:
            job = min(led, key=lambda each: abs(each.attempts[0].start - attempt.start))
        job.attempts.append(attempt)
        jobs[attempt.rank, attempt.attempt] = job
    return jobs
