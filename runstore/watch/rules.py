"""The built-in rules. Each gives one alert for a job, however many ranks or steps show it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any

from runstore.errors import first_few
from runstore.store import Store
from runstore.watch.alert import Alert, Findings, id_of
from runstore.watch.runs import Attempt, Job, Outline, jobs_of

# By default a run has stalled after a pause of STALL, or of STALL_FACTOR times its longest before.
STALL, STALL_FACTOR = timedelta(hours=1), 3
# Until it has logged at so many steps, its pace is not known.
FIRST_STEPS, FIRST_STALL = 3, timedelta(hours=6)

_AT_ONCE = 200  # runs in one query

# `{runs}` stands for a test that names the runs, so that no other is read.
_ATTEMPTS = f"select run_id, {', '.join(Attempt._fields)} from attempts where {{runs}}"
_NON_FINITE = """
select run_id, rank, attempt, key, min(time), arg_min(step, seq), arg_min(value, seq)
from all_metrics where {runs} and not isfinite(value)
and not (isinf(value) and (key ilike '%best%' or key like 'summary/%'))  -- no result yet
group by all order by 5, min(seq), key
"""
_FINITE_AGAIN = """
select run_id, rank, attempt, key, min(time) from (
    select *, bool_or(not isfinite(value)) over (
        partition by run_id, rank, attempt, key order by seq
    ) as is_after
    from all_metrics
    where {runs} and key in (select key from all_metrics where {runs} and not isfinite(value))
)
where is_after and isfinite(value) group by all
"""
_RESUMES = """
select run_id, rank, attempt, step, first_step, key, before, after
from resumes where {runs} and verdict = 'differs' order by rank
"""
_ALERTS = """
select run_id, rank, attempt, time, step, title, text
from alerts where {runs} order by rank, attempt, seq
"""
_PROGRESS = """
select run_id, rank, attempt, time, step from all_metrics where {runs}
union all select run_id, rank, attempt, time, step from texts where {runs}
union all select run_id, rank, attempt, time, step from media where {runs}
union all select run_id, 0, attempt, time, step from checkpoints where {runs}
"""
_LAST_PROGRESS = f"""
select run_id, rank, attempt, max(time), arg_max(step, time) from ({_PROGRESS}) group by all
"""
_PACE = f"""
select run_id, rank, attempt, min(time), max(pause), count(distinct step)
from (
    select *, time - lag(time) over (partition by run_id, rank, attempt order by time) as pause
    from (select distinct * from ({_PROGRESS}))
)
group by all
"""


@dataclass(frozen=True)
class Settings:
    """What the user may change of the rules."""

    stall: timedelta | None = None  # None adapts to each run's pace, and zero turns the rule off
    ignored: Sequence[str] = ()  # patterns of the keys in which a NaN is no trouble


def findings_of(
    store: Store, runs: Sequence[Outline], settings: Settings, now: datetime
) -> dict[str, Findings]:
    """Apply every rule to these runs, and return what is found in each, by its id."""
    findings: dict[str, Findings] = {}
    for first in range(0, len(runs), _AT_ONCE):
        findings |= _Rules(store, runs[first : first + _AT_ONCE], settings, now).apply()
    return findings


class _Rules:
    """Applies the rules to a few runs."""

    def __init__(
        self, store: Store, runs: Sequence[Outline], settings: Settings, now: datetime
    ) -> None:
        self._store, self._settings, self._now = store, settings, now
        attempts: dict[str, list[Attempt]] = {run.id: [] for run in runs}
        for run_id, *row in self._rows(_ATTEMPTS, list(attempts)):
            attempts[run_id].append(Attempt(*row))
        self._jobs = {run.id: jobs_of(run, attempts[run.id]) for run in runs}
        self._every = [job for jobs in self._jobs.values() for job in dict.fromkeys(jobs.values())]
        self._findings = {run_id: Findings() for run_id, jobs in self._jobs.items() if jobs}

    def apply(self) -> dict[str, Findings]:
        self._non_finite()
        self._inexact_resumes()
        self._own_alerts()
        self._stalls()
        for job in self._every:
            self._ending(job)
        return self._findings

    def _ending(self, job: Job) -> None:
        failed, crashed = job.having("failed"), job.having("crashed")
        if job.having("running") and not crashed:  # it may only have been suspended
            self._findings[job.run.id].cleared.add(id_of(job.id, "crashed"))
        if not (failed or crashed):
            return
        # When a rank fails, the launcher kills the others.
        first = min(failed or crashed, key=lambda attempt: attempt.ended_at or self._now)
        kind, time = first.status, first.ended_at or self._now
        who = f"{'Attached attempt' if first.attached else 'Attempt'} {first.attempt}"
        who += f" of rank {first.rank}" * (len(job.attempts) > 1) + f" on {first.host}"
        if failed:
            text = f"{who} ended with {first.error or f'the exit code {first.exit_code}'}"
        else:
            text = f"{who} has died, or gives no sign of life. Its last event was at {_at(time)}."
        title = f"an attached attempt has {kind}" if first.attached else kind
        self._add(job, kind, (), time, title, text)

    def _non_finite(self) -> None:
        by_job: dict[Job, dict[str, tuple[datetime, int, float]]] = {}
        for job, key, time, step, value in self._of_jobs(_NON_FINITE):
            by_job.setdefault(job, {}).setdefault(key, (time, step, value))
        for job, firsts in by_job.items():
            patterns = self._settings.ignored
            keys = [key for key in firsts if not any(fnmatchcase(key, p) for p in patterns)]
            for key, *others in self._episodes(job, {key: firsts[key][0] for key in keys}):
                time, step, value = firsts[key]
                title = f"{key} is {'NaN' if math.isnan(value) else 'infinite'} at step {step}"
                text = f"Also not finite: {first_few(others, 5)}." if others else ""
                alert = self._add(job, "nan", [key], time, title, text, step)
                if job.having("running"):
                    self._findings[job.run.id].ongoing.add(alert.id)

    def _episodes(self, job: Job, firsts: dict[str, datetime]) -> list[list[str]]:
        """Group keys by when they were first not finite. A group ends once its first key is finite.

        So an overflow that passes, as gradients have in mixed precision, hides no later NaN.
        """
        rows = self._of_jobs(_FINITE_AGAIN, [job.run.id]) if len(firsts) > 1 else ()
        ends = {key: time for owner, key, time in rows if owner is job}
        episodes: list[list[str]] = []
        for key, time in firsts.items():
            if episodes and ends.get(episodes[-1][0], time) >= time:
                episodes[-1].append(key)
            else:
                episodes.append([key])
        return episodes

    def _inexact_resumes(self) -> None:
        for job, step, first_step, key, before, after in self._of_jobs(_RESUMES):
            title = f"the resume from step {step} is not exact"
            text = f"At step {first_step}, {key} was {before} before, and is {after} now."
            self._add(job, "resume", [step], job.attempts[0].start, title, text, step)

    def _own_alerts(self) -> None:
        repeats = Counter[tuple[object, ...]]()
        for run_id, rank, attempt, time, *said in self._rows(_ALERTS, list(self._jobs)):
            if job := self._jobs[run_id].get((rank, attempt)):
                repeats[call := (job, rank, *said)] += 1  # all ranks may make the same call
                step, title, text = said
                self._add(job, "alert", [*said, repeats[call]], time, title, text, step)

    def _stalls(self) -> None:
        fixed = self._settings.stall
        training = [j for j in self._every if j.having("running") and not j.attempts[0].attached]
        if not training or fixed == timedelta(0):
            return
        last: dict[Job, tuple[datetime, int | None]]
        last = {job: (max(attempt.start for attempt in job.attempts), None) for job in training}
        for job, time, step in self._of_jobs(_LAST_PROGRESS, [job.run.id for job in training]):
            if job in last and time > last[job][0]:
                last[job] = time, step
        for job, (time, step) in last.items():
            pause = self._now - time
            if pause > (fixed or STALL) and (fixed or pause > self._longest_allowed(job.run.id)):
                since = "its start" if step is None else f"step {step}"
                text = f"It still runs, but has logged nothing since {since}, at {_at(time)}."
                self._add(job, "stalled", [time], self._now, "stalled", text, step)

    def _longest_allowed(self, run_id: str) -> timedelta:
        """Return how long a run may pause, to judge by all its attempts so far."""
        longest, most_steps = timedelta(0), 0
        for job, first_time, pause, steps in self._of_jobs(_PACE, [run_id]):
            if not (leader := job.attempts[0]).attached:
                longest = max(longest, first_time - leader.start, pause or longest)
                most_steps = max(most_steps, steps)
        return max(STALL_FACTOR * longest, STALL if most_steps >= FIRST_STEPS else FIRST_STALL)

    def _add(
        self,
        job: Job,
        kind: str,
        identity: Sequence[object],
        time: datetime,
        title: str,
        text: str,
        step: int | None = None,
    ) -> Alert:
        title = f"Run {job.run.label}: {title}"
        alert = Alert(id_of(job.id, kind, *identity), kind, time, title, text, job.run.id, step)
        self._findings[job.run.id].alerts.append(alert)
        return alert

    def _of_jobs(self, query: str, run_ids: list[str] | None = None) -> Iterator[tuple[Any, ...]]:
        """Yield a query's rows, with the job in place of the run, rank and attempt.

        What a fork has inherited has no job. Nor has an attempt that started a moment ago, which
        the next look finds.
        """
        for run_id, rank, attempt, *rest in self._rows(query, run_ids or list(self._jobs)):
            if job := self._jobs[run_id].get((rank, attempt)):
                yield job, *rest

    def _rows(self, query: str, run_ids: list[str]) -> Iterator[tuple[Any, ...]]:
        places = ", ".join(f"${number}" for number in range(1, len(run_ids) + 1))
        return self._store.sql(query.format(runs=f"run_id in ({places})"), run_ids).iter_rows()


def _at(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
