"""What the control events of one log add up to. A log only grows, so each is applied once."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, TypeVar

from runstore.events import (
    Checkpointed,
    Configured,
    Corrected,
    Described,
    Ended,
    Event,
    Forked,
    Inspected,
    Launched,
    Restored,
    Rewound,
    Saved,
    Started,
)
from runstore.history.format.commit import Entry
from runstore.storage.run_files import Log
from runstore.values.config.plain import merged

LABELS = ("name", "group", "notes", "tags", "objective")

Decoded = tuple[Entry, Event | None]  # None for a type of a later version
_Item = TypeVar("_Item")


@dataclass(eq=False)
class Attempt:
    """One opening of a run by one rank, as its control events describe it.

    Snapshots share it, so it never changes once it is made: `extended` gives a new one.
    """

    log: Log
    fence: int | None = None  # the first seq that came too late to count
    started: Started | None = None  # None only if both copies of the event are damaged
    ended: Ended | None = None
    launched: Launched | None = None
    inspected: Inspected | None = None
    config: dict[str, Any] = field(default_factory=dict)  # what this attempt set
    files: dict[str, tuple[Log, Saved]] = field(default_factory=dict)
    leader_seen: int = 0  # the newest attempt of rank 0 that it knew of at a checkpoint
    entries: list[Decoded] = field(default_factory=list)  # those past the fence too
    control_events: list[tuple[int, Event]] = field(default_factory=list)  # with their seqs
    rewinds: list[tuple[int, Restored | Rewound]] = field(default_factory=list)
    # By seq, the events that `RunMetadata` applies: not those that a later one has overwritten.
    in_force: dict[int, Event] = field(default_factory=dict)
    _overwritable: dict[Hashable, int] = field(default_factory=dict)  # seqs, by what they set
    _updated: dict[str, Any] = field(default_factory=dict)  # the config, without what init() gave
    _collected: dict[object, tuple[int, list[Any]]] = field(default_factory=dict)

    @property
    def attached(self) -> bool:
        """Whether it only adds records beside the training."""
        return self.started is not None and self.started.attached

    @property
    def queued(self) -> bool:
        """Whether it only prepared the run for a job that starts later."""
        return self.started is not None and self.started.queued

    def extended(self, entries: Iterable[Decoded]) -> "Attempt":
        """Return the attempt as it is after its next events."""
        new = Attempt(self.log, self.fence)
        for name, value in vars(self).items() if self.entries else ():
            setattr(new, name, value.copy() if isinstance(value, list | dict) else value)
        for decoded in entries:
            new.entries.append(decoded)
            entry, event = decoded
            if event and (self.fence is None or entry.seq < self.fence):
                new.control_events.append((entry.seq, event))
                new._apply(entry.seq, event)
        return new

    def goes_on_from(self, earlier: "Attempt") -> bool:
        """Whether it was made by extending `earlier`."""
        count = len(earlier.entries)
        return self.fence == earlier.fence and (
            not count
            or (count <= len(self.entries) and self.entries[count - 1] is earlier.entries[-1])
        )

    def since(self, seq: int) -> list[tuple[int, Event]]:
        """List its control events from this seq on."""
        return self.control_events[bisect_left(self.control_events, seq, key=itemgetter(0)) :]

    def is_overwritten(self, seq: int, event: Event | None) -> bool:
        """Whether an event set config entries or labels, all of which a later one has set again."""
        counts = self.fence is None or seq < self.fence
        return isinstance(event, Configured | Described) and counts and seq not in self.in_force

    def collect(self, items_in: Callable[[Entry, Event | None], Iterable[_Item]]) -> list[_Item]:
        """List what a function yields for its entries. It sees each once, as the log grows."""
        count, items = self._collected.get(items_in, (0, []))
        items = [*items, *(item for each in self.entries[count:] for item in items_in(*each))]
        self._collected[items_in] = len(self.entries), items
        return items

    def _apply(self, seq: int, event: Event) -> None:
        match event:
            case Checkpointed():
                self.leader_seen = max([self.leader_seen, *event.beside[:1]])
                self._overwrite(Checkpointed, seq, event)
            case Configured():
                self.config = merged(self.config, event.values)
                is_repeat = not event.initial and _only_replaces(self._updated, event.values)
                self._updated = {} if event.initial else merged(self._updated, event.values)
                if is_repeat:
                    self._overwrite((Configured, _shape(event.values)), seq, event)
                else:  # it decides the order of the keys, so it counts for good
                    self.in_force[seq] = event
            case Described(objective=None):
                labels = tuple(label for label in LABELS if getattr(event, label) is not None)
                before = self.in_force.get(self._overwritable.get(labels, -1))
                if before and before.time > event.time:  # the clock may decide between labels
                    del self._overwritable[labels]
                self._overwrite(labels, seq, event)
            case Described() | Corrected() | Forked():
                self.in_force[seq] = event
            case Restored() | Rewound():
                self.rewinds.append((seq, event))
                if event.absent:
                    self.in_force[seq] = event
            case Started():
                self.started = self.in_force[seq] = event
            case Ended():
                self.ended = event
            case Launched():
                self.launched = event
            case Inspected():
                self.inspected = event
            case Saved():
                self.files[event.path] = self.log, event

    def _overwrite(self, what: Hashable, seq: int, event: Event) -> None:
        self.in_force.pop(self._overwritable.get(what, -1), None)
        self._overwritable[what], self.in_force[seq] = seq, event


def _only_replaces(config: dict[str, Any], values: dict[str, Any]) -> bool:
    """Whether merging `values` in adds no key, and neither makes nor unmakes a nested dict."""
    return all(
        key in config
        and isinstance(config[key], dict) == isinstance(value, dict)
        and (not isinstance(value, dict) or _only_replaces(config[key], value))
        for key, value in values.items()
    )


def _shape(values: dict[str, Any]) -> Hashable:
    return frozenset((k, _shape(v) if isinstance(v, dict) else None) for k, v in values.items())
