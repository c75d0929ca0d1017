"""The reference index: which runs may need which blobs of checkpoints, so that few are read.

A writer leaves a change flag when it begins to pin. A collector reads the runs that have a flag,
and takes the index's word for what the others cannot need. schemas/blobs.md has the argument.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from runstore import progress
from runstore.errors import DamageError, StorageError, warn
from runstore.history.maintenance.reachability import (
    Reachability,
    found_in,
    prefixes_of,
)
from runstore.naming import is_id
from runstore.printing import notify
from runstore.storage import fs, host, layout, regular, root, stamps, trash
from runstore.storage.blobs import Blobs, digest_of
from runstore.storage.layout import IndexNames

FORMAT = 2  # the writers of the first release leave no change flags
MIN_RUNS = 100  # in a store with fewer, a collector reads them all
# The index is written anew once that would spare the next collector this many runs, or flags.
STALE_RUNS = 3
STALE_FLAGS = 32

_TRIES = 5
_STORED = np.dtype("<u8")
_HASH = 64  # bytes


class UnfinishedError(StorageError):
    """More runs are new to the index than one look may read. The next look goes on from there."""


class _Index(msgspec.Struct):
    """The content of an index's file."""

    needs: dict[str, bytes] = {}  # by run: the prefixes of all that it needed when it was read
    unsettled: set[str] = set()  # runs that may need more than that
    damaged: set[str] = set()  # runs that cannot need more, but have an unreadable manifest

    def encoded(self) -> bytes:
        """Return the file's bytes, which start with the hash of the rest."""
        body = msgspec.msgpack.encode(self)
        return digest_of(body).encode() + body

    @classmethod
    def decoded(cls, data: bytes) -> "_Index | None":
        """Return the index in a file's bytes, or None if they are damaged."""
        if digest_of(body := memoryview(data)[_HASH:]).encode() == data[:_HASH]:
            with suppress(msgspec.DecodeError):
                index = msgspec.msgpack.decode(body, type=cls)
                is_whole = not any(len(own) % _STORED.itemsize for own in index.needs.values())
                if is_whole and all(map(is_id, {*index.needs, *index.unsettled, *index.damaged})):
                    return index
        return None

    def merge(self, other: "_Index") -> None:
        """Take in another index. A run on which they differ has to be read."""
        self.unsettled |= {run_id for run_id, _ in self.needs.items() ^ other.needs.items()}
        self.unsettled |= other.unsettled
        self.damaged |= other.damaged

    def users_of(self, digests: set[str]) -> list[str]:
        """List the runs that have some of these blobs, those with the most first."""
        run_ids, listed = list(self.needs), np.frombuffer(b"".join(self.needs.values()), _STORED)
        ends = np.cumsum([len(own) // _STORED.itemsize for own in self.needs.values()])
        places = np.flatnonzero(np.isin(listed, prefixes_of(digests)))
        counts = Counter(np.searchsorted(ends, places, side="right").tolist())
        return [run_ids[number] for number, _ in counts.most_common()]

    def listed_for(self, run_id: str, digests: set[str]) -> set[str]:
        """Return those of the digests that a run has."""
        return found_in([np.frombuffer(self.needs.get(run_id, b""), _STORED)], digests)

    def forget(self, run_id: str) -> None:
        """Take a run out, so that a folder of its name counts as new."""
        self.needs.pop(run_id, None)
        self.unsettled.discard(run_id)
        self.damaged.discard(run_id)


class IndexFolder:
    """Where the index lies, and how it reaches its store. A subclass reaches one elsewhere."""

    def __init__(self, store: Path, say: Callable[[str], None] = notify) -> None:
        self._root, self._path, self._say = store, layout.references(store), say

    def names(self) -> set[str]:
        """List the files."""
        return set(layout.names_in(self._path))

    def read(self, name: str) -> bytes | None:
        """Return the content of a file, or None if it is gone or private."""
        with suppress(FileNotFoundError, PermissionError, DamageError):
            return regular.read(self._path / name)
        return None

    def write(self, name: str, data: bytes) -> None:
        """Write a file durably."""
        fs.publish(self._path / name, [data])

    def remove(self, names: Collection[str]) -> None:
        """Remove files durably."""
        for name in names:
            fs.remove(self._path / name)
        fs.sync_folder(self._path)

    def create(self) -> None:
        """Give the store the format that an index needs, and have writers leave change flags."""
        root.upgrade(self._root, FORMAT, self._say)
        fs.make_folder(self._path)

    def run_ids(self) -> list[str]:
        """List the store's runs."""
        return layout.run_ids(self._root)

    def version_of_runs(self) -> object:
        """Return something that is equal only while `run_ids` gives the same."""
        self.refresh(None)
        return stamps.settled(stamps.at(self._root / layout.RUNS)) or object()

    def refresh(self, run_ids: Collection[str] | None) -> None:
        """Make sure that what is read next of these runs, or of all, is not from a cache."""
        with suppress(FileNotFoundError):
            host.refresh(self._root / layout.RUNS)

    def stored(self) -> Iterable[str]:
        """List the digests of all blobs of checkpoints."""
        blobs = Blobs(self._root, "state")
        before = blobs.in_trash().values()
        in_place = [entry.name for entry in trash.stored_files(blobs)]
        return [*before, *filter(layout.is_digest, in_place), *blobs.in_trash().values()]


class ReferenceIndex:
    """Finds which blobs of checkpoints are needed. It makes the index, and keeps it up to date."""

    def __init__(
        self,
        folder: IndexFolder,
        reachability: Reachability,
        warn: Callable[[str], None] = warn,
        limit: int | None = None,
    ) -> None:
        """One look reads at most `limit` runs that are new to the index."""
        self._folder, self._reachability = folder, reachability
        self._warn, self._limit = warn, limit
        self._lock = threading.Lock()  # the threads of a push share it
        self._warned: set[str] = set()
        self._unreadable: set[IndexNames] = set()
        self._listed: tuple[object, set[str]] = object(), set()  # a version, and its run ids
        self._start_from(_Index(), set())

    def among(self, digests: set[str]) -> set[str]:
        """Return the digests that are needed. Raises if a run that may need any is unreadable."""
        with self._lock:
            return self._among(digests)

    def rebuild(self, shown: bool) -> None:
        """Make the index anew from every run, if the store has one or is large enough."""
        if self._begin(always=bool(self._folder.names())):
            self._read_unsettled(shown)
            self._publish()

    def _among(self, digests: set[str]) -> set[str]:
        if not (self._take_in_flags() or self._begin()):
            self._folder.refresh(None)
            return self._reachability.among(digests)
        try:
            return self._needed(digests, self._read_unsettled())
        finally:
            if len(self._stale) >= STALE_RUNS or len(self._flags) >= STALE_FLAGS:
                with suppress(OSError):  # a full disk must not stop the freeing
                    self._publish()

    def _start_from(self, index: _Index, sources: set[IndexNames]) -> None:
        self._index, self._sources = index, sources  # it counts while one of the sources does
        self._flags: set[str] = set()  # the change flags that it has taken in
        self._stale: set[str] = set()  # runs that the stored index would have others read in vain

    def _begin(self, always: bool = False) -> bool:
        """Start an index in which every run is unsettled. False if the store does without."""
        if not always and len(self._folder.run_ids()) < MIN_RUNS:
            return False
        try:
            self._folder.create()
            self._folder.write((own := IndexNames.new()).flag, b"")
        except OSError:  # as on a full disk
            return False
        flags = layout.change_flags(self._folder.names())
        run_ids = self._run_ids(anew=True)
        self._start_from(_Index(unsettled={*run_ids, *flags.values()}), {own})
        self._flags = set(flags)
        return True

    def _run_ids(self, anew: bool = False) -> set[str]:
        if (version := self._folder.version_of_runs()) != self._listed[0] or anew:
            self._listed = version, set(self._folder.run_ids())
        return self._listed[1]

    def _take_in_flags(self) -> bool:
        """Mark the runs that have a new change flag as unsettled. False if no index counts."""
        for _ in range(_TRIES):
            if not (listed := self._folder.names()):
                break
            # Flags go only after the indexes that lack them. So this listing comes second.
            names = self._folder.names()
            if any(source.flag in names for source in self._sources) or self._load(names):
                flags = layout.change_flags(listed - self._flags)
                self._index.unsettled.update(flags.values())
                self._flags.update(flags)
                return True
            if names == listed and not _counting(names) - self._unreadable:
                break
        return False

    def _load(self, names: set[str]) -> bool:
        """Read the index that counts. There are several while one replaces another."""
        found: dict[IndexNames, _Index] = {}
        for source in sorted(_counting(names) - self._unreadable):
            if index := _Index.decoded(self._folder.read(source.file) or b""):
                found[source] = index
            else:
                self._unreadable.add(source)
        if found:
            first, *others = found.values()
            for other in others:
                first.merge(other)
            self._start_from(first, set(found))
        return bool(found)

    def _read_unsettled(self, shown: bool = False) -> set[str]:
        """Read the runs of which the index cannot tell what they need, and return their ids."""
        index = self._index
        index.unsettled |= self._run_ids() - index.needs.keys()  # another tool leaves no flag
        later = set(sorted(index.unsettled - index.needs.keys())[self._limit or sys.maxsize :])
        run_ids = sorted((index.unsettled | index.damaged) - later)
        self._folder.refresh(run_ids)
        for run_id in progress.each("Indexing what runs need", run_ids, shown):
            self._read(run_id)
        if later:
            raise UnfinishedError(f"{len(later)} runs are yet to be indexed")
        return set(run_ids)

    def _read(self, run_id: str) -> None:
        index, needs = self._index, self._reachability.of_run(run_id)
        if not needs.has_files:  # it was removed by hand, and may be copied back
            self._stale.update({run_id} & index.needs.keys())
            index.forget(run_id)
            return
        prefixes, was_unsettled = needs.prefixes, run_id in index.unsettled
        if needs.damage:
            if needs.may_grow:
                index.unsettled.add(run_id)
                raise needs.damage
            self._say_what_stays(run_id, needs.damage)
            if not was_unsettled:
                return
            # Whatever that manifest lists was stored by now.
            prefixes = np.union1d(prefixes, prefixes_of(self._folder.stored()))
        listed = prefixes.astype(_STORED).tobytes()
        if not needs.may_grow and (was_unsettled or listed != index.needs.get(run_id)):
            self._stale.add(run_id)
        index.needs[run_id] = listed
        (index.unsettled.add if needs.may_grow else index.unsettled.discard)(run_id)
        (index.damaged.add if needs.damage else index.damaged.discard)(run_id)

    def _needed(self, digests: set[str], fresh: set[str]) -> set[str]:
        """Ask the runs that had a blob whether they still need it, until one does."""
        rest = set(digests)
        for run_id in sorted(self._index.users_of(digests), key=lambda run_id: run_id not in fresh):
            if not rest:
                break
            if run_id not in fresh and self._index.listed_for(run_id, rest):
                self._folder.refresh([run_id])
                try:
                    self._read(run_id)
                except DamageError as error:  # the index has all that it needed before this look
                    self._say_what_stays(run_id, error)
            rest -= self._index.listed_for(run_id, rest)
        # Last, since the pins of aliases lie with the runs.
        return (digests - rest) | found_in([self._reachability.of_store_log()], rest)

    def _say_what_stays(self, run_id: str, error: DamageError) -> None:
        if run_id not in self._warned:
            self._warned.add(run_id)
            self._warn(f"the old checkpoints that run {run_id!r} may need are not freed: {error}")

    def _publish(self) -> None:
        """Store the index, and remove the change flags that it has taken in."""
        folder, own, is_stored = self._folder, IndexNames.new(), False
        folder.write(own.flag, b"")
        try:
            sources, before = self._sources, folder.names()
            # Another collector may be about to remove flags, and have missed ours.
            if self._take_in_flags() and self._sources == sources:
                folder.write(own.file, self._index.encoded())
                names = folder.names()
                # Two that are written at once give way, or each would remove the other.
                is_stored = _counting(names) - _counting(before) == {own}
        finally:
            if not is_stored:
                folder.remove(own)
        if is_stored:
            others, flags = IndexNames.among(names) - {own}, self._flags
            self._start_from(self._index, {own})
            folder.remove([other.flag for other in others])
            folder.remove([*(other.file for other in others), *flags])


def _counting(names: set[str]) -> set[IndexNames]:
    return {index for index in IndexNames.among(names) if names.issuperset(index)}
