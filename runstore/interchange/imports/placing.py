"""Which run a source belongs to, and how much of it that run has."""

from collections import Counter
from collections.abc import Container, Iterable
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
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import Item, Shaped, Source, size_of, split
from runstore.storage import layout
from runstore.storage.run_files import Log
from runstore.values.scalars import as_text

STABLE = " (settled)"  # stored after a stream's name, for its records that are sure to stay

_encode = msgspec.msgpack.Encoder(enc_hook=lambda _: None).encode  # the hook gets `Value.store`


class Progress:
    """How much of a stream has been imported. If `outdated`, it must be imported again."""

    def __init__(self, outdated: bool = False) -> None:
        self.count, self.outdated = 0, outdated
        self._hash = blake3()

    @classmethod
    def over(cls, items: list[Item], count: int) -> "Progress":
        """The progress after a stream's first `count` records."""
        progress = cls()
        for item in split(items, count)[0]:
            progress.add(item)
        return progress

    def add(self, item: Item) -> None:
        """Count one more item as imported."""
        self._hash.update(item.rows.tobytes() if isinstance(item, Points) else _encode(item))
        self.count += size_of(item)

    @property
    def fingerprint(self) -> tuple[int, str]:
        """The count and the hash of the records so far, as `Imported` stores them."""
        return self.count, self._hash.hexdigest(8)


@dataclass
class Place:
    """The run that a source goes into, and what it has already. `run` is None if it is new."""

    run_id: str
    run: Snapshot | None
    logs: dict[str, Log]  # by the name of the source's attempt
    progress: dict[str, Progress]  # by stream


def sources_for(root: Path, shaped: Shaped, reading: Reading) -> list[Source]:
    """The sources to write. Files that were imported in another shape go on in that one."""
    if not ((root / layout.MARKER).exists() and (earlier := _by_run(root, shaped.earlier()))):
        return shaped.sources
    present = _by_run(root, shaped.sources)
    if not (others := sorted(earlier.keys() - present.keys())):
        return shaped.sources
    reading.note(
        shaped.sources[0].path,
        "it was imported before in another shape, which stays: only the runs made then are added "
        f"to. For the shape that it has now, run `runstore rm {' '.join(others)}` and import again",
    )
    return list((present | earlier).values())


def place_of(root: Path, source: Source, taken: Container[str] = ()) -> Place:
    """The run that earlier imports made of the source, or else the first id that is free."""
    if (own := _place_by_id(root, source, taken)).run:
        return own
    earlier = (replace(source, origin=origin, run_id=run_id) for origin, run_id in source.aliases)
    return next((place for each in earlier if (place := _place_by_id(root, each)).run), own)


def _by_run(root: Path, sources: Iterable[Source]) -> dict[str, Source]:
    """The sources that have a run in the store, by its id."""
    return {place.run_id: source for source in sources if (place := place_of(root, source)).run}


def _place_by_id(root: Path, source: Source, taken: Container[str] = ()) -> Place:
    free = None
    for number in count(1):
        run_id = source.run_id if number == 1 else f"{source.run_id}-{number}"
        if not layout.run_folder(root, run_id).exists():
            if run_id in taken:
                continue
            break
        if layout.other_spelling(root, run_id):
            continue
        if not (run := RunReader(root, run_id, control_only=True).read()):
            free = free or run_id  # deleted, and yet a later one may be the source's
        elif (progress := _progress(run, source)) is not None:
            return Place(run_id, run, _logs(run, source), progress)
    return Place(free or run_id, None, _logs(None, source), {})


def _imports(run: Snapshot | None) -> list[tuple[Log, Imported]]:
    return [
        (log, event)
        for log, attempt in (run.metadata.attempts.items() if run else ())
        for _, event in attempt.control_events
        if isinstance(event, Imported)
    ]


def _progress(run: Snapshot, source: Source) -> dict[str, Progress] | None:
    """How much of each stream the run has, or None if the run is not the source's."""
    imports = [event for _, event in _imports(run)]
    if not imports or imports[0].origin != source.origin:
        return None
    if source.anonymous:
        return _progress_of_table(imports, source)
    taken = dict(sorted(pair for event in imports for pair in event.taken.items()))  # the highest
    by_stream = {}
    for attempt in source.attempts:
        for name, items in attempt.streams.items():
            if name not in taken:
                continue
            by_stream[name] = progress = Progress.over(items, taken[name][0])
            is_older_copy = progress.count < taken[name][0]
            if progress.fingerprint != taken[name] and not is_older_copy:
                raise InvalidError(
                    f"{name} has changed since run {run.run_id!r} was imported from it: delete "
                    "that run to import it afresh"
                )
    return by_stream


def _progress_of_table(imports: list[Imported], source: Source) -> dict[str, Progress] | None:
    if _has_another_source(imports, source):
        return None
    latest = {name: event.taken for event in imports for name in event.taken}
    streams, by_stream = source.attempts[0].streams, {}
    for name in streams.keys() & latest.keys():
        taken, items = latest[name], streams[name]
        if (progress := Progress.over(items, taken[name][0])).fingerprint != taken[name]:
            stable = taken.get(name + STABLE)
            if not stable or Progress.over(items, stable[0]).fingerprint != stable:
                return None
            progress = Progress(outdated=True)  # as when its last line was cut short
        by_stream[name] = progress
    return by_stream


def _has_another_source(imports: list[Imported], source: Source) -> bool:
    """Whether the run's file is still where it was, so that this one has not been moved here."""
    paths = {event.path for event in imports}
    return as_text(str(source.path)) not in paths and any(Path(p).exists() for p in paths)


def _logs(run: Snapshot | None, source: Source) -> dict[str, Log]:
    logs = {event.part: log for log, event in _imports(run)}
    new = [attempt for attempt in source.attempts if attempt.name not in logs]
    if run and new and run.status == "running":
        raise StateError(f"run {run.run_id!r} is being written: import again when it has ended")
    tops = Counter({r: run.metadata.last_number(r) for r in run.metadata.ranks} if run else {})
    for attempt in new:
        tops[attempt.rank] += 1
        logs[attempt.name] = Log(attempt.rank, tops[attempt.rank])
    return logs
