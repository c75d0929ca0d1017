"""What the control events say: a run's attempts, labels, config and files."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from runstore import events
from runstore.events import (
    Checkpointed,
    ConfigCorrection,
    Configured,
    Corrected,
    Described,
    Ended,
    Event,
    Forked,
    Inspected,
    Launched,
    Objective,
    Restored,
    Rewound,
    Saved,
    Started,
)
from runstore.history.format.commit import MAX_PLACE, Entry
from runstore.history.state.corrections import KeyNames, corrected_config
from runstore.storage.layout import Log
from runstore.values.config.plain import merged, news

INHERITED = 0  # the attempt under which a fork holds what it took from its parent
# An edit draws its attempt from these, so as not to take the number of a resume in another store.
EDITS = range(10**6, MAX_PLACE)


@dataclass
class Attempt:
    """One opening of a run by one rank, as its control events describe it."""

    log: Log
    started: Started | None = None  # None only if both copies of the event are damaged
    ended: Ended | None = None
    launched: Launched | None = None
    inspected: Inspected | None = None
    config: dict[str, Any] = field(default_factory=dict)  # what this attempt set
    objective: Objective | None = None  # the run's, when this attempt saved its checkpoints
    fence: int | None = None  # the first seq that came too late to count
    control_events: list[tuple[int, Event]] = field(default_factory=list)  # with their seqs

    @property
    def attached(self) -> bool:
        """Whether it only adds records beside the training."""
        return self.started is not None and self.started.attached

    @property
    def queued(self) -> bool:
        """Whether it only prepared the run for a job that starts later."""
        return self.started is not None and self.started.queued


class RunMetadata:
    """What a run's control events add up to."""

    def __init__(
        self, logs: Iterable[Log], entries: Iterable[Entry], earlier: "RunMetadata | None" = None
    ) -> None:
        """Apply the control events in `entries`. Those that `earlier` has decoded are reused."""
        known = {entry.body: event for entry, event in earlier.entries} if earlier else {}
        self.attempts = {log: Attempt(log) for log in sorted(logs)}
        self.run_id = self.project = ""
        self.projects: set[str] = set()  # all that it has been in
        self.name: str | None = None
        self.group: str | None = None
        self.notes: str | None = None
        self.tags: tuple[str, ...] = ()
        self.objective: Objective | None = None
        self._objective_set_by = 0  # a rank
        self.config: dict[str, Any] = {}
        self.given: dict[int, dict[str, Any]] = {}  # by rank: all that was passed to init()
        self._labelled: dict[str, tuple[int, bool]] = {}  # when, and whether attached
        self.files: dict[str, tuple[Log, Saved]] = {}
        self.forked: Forked | None = None
        self._corrections: list[Corrected] = []
        # By rank: what rank 0 has done for it while it was absent, and after which of its attempts.
        self.in_absence: dict[int, list[tuple[int, Restored | Rewound]]] = {}

        self.entries: list[tuple[Entry, Event | None]] = [  # fenced too; None for unknown types
            (entry, known[entry.body] if entry.body in known else events.decode(entry.body))
            for entry in sorted(entries)
        ]
        written = [(entry, event) for entry, event in self.entries if event]
        for entry, event in written:
            if isinstance(event, Started) and event.fences:
                if fenced := self.attempts.get(Log(entry.rank, event.fences.attempt)):
                    fenced.fence = event.fences.seq
        # Higher ranks first, so that the lowest has the last word.
        for entry, event in sorted(written, key=lambda pair: -pair[0].rank):
            attempt = self.attempts[Log(entry.rank, entry.attempt)]
            if attempt.fence is None or entry.seq < attempt.fence:
                attempt.control_events.append((entry.seq, event))
                self._apply(attempt, event)

        # What the scripts have set. From here on, `config` and `objective` are as corrected.
        self.logged_config, self.logged_objective = self.config, self.objective
        self.key_names = KeyNames()
        self.config_corrections: list[ConfigCorrection] = []
        if self._corrections:
            self._correct()

    def of_rank(self, rank: int) -> list[Attempt]:
        """List a rank's attempts, in order."""
        return [attempt for log, attempt in self.attempts.items() if log.rank == rank]

    def last_number(self, rank: int) -> int:
        """Return the number of a rank's last attempt that is no edit, or 0 if it has none."""
        numbers = (attempt.log.attempt for attempt in self.of_rank(rank))
        return max((number for number in numbers if number not in EDITS), default=0)

    def newest(self, rank: int) -> Attempt | None:
        """Return a rank's latest attempt that is not merely attached."""
        return next((a for a in reversed(self.trainings) if a.log.rank == rank), None)

    @property
    def trainings(self) -> list[Attempt]:
        """The attempts that are the run's own: not inherited, and not merely attached."""
        return [attempt for attempt in self.opened if not attempt.attached]

    @property
    def opened(self) -> list[Attempt]:
        """The attempts that some process opened."""
        return [attempt for log, attempt in self.attempts.items() if log.attempt != INHERITED]

    @property
    def attached(self) -> list[Log]:
        """The logs that were written beside the training."""
        return [log for log, attempt in self.attempts.items() if attempt.attached]

    @property
    def ranks(self) -> list[int]:
        """The ranks that have a log, ascending."""
        return sorted({log.rank for log in self.attempts})

    def after_labels(self, now: int) -> int:
        """Return a time at which labels and corrections override the old, whatever the clock."""
        times = [*(t for t, _ in self._labelled.values()), *(c.time for c in self._corrections)]
        return max([now, *(then + 1 for then in times)])

    def _correct(self) -> None:
        for correction in sorted(self._corrections, key=lambda each: each.time):
            self.project = correction.project or self.project
            self.projects.add(self.project)
            self.key_names = self.key_names.after(correction)
            self.config_corrections += correction.config
        self.config = corrected_config(self.logged_config, self.config_corrections)

        def renamed(objective: Objective | None) -> Objective | None:
            return objective and replace(objective, key=self.key_names.of(objective.key).text)

        self.objective = renamed(self.objective)
        for attempt in self.attempts.values():
            attempt.objective = renamed(attempt.objective)

    def _apply(self, attempt: Attempt, event: Event) -> None:
        match event:
            case Started():
                attempt.started = event
                self.run_id, self.project = event.run_id, event.project
                self.projects.add(event.project)
            case Corrected():
                self._corrections.append(event)
            case Forked():
                self.forked = event
            case Ended():
                attempt.ended = event
            case Configured():
                attempt.config = merged(attempt.config, event.values)
                values, given = event.values, self.given.get(attempt.log.rank, {})
                if event.initial:
                    self.given[attempt.log.rank] = merged(given, values)
                    values = news(given, values)
                self.config = merged(self.config, values)
            case Checkpointed():
                # Higher ranks' events are applied first, those of later jobs too.
                is_from_later = self._objective_set_by > attempt.log.rank and (
                    self._labelled["objective"][0] > event.time
                )
                attempt.objective = None if is_from_later else self.objective
            case Restored() | Rewound():
                for absent in event.absent:
                    own = replace(event, seen=(), absent=())
                    own = replace(own, mark=absent.mark) if isinstance(own, Restored) else own
                    self.in_absence.setdefault(absent.rank, []).append((absent.attempt, own))
            case Launched():
                attempt.launched = event
            case Inspected():
                attempt.inspected = event
            case Saved():
                self.files[event.path] = attempt.log, event
            case Described():
                for label in ("name", "group", "notes", "tags", "objective"):
                    # Logs that run side by side have only the clock to order them.
                    then, was_attached = self._labelled.get(label, (0, False))
                    is_stale = (attempt.attached or was_attached) and event.time < then
                    if getattr(event, label) is not None and not is_stale:
                        setattr(self, label, getattr(event, label))
                        self._labelled[label] = event.time, attempt.attached
                        if label == "objective":
                            self._objective_set_by = attempt.log.rank
