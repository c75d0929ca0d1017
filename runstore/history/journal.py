"""What the steering events say: a run's attempts, labels, config and files."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runstore import events
from runstore.events import Configured, Described, Ended, Event, Forked, Objective, Saved, Started
from runstore.history.commit import Entry
from runstore.storage.layout import Log
from runstore.values.config import merged

INHERITED = 0  # the attempt under which a fork holds what it took from its parent


@dataclass
class Attempt:
    log: Log
    started: Started | None = None  # None only if both copies of the event are damaged
    ended: Ended | None = None
    config: dict[str, Any] = field(default_factory=dict)  # what this attempt set
    fence: int | None = None  # the first seq that came too late to count
    steering: list[tuple[int, Event]] = field(default_factory=list)  # with their seqs

    @property
    def attached(self) -> bool:
        return self.started is not None and self.started.attached


class Journal:
    def __init__(self, logs: Iterable[Log], entries: Iterable[Entry]) -> None:
        self.attempts = {log: Attempt(log) for log in sorted(logs)}
        self.run_id = self.project = ""
        self.name: str | None = None
        self.group: str | None = None
        self.notes: str | None = None
        self.tags: tuple[str, ...] = ()
        self.objective: Objective | None = None
        self.config: dict[str, Any] = {}
        self.files: dict[str, tuple[Log, Saved]] = {}
        self.forked: Forked | None = None

        every = [(entry, events.decode(entry.body)) for entry in sorted(entries)]
        self.unknown = [entry for entry, event in every if event is None]  # of later versions
        decoded = [(entry, event) for entry, event in every if event]
        for entry, event in decoded:
            if isinstance(event, Started) and event.fences:
                if fenced := self.attempts.get(Log(entry.rank, event.fences.attempt)):
                    fenced.fence = event.fences.seq
        # Higher ranks first, so that the lowest has the last word.
        for entry, event in sorted(decoded, key=lambda pair: -pair[0].rank):
            attempt = self.attempts[Log(entry.rank, entry.attempt)]
            if attempt.fence is None or entry.seq < attempt.fence:
                attempt.steering.append((entry.seq, event))
                self._apply(attempt, event)

    def of_rank(self, rank: int) -> list[Attempt]:
        return [attempt for log, attempt in self.attempts.items() if log.rank == rank]

    def newest(self, rank: int) -> Attempt | None:
        """The rank's latest attempt that is not merely attached."""
        opened = (a for a in reversed(self.opened) if a.log.rank == rank)
        return next((attempt for attempt in opened if not attempt.attached), None)

    @property
    def opened(self) -> list[Attempt]:
        """The attempts that some process opened."""
        return [attempt for log, attempt in self.attempts.items() if log.attempt != INHERITED]

    @property
    def ranks(self) -> list[int]:
        return sorted({log.rank for log in self.attempts})

    def _apply(self, attempt: Attempt, event: Event) -> None:
        match event:
            case Started():
                attempt.started = event
                self.run_id, self.project = event.run_id, event.project
            case Forked():
                self.forked = event
            case Ended():
                attempt.ended = event
            case Configured():
                attempt.config = merged(attempt.config, event.values)
                self.config = merged(self.config, event.values)
            case Saved():
                self.files[event.path] = attempt.log, event
            case Described():
                for label in ("name", "group", "notes", "tags", "objective"):
                    if getattr(event, label) is not None:
                        setattr(self, label, getattr(event, label))
