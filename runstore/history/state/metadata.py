"""What the control events say: a run's attempts, labels, config and files."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from runstore import events
from runstore.events import (
    Checkpointed,
    ConfigCorrection,
    Configured,
    Corrected,
    Described,
    Event,
    Forked,
    Objective,
    Position,
    Restored,
    Rewound,
    Saved,
    Started,
)
from runstore.history.format.commit import MAX_PLACE, Abridgment, Entry
from runstore.history.state.attempts import LABELS, Attempt, Decoded
from runstore.history.state.corrections import KeyNames, corrected_config
from runstore.storage.run_files import Log
from runstore.values.config.plain import merged, news

INHERITED = 0  # the attempt under which a fork holds what it took from its parent
# An edit draws its attempt from these, so as not to take the number of a resume in another store.
EDITS = range(10**6, MAX_PLACE)


class RunMetadata:
    """What a run's control events add up to. It costs what is in force, not what was logged."""

    def __init__(self, attempts: Mapping[Log, Attempt], abridged: Abridgment | None = None) -> None:
        self.abridged = abridged  # if the attempts lack events that are spent
        self.attempts = {log: attempts[log] for log in sorted(attempts)}
        self.run_id = self.project = ""
        self.projects: set[str] = set()  # all that it has been in
        self.name: str | None = None
        self.group: str | None = None
        self.notes: str | None = None
        self.tags: tuple[str, ...] = ()
        self.objective: Objective | None = None
        self.objectives: dict[Log, Objective | None] = {}  # the run's, when each saved checkpoints
        self._objective_set_by = 0  # a rank
        self._labelled: dict[str, tuple[int, bool]] = {}  # when, and whether attached
        self.forked: Forked | None = None
        self._corrections: list[Corrected] = []
        # By rank: what rank 0 has done for it while it was absent, and after which of its attempts.
        self.in_absence: dict[int, list[tuple[int, Restored | Rewound]]] = {}
        # Higher ranks first, so that the lowest has the last word.
        self._in_order = sorted(self.attempts.values(), key=lambda attempt: -attempt.log.rank)
        for attempt in self._in_order:
            for event in attempt.in_force.values():
                self._apply(attempt, event)

        self.logged_objective = self.objective  # the scripts'; from here on it is as corrected
        self.key_names = KeyNames()
        self.config_corrections: list[ConfigCorrection] = []
        if self._corrections:
            self._correct()

    @classmethod
    def of(
        cls,
        logs: Iterable[Log],
        entries: Iterable[Entry],
        earlier: "RunMetadata | None" = None,
        abridged: Abridgment | None = None,
    ) -> "RunMetadata":
        """Apply the control events in `entries`. Where a log is as `earlier` had it, go on."""
        added, attempts = _by_log(entries), {log: Attempt(log) for log in logs}
        for log, attempt in earlier.attempts.items() if earlier else ():
            had = [entry for entry, _ in attempt.entries]
            if log in added and added[log][: len(had)] == had:
                attempts[log], added[log] = attempt, added[log][len(had) :]
        return cls(_extended(attempts, added), abridged)

    def extended(self, logs: Iterable[Log], entries: Iterable[Entry]) -> "RunMetadata":
        """Return the metadata as it is once these logs have gone on with `entries`."""
        attempts = {log: self.attempts.get(log) or Attempt(log) for log in logs}
        return RunMetadata(_extended(attempts, _by_log(entries)), self.abridged)

    @property
    def entries(self) -> Iterator[Decoded]:
        """The control events in order, those past a fence too."""
        return (decoded for attempt in self.attempts.values() for decoded in attempt.entries)

    @property
    def lone_leaders(self) -> tuple[Position, ...]:
        """The dropped checkpoints whose other shards the commit leaves out."""
        return self.abridged.lone_leaders if self.abridged else ()

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config, as corrected."""
        return corrected_config(self.logged_config, self.config_corrections)

    @property
    def logged_config(self) -> dict[str, Any]:
        """The config that the scripts have set."""
        return self._configured[0]

    @property
    def given(self) -> dict[int, dict[str, Any]]:
        """By rank, all the config that was passed to init()."""
        return self._configured[1]

    @cached_property
    def files(self) -> dict[str, tuple[Log, Saved]]:
        """The saved files, by path."""
        return {path: file for attempt in self._in_order for path, file in attempt.files.items()}

    def may_hand_over(self, rank: int) -> bool:
        """Whether a key that this rank logs may be a higher one's at other steps.

        A script that logs on its last rank has another do that after a change of world size.
        """
        return rank > 0 and len({a.started.world_size for a in self.trainings if a.started}) > 1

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

        def renamed(objective: Objective | None) -> Objective | None:
            return objective and replace(objective, key=self.key_names.of(objective.key).text)

        self.objective = renamed(self.objective)
        self.objectives = {log: renamed(then) for log, then in self.objectives.items()}

    @cached_property
    def _configured(self) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
        config: dict[str, Any] = {}
        given: dict[int, dict[str, Any]] = {}
        last_given: dict[int, bytes] = {}  # encoded, since 1 == 1.0 and NaN != NaN
        for attempt in self._in_order:
            rank = attempt.log.rank
            for event in (e for e in attempt.in_force.values() if isinstance(e, Configured)):
                if not event.initial:
                    config = merged(config, event.values)
                elif (encoded := events.encode(event.values)) != last_given.get(rank):
                    config = merged(config, news(given.get(rank, {}), event.values))
                    given[rank], last_given[rank] = (
                        merged(given.get(rank, {}), event.values),
                        encoded,
                    )
        return config, given

    def _apply(self, attempt: Attempt, event: Event) -> None:
        match event:
            case Configured():
                pass  # only when the config is asked for
            case Started():
                self.run_id, self.project = event.run_id, event.project
                self.projects.add(event.project)
            case Corrected():
                self._corrections.append(event)
            case Forked():
                self.forked = event
            case Checkpointed():
                # Higher ranks' events are applied first, those of later jobs too.
                is_from_later = self._objective_set_by > attempt.log.rank and (
                    self._labelled["objective"][0] > event.time
                )
                self.objectives[attempt.log] = None if is_from_later else self.objective
            case Restored() | Rewound():
                for absent in event.absent:
                    own = replace(event, seen=(), absent=())
                    own = replace(own, mark=absent.mark) if isinstance(own, Restored) else own
                    self.in_absence.setdefault(absent.rank, []).append((absent.attempt, own))
            case Described():
                for label in LABELS:
                    # Logs that run side by side have only the clock to order them.
                    then, was_attached = self._labelled.get(label, (0, False))
                    is_stale = (attempt.attached or was_attached) and event.time < then
                    if getattr(event, label) is not None and not is_stale:
                        setattr(self, label, getattr(event, label))
                        self._labelled[label] = event.time, attempt.attached
                        if label == "objective":
                            self._objective_set_by = attempt.log.rank


def _by_log(entries: Iterable[Entry]) -> dict[Log, list[Entry]]:
    groups = groupby(sorted(entries), attrgetter("rank", "attempt"))
    return {Log(*log): list(own) for log, own in groups}


def _extended(attempts: dict[Log, Attempt], added: dict[Log, list[Entry]]) -> dict[Log, Attempt]:
    """Give each attempt its new events. One whose fence has changed starts from its first."""
    new = {log: [(e, events.decode(e.body)) for e in own] for log, own in added.items() if own}
    fences = {}  # a `Started` that is itself fenced still counts for this
    for log in sorted(attempts):
        for _, event in attempts[log].entries[:1] or new.get(log, [])[:1]:
            if isinstance(event, Started) and event.fences:
                fences[Log(log.rank, event.fences.attempt)] = event.fences.seq
    for log, attempt in attempts.items():
        if fences.get(log) != attempt.fence:
            new[log] = [*attempt.entries, *new.get(log, ())]
            attempts[log] = Attempt(log, fences.get(log))
    return attempts | {log: attempts[log].extended(own) for log, own in new.items()}
