"""Writing what a run lacks of its source, as ordinary logs.

Each segment appears whole, and ends with an `Imported` event that says how far it got. A source
that has grown, or whose import was cut short, goes on in the next segment of the same log. So
the outcome does not depend on how many calls it took.
"""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict, replace

from runstore import events
from runstore.errors import InvalidError, StateError, StorageError, counted, storage_errors
from runstore.events import Event, Imported, Media, Metrics, Saved, Started
from runstore.history.format.generations import Generations
from runstore.history.maintenance import compaction
from runstore.history.state import attempts
from runstore.history.state.liveness import this_process
from runstore.history.state.reader import RunReader
from runstore.interchange.imports.placing import STABLE, Place, Progress, place_of
from runstore.interchange.imports.points import Points
from runstore.interchange.imports.report import MALFORMED, Reading
from runstore.interchange.imports.source import (
    UNTIMED,
    Attempt,
    Item,
    Source,
    Value,
    keys_of,
    modified,
    split,
)
from runstore.record.attempt.claim import seen_of
from runstore.storage import fs, layout, run_files
from runstore.storage import root as roots
from runstore.storage.blobs import Blobs
from runstore.storage.log import frames, wal
from runstore.storage.log.segment_builder import SegmentBuilder
from runstore.storage.pins import BlobWriter
from runstore.storage.run_files import Log, RunFiles
from runstore.values import files
from runstore.values.config.plain import news, plain_config
from runstore.values.masking import Mask, api_keys_in
from runstore.values.scalars import MAX_STEP, as_text

_TRIES = 100


class _OvertakenError(Exception):
    """Another writer has taken the segment's name."""


def write(root: Path, source: Source, project: str | None, reading: Reading) -> None:
    """Add to the store what it lacks of `source`, and compact it."""
    report, changed = reading.report, False
    with storage_errors(f"import into {root}"):
        for _ in range(_TRIES):
            place = place_of(root, source, report.keys)
            kind = _DryRunWriter if report.dry_run else _RunWriter
            writer = kind(root, source, place, project, reading)
            try:
                writer.write()
                break
            except _OvertakenError:
                continue
            finally:
                changed |= writer.changed
        else:
            raise StateError(f"cannot import into run {place.run_id!r}: others keep writing to it")
    if not (place.run or place.run_id == source.run_id or source.anonymous):
        reading.note(
            source.path, f"another run has the id {source.run_id!r}, so it is {place.run_id!r}"
        )
    if place.run and project not in (None, place.run.metadata.project):
        reading.note(source.path, f"its run stays in the project {place.run.metadata.project!r}")
    (report.runs if changed else report.unchanged).append(place.run_id)
    if report.dry_run:
        if changed:
            items = (i for a in source.attempts for stream in a.streams.values() for i in stream)
            report.keys[place.run_id] = sorted({key for item in items for key in keys_of(item)})
            report.names[place.run_id] = place.run.metadata.name if place.run else source.name
    elif changed or (place.run and place.run.liveness):
        compaction.compact(root, place.run_id)


class _RunWriter:
    """One try at writing what a run lacks of its source."""

    def __init__(
        self, root: Path, source: Source, place: Place, project: str | None, reading: Reading
    ) -> None:
        self.changed = False
        self._root, self._source, self._place, self._reading = root, source, place, reading
        self._run = run = place.run
        self._project = run.metadata.project if run else project or source.project or "default"
        folder = layout.run_folder(root, place.run_id)
        self._files = run.files if run else RunFiles(folder, Generations.of(folder).pointer.top + 1)
        self._blob_writer = BlobWriter(
            Blobs(root, "values"), run_files.new_copy_pin(folder, "values")
        )
        self._has_folder = run is not None
        self._unread: list[str] = []
        self._mask = Mask.of([*api_keys_in([plain_config(a.config) for a in source.attempts])])

    def write(self) -> None:
        """Write each attempt, and report the values that could not be read."""
        try:
            for attempt in self._source.attempts:
                self._write_attempt(attempt)
        finally:
            self._blob_writer.release()
        if self._unread:
            lost = f"{counted(len(self._unread), 'value')} could not be read"
            self._reading.fail(self._source.path, f"{lost}, first {self._unread[0]}")

    def _write_attempt(self, attempt: Attempt) -> None:
        run, log = self._run, self._place.logs[attempt.name]
        had = (run.metadata.attempts.get(log) if run else None) or attempts.Attempt(log)
        segments = _Segments(self._files, log, run.cursors[log].seq if run and had.started else 0)
        end = attempt.ending.time if attempt.ending else attempt.began
        if not had.started:
            segments.add(self._started(attempt.began, log))
        for event in self._settings(attempt, had):
            segments.add(event)
        taken = self._rewind_if_outdated(segments, attempt, end)
        for name, items in attempt.streams.items():
            progress = self._place.progress.setdefault(name, Progress())
            for item in split(items, progress.count)[1]:
                self._add(segments, item, end)
                progress.add(item)
                taken[name] = progress
                if segments.size >= wal.SEGMENT_BYTES:
                    self._publish(segments, attempt, taken)
                    taken = {}
        for name, path in attempt.files.items():
            with self._reading.trying(path):
                if saved := self._saved(as_text(name), path, had):
                    segments.add(replace(saved, time=end))
        if attempt.ending and (segments.size or segments.published or not _same(attempt, had)):
            segments.add(attempt.ending)
        if segments.size:
            self._publish(segments, attempt, taken)

    def _rewind_if_outdated(
        self, segments: "_Segments", attempt: Attempt, end: int
    ) -> dict[str, Progress]:
        """If a stream has changed, supersede all, since they may share keys. Returns them reset."""
        if not any(progress.outdated for progress in self._place.progress.values()):
            return {}
        keys = {key for items in attempt.streams.values() for i in items for key in keys_of(i)}
        # The run may have the keys of files that were not given this time.
        is_one_file = self._source.path.is_file()
        segments.add(events.Rewound(end, -MAX_STEP, None if is_one_file else tuple(sorted(keys))))
        self._place.progress = {name: Progress() for name in attempt.streams}
        return dict(self._place.progress)

    def _started(self, time: int, log: Log) -> Started:
        return Started(
            time,
            self._place.run_id,
            self._project,
            token=os.urandom(8).hex(),
            process=replace(this_process(), host="", start_time=-1),  # dead, and so never "running"
            world_size=None if log.rank else 1,
            seen=seen_of(self._run, log.rank) if self._run else (),
        )

    def _settings(self, attempt: Attempt, had: attempts.Attempt) -> list[Event]:
        """The labels and config that the log lacks. Their time is older than any later edit's."""
        labels = {name: v for name, v in asdict(attempt.labels).items() if v and name != "time"}
        if attempt is self._source.attempts[0] and not (self._run and self._run.metadata.trainings):
            labels.setdefault("name", self._source.name and as_text(self._source.name))
        labels = self._mask.config(labels)
        known: dict[str, object] = {}
        for _, event in had.control_events:
            if isinstance(event, events.Described):
                known |= {name: v for name, v in asdict(event).items() if v is not None}
        lacking: list[Event] = []
        if labels := {name: v for name, v in labels.items() if v != known.get(name)}:
            lacking.append(events.Described(attempt.began, **labels))
        if config := news(had.config, self._mask.config(plain_config(attempt.config))):
            lacking.append(events.Configured(attempt.began, config))
        return lacking

    def _add(self, segments: "_Segments", item: Item, end: int) -> None:
        if isinstance(item, Points):
            segments.add_points(item)
        elif event := self._media(item) if isinstance(item, Value) else item:
            if self._mask.secrets and isinstance(event, events.Console | events.Text):
                event = replace(event, text=self._mask.text(event.text))
            segments.add(replace(event, time=end) if event.time == UNTIMED else event)

    def _media(self, value: Value) -> Media | None:
        self._make_folder()
        try:
            media = Media(value.time, value.step, value.key, *value.store(self._blob_writer))
            if len(events.encode(media)) > frames.MAX_BODY:
                raise InvalidError(f"it is over the limit of {frames.MAX_BODY} bytes")
            return media
        except StorageError:
            raise
        except (OSError, SyntaxError, *MALFORMED) as error:  # PIL raises SyntaxError for a bad PNG
            self._unread.append(f"{value.key!r} at step {value.step}: {error}")
            return None

    def _saved(self, name: str, path: Path, had: attempts.Attempt) -> Saved | None:
        last = _last_saved(name, had)
        if last and last.bytes == path.stat().st_size and modified(path) <= last.time:
            return None
        self._make_folder()
        # Compare the blobs, since weights that are saved again keep their size.
        saved = files.store(name, path, self._blob_writer)
        return None if last and last.blobs == saved.blobs else saved

    def _make_folder(self) -> None:
        if not self._has_folder:
            roots.create(self._root)
            fs.make_folder(self._files.folder.parent)
            fs.make_folder(self._files.folder)
            layout.check_spelling(self._root, self._place.run_id)
            self._has_folder = True

    def _publish(self, segments: "_Segments", attempt: Attempt, taken: dict[str, Progress]) -> None:
        self._make_folder()
        self._blob_writer.sync()
        path, points = as_text(str(self._source.path)), segments.points
        reached = {name: progress.fingerprint for name, progress in taken.items()}
        for name, progress in taken.items():
            if name in attempt.stable and progress.count >= attempt.stable[name]:
                stable = Progress.over(attempt.streams[name], attempt.stable[name])
                reached[name + STABLE] = stable.fingerprint
        segments.add(Imported(segments.time, self._source.origin, path, attempt.name, reached))
        commit = self._run.commit.number if self._run else 0
        segments.publish(lambda: self._files.list().commit == commit or self._counts(segments))
        self._reading.report.points += points
        self.changed = True

    def _counts(self, segments: "_Segments") -> bool:
        """Whether the segment just published is in the run, as readers see it."""
        run = RunReader(self._root, self._place.run_id, control_only=True).read()
        had = run.metadata.attempts.get(segments.log) if run and run.files == self._files else None
        return had is not None and all(pair in had.control_events for pair in segments.own_events)


class _DryRunWriter(_RunWriter):
    """Counts what a run lacks of its source, and writes nothing."""

    def _media(self, value: Value) -> Media:
        return Media(value.time, value.step, value.key, "", {})

    def _saved(self, name: str, path: Path, had: attempts.Attempt) -> Saved | None:
        last = _last_saved(name, had)
        return None if last and last.bytes == path.stat().st_size else Saved(0, name, 0, ())

    def _publish(self, segments: "_Segments", attempt: Attempt, taken: dict[str, Progress]) -> None:
        self._reading.report.points += segments.points
        self.changed = True
        segments.start_next()


def _last_saved(name: str, had: attempts.Attempt) -> Saved | None:
    earlier = [e for _, e in had.control_events if isinstance(e, Saved) and e.path == name]
    return earlier[-1] if earlier else None


def _same(attempt: Attempt, had: attempts.Attempt) -> bool:
    """Whether the log ends as the attempt does. Not by the time, which may be a copied file's."""
    endings = [ended and replace(ended, time=0) for ended in (attempt.ending, had.ended)]
    return endings[0] == endings[1]


class _Segments:
    """The next segment of one log, while it is put together."""

    def __init__(self, files: RunFiles, log: Log, seq: int) -> None:
        self.log, self.published = log, False
        self.time = self.points = 0
        self.own_events: list[tuple[int, Event]] = []  # which tell it from another import's
        self._segment = SegmentBuilder(files, log, seq)

    @property
    def size(self) -> int:
        """The bytes that are not published yet."""
        return len(self._segment.data)

    def add(self, event: Event) -> None:
        """Add an event to the segment."""
        if isinstance(event, Metrics):
            self.points += len(event.keys)
        elif hasattr(event, "key"):
            self.points += hasattr(event, "step")
        elif isinstance(event, Started | Imported):
            self.own_events.append((self._segment.next_seq, event))
        is_control = not (isinstance(event, Metrics) or hasattr(event, "key"))
        self._segment.add(events.encode(event), twice=is_control)
        self.time = event.time

    def add_points(self, points: Points) -> None:
        segment = self._segment
        segment.add_frames(points.framed(segment.salt, segment.next_seq), len(points.rows))
        self.points += len(points.rows)
        self.time = points.time

    def publish(self, counts: Callable[[], bool]) -> None:
        """Publish the segment and start the next, or raise if another writer won."""
        if not self._segment.publish(counts):
            raise _OvertakenError
        self.start_next()

    def start_next(self) -> None:
        """Go on to the next segment."""
        self._segment, self.published = self._segment.successor(), True
        self.own_events, self.points = [], 0
