"""Which blobs a store needs: those that a pin or an event names, deleted runs' included."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runstore import events, progress
from runstore.errors import DamageError, decoding, storage_errors
from runstore.history.fate import Generations
from runstore.history.liveness import Pulse
from runstore.history.reader import RunReader
from runstore.history.snapshot import GIVE_UP, Snapshot
from runstore.storage import fs, layout
from runstore.storage.blobs import Blobs
from runstore.storage.holds import pinned_in
from runstore.values.manifest import blobs_of

# The first 64 bits of digests. Two that collide only keep a blob for longer.
_Marks = NDArray[np.uint64]
_DIGEST = re.compile(r"[0-9a-f]{64}")


class References:
    """Looks at every run each time, but reads only what has changed."""

    def __init__(
        self, blobs: Blobs, without: Collection[tuple[str, int]] = (), shown: bool = False
    ) -> None:
        """`without` names runs and generations to leave out, as if they were purged."""
        self._blobs, self._without, self._shown = blobs, without, shown
        self._idle: dict[str, tuple[int, _Marks]] = {}  # with the hash of the folder's names
        self._readers: dict[tuple[str, int], RunReader] = {}  # of runs that are being written
        self._manifests: dict[str, _Marks] = {}  # of those runs
        self._earlier: dict[str, _Marks] = {}

    def among(self, digests: set[str]) -> set[str]:
        """Raises if some run cannot be read, since it might need any of them."""
        self._earlier, self._manifests = self._manifests, {}
        marks = []
        run_ids = layout.run_ids(self._blobs.root)
        for run_id in progress.each("Finding what runs need", run_ids, self._shown):
            with decoding(f"run {run_id!r}"), storage_errors(f"read run {run_id!r}"):
                marks.append(self._of_run(run_id))
        ordered = list(digests)
        found = np.isin(_marks(ordered), _joined(marks))
        return {digest for digest, needed in zip(ordered, found, strict=True) if needed}

    def _of_run(self, run_id: str) -> _Marks:
        first = layout.Contents.of(layout.run_folder(self._blobs.root, run_id))
        names = hash(first.names)
        if (known := self._idle.get(run_id)) and known[0] == names:
            return known[1]
        # A copy's pins come before the listing that counts: it removes them after its history.
        copies = [pin for pin in first.copy_pins(self._blobs.area) if fs.age_of(pin) < GIVE_UP]
        pieces, idle = [_marks(pinned_in(pin)) for pin in copies], not copies
        found = Generations.of(first.folder)
        if found.fate.purged:
            fs.sync_folder(found.contents.folder)  # the purge may be another's, and not durable yet
        for generation in found.contents.generations:
            name = run_id, generation
            if generation in found.fate.purged or name in self._without:
                continue
            # The pins come first: a writer removes one only after it has written the event.
            pins = [
                (log, pinned_in(found.contents.folder / pin))
                for pin, (log, area) in found.contents.listing(generation).pins.items()
                if area == self._blobs.area
            ]
            reader = self._readers.pop(name, None) or RunReader(
                self._blobs.root, run_id, generation, steering_only=self._blobs.area == "state"
            )
            if not (run := reader.read()):
                continue
            # Or else a power cut could bring back a checkpoint that we took for replaced.
            run.sync_logs()
            open_logs = {log for log in run.pulses if not run.is_over(log)}
            if any(pulse is not Pulse.DEAD for pulse in run.pulses.values()):
                idle = False
                if self._blobs.area == "state":
                    self._readers[name] = reader
            if run.files.omitted(self._blobs.area).name in found.contents.names:
                idle = False  # a manifest may yet arrive, with no change of the names here
            pieces += [_marks(pinned) for log, pinned in pins if log in open_logs]
            pieces += self._named_in(run, remember=bool(open_logs))
        marks = np.unique(_joined(pieces))
        if idle and layout.Contents.of(first.folder) == found.contents == first:
            self._idle[run_id] = names, marks
        return marks

    def _named_in(self, run: Snapshot, remember: bool) -> Iterator[_Marks]:
        # What a later version wrote may name blobs, and any of them may be a manifest.
        unknown = [events.body_to_json(entry.body) for entry in run.journal.unknown]
        manifests = [digest for payload in unknown for digest in _DIGEST.findall(payload)]
        if self._blobs.area == "state":
            manifests += (part.event.state for part in run.assembly.needed)
        else:
            for _, written in run.journal.written:
                if isinstance(written, events.Saved):
                    yield _marks(written.blobs)
                elif isinstance(written, events.Inspected):
                    yield _marks([written.details, *written.source])
            from runstore.values import kinds

            for payload in run.records.payloads():
                event = events.from_json(payload)
                if isinstance(event, events.Media) and event.kind in kinds.WITHOUT_MANIFEST:
                    yield _marks([event.blob] if event.blob else [])
                elif not isinstance(event, events.Text | events.Console | events.System):
                    manifests += _DIGEST.findall(payload)
        for digest in set(manifests):
            marks = self._earlier.get(digest)
            if marks is None:
                with suppress(DamageError):  # then nothing can be loaded through it
                    marks = _marks(blobs_of(self._blobs, digest))
            if marks is not None and remember:
                self._manifests[digest] = marks
            yield _marks([digest]) if marks is None else marks


def _marks(digests: Iterable[str]) -> _Marks:
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def _joined(pieces: list[_Marks]) -> _Marks:
    return np.concatenate([_marks([]), *pieces])


def state_blobs(blobs: Blobs, manifests: Iterable[str]) -> Iterator[str]:
    """The blobs of those manifests that are still there, each manifest after its own."""
    for digest in manifests:
        if blobs.path(digest).exists():
            with suppress(DamageError):
                yield from blobs_of(blobs, digest)


def is_left_out(run: Snapshot, manifest: str) -> bool:
    """Whether a checkpoint's part is not here because the run was copied without it."""
    if not run.files.omitted("state").exists():
        return False
    try:
        run.state.stored(manifest)
    except DamageError:
        return True
    return False


def dead_pins(run: Snapshot, rank: int | None = None) -> list[Path]:
    """They name what the run's attempts were saving when they died."""
    return [
        run.files.folder / name
        for name, (log, _) in run.files.list().pins.items()
        if rank in (None, log.rank) and log in run.cursors
        if log not in run.pulses or run.is_over(log)
    ]
