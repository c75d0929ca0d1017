"""Which run a source belongs to, and how much of it that run has."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import msgspec
from blake3 import blake3

from runstore.errors import InvalidError, StateError
from runstore.events import Imported
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.interchange.imports.points import Points
from runstore.interchange.imports.source import Item, Source, size_of, split
from runstore.storage import layout
from runstore.storage.layout import Log
from runstore.values.scalars import as_text

SETTLED = " (settled)"  # after a stream's name: the mark of the part that is sure to stay

_encode = msgspec.msgpack.Encoder(enc_hook=lambda _: None).encode  # the hook gets `Value.store`


class Progress:
    """How much of a stream has been imported. What the run has of an `outdated` one is void."""

    def __init__(self, outdated: bool = False) -> None:
        self.count, self.outdated = 0, outdated
        self._hash = blake3()

    @classmethod
    def over(cls, items: list[Item], count: int) -> "Progress":
        progress = cls()
        for item in split(items, count)[0]:
            progress.add(item)
        return progress

    def add(self, item: Item) -> None:
        self._hash.update(item.rows.tobytes() if isinstance(item, Points) else _encode(item))
        self.count += size_of(item)

    @property
    def mark(self) -> tuple[int, str]:
        return self.count, self._hash.hexdigest(8)


@dataclass
class Place:
    run_id: str
    run: Snapshot | None
    logs: dict[str, Log]  # by the name of the source's attempt
    progress: dict[str, Progress]  # by stream


def place_of(root: Path, source: Source) -> Place:
    """The run that earlier imports made of the source, or else the first free id."""
    if (own := _place_by_id(root, source)).run:
        return own
    earlier = (replace(source, origin=origin, run_id=run_id) for origin, run_id in source.aliases)
    return next((place for each in earlier if (place := _place_by_id(root, each)).run), own)


def _place_by_id(root: Path, source: Source) -> Place:
    free = None
    for number in count(1):
        run_id = source.run_id if number == 1 else f"{source.run_id}-{number}"
        if not layout.run_folder(root, run_id).exists():
            break
        if layout.other_spelling(root, run_id):
            continue
        if not (run := RunReader(root, run_id, control_only=True).read()):
            free = free or run_id  # deleted, and yet a later one may be ours
        elif (progress := _progress(run, source)) is not None:
            return Place(run_id, run, _logs(run, source), progress)
    return Place(free or run_id, None, _logs(None, source), {})


def _marks(run: Snapshot | None) -> list[tuple[Log, Imported]]:
    return [
        (log, event)
        for log, attempt in (run.metadata.attempts.items() if run else ())
        for _, event in attempt.control_events
        if isinstance(event, Imported)
    ]


def _progress(run: Snapshot, source: Source) -> dict[str, Progress] | None:
    """None if the run is not the source's."""
    marks = [mark for _, mark in _marks(run)]
    if not marks or marks[0].origin != source.origin:
        return None
    if source.anonymous:
        return _progress_of_table(marks, source)
    taken = dict(sorted(pair for mark in marks for pair in mark.taken.items()))  # the highest
    found = {}
    for attempt in source.attempts:
        for name, items in attempt.streams.items():
            if name not in taken:
                continue
            found[name] = progress = Progress.over(items, taken[name][0])
            is_older_copy = progress.count < taken[name][0]
            if progress.mark != taken[name] and not is_older_copy:
                raise InvalidError(
                    f"{name} has changed since run {run.run_id!r} was imported from it: delete "
                    "that run to import it afresh"
                )
    return found


def _progress_of_table(marks: list[Imported], source: Source) -> dict[str, Progress] | None:
    if _has_another_source(marks, source):
        return None
    ((name, items),) = source.attempts[0].streams.items()
    if not (taken := next((mark.taken for mark in reversed(marks) if mark.taken), None)):
        return {}
    if (progress := Progress.over(items, taken[name][0])).mark == taken[name]:
        return {name: progress}
    settled = taken.get(name + SETTLED)
    if settled and Progress.over(items, settled[0]).mark == settled:  # its last line was cut short
        return {name: Progress(outdated=True)}
    return None


def _has_another_source(marks: list[Imported], source: Source) -> bool:
    """Whether the run's file is still where it was, so that this one has not been moved here."""
    paths = {mark.path for mark in marks}
    return as_text(str(source.path)) not in paths and any(Path(p).exists() for p in paths)


def _logs(run: Snapshot | None, source: Source) -> dict[str, Log]:
    logs = {mark.part: log for log, mark in _marks(run)}
    new = [attempt for attempt in source.attempts if attempt.name not in logs]
    if run and new and run.status == "running":
        raise StateError(f"run {run.run_id!r} is being written: import again when it has ended")
    tops = Counter({r: run.metadata.last_number(r) for r in run.metadata.ranks} if run else {})
    for attempt in new:
        tops[attempt.rank] += 1
        logs[attempt.name] = Log(attempt.rank, tops[attempt.rank])
    return logs
