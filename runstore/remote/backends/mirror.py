"""A bucket's runs in a local folder, where they are read as any store's are.

Files are added in the order in which a store gains them, so a reader may look at any moment.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from runstore import naming
from runstore.errors import DamageError, StorageError, storage_errors
from runstore.history.format import commit as commits
from runstore.remote.backends.backend import Backend, Fetched
from runstore.storage import fs, layout, run_files, workers
from runstore.storage.run_files import Contents, Listing

PAGE = 1000  # keys; a longer listing is not of one moment

_TAGS = ".tags"  # in a run's folder: which version of each file it has
_BATCH = 24  # files in memory
_TRIES = 20

_Tags = dict[str, str]
WantsPart = Callable[[commits.Part], bool]


class _GoneError(Exception):
    """A file was listed and has been removed since, so there is a newer one."""


class Mirror:
    """Keeps the run folders under `root` equal to those of a bucket."""

    def __init__(self, backend: Backend, root: Path, *, parts: WantsPart) -> None:
        """A part that `parts` refuses is mirrored as an empty file: its name is evidence."""
        self._backend, self._root, self._wants = backend, root, parts
        self._current: dict[str, _Tags] = {}

    def list(self) -> dict[str, _Tags]:
        """List the files of every run in the bucket, with their tags."""
        runs: dict[str, _Tags] = {}
        for key, listed in self._backend.list(layout.RUNS).items():
            run_id, _, name = key.partition("/")
            if naming.is_id(run_id) and run_files.is_of_a_copy(name):
                runs.setdefault(run_id, {})[name] = listed.tag
        return runs

    def refresh(self, run_ids: Collection[str] | None = None) -> None:
        """Bring these runs up to date, or all of them."""
        with storage_errors(f"copy {self._backend.name} to {self._root}"):
            if run_ids is not None:
                workers.each(self._refresh, run_ids, alone=len(run_ids) < 2)
                return
            runs = self.list()
            one_page = sum(map(len, runs.values())) < PAGE
            changed = [
                run_id
                for run_id in {*runs, *layout.run_ids(self._root)}
                if not self._is_current(run_id, runs.get(run_id, {}))
            ]
            workers.each(lambda i: self._refresh(i, runs.get(i) if one_page else None), changed)

    def _is_current(self, run_id: str, wanted: _Tags) -> bool:
        folder = layout.run_folder(self._root, run_id)
        if self._current.get(run_id) == wanted and folder.is_dir():
            return True
        return bool(wanted) and _tags_in(folder) == wanted

    def _refresh(self, run_id: str, listed: _Tags | None = None) -> None:
        for _ in range(_TRIES):
            wanted, listed = listed or self._listed(run_id), None
            with suppress(_GoneError):
                if not self._is_current(run_id, wanted):
                    self._update(layout.run_folder(self._root, run_id), wanted)
                self._current[run_id] = wanted
                return
        raise StorageError(f"cannot read run {run_id!r} in {self._backend.name}: it keeps changing")

    def _listed(self, run_id: str) -> _Tags:
        """List one run. Two pages could miss both a new commit and the segments it replaces."""
        earlier: set[str] | None = None  # so repeat a long listing until no file has gone
        while True:
            files = self._backend.list(f"{layout.RUNS}/{run_id}")
            if len(files) < PAGE or (earlier is not None and earlier <= files.keys()):
                return {name: f.tag for name, f in files.items() if run_files.is_of_a_copy(name)}
            earlier = set(files)

    def _update(self, folder: Path, wanted: _Tags) -> None:
        if not wanted:
            if not layout.other_spelling(self._root, folder.name):
                fs.remove_tree(folder)
            return
        fs.make_folders_unsynced(folder)
        layout.check_spelling(self._root, folder.name)
        have, contents = _tags_in(folder), Contents(folder, frozenset(wanted))
        stale = {name for name, tag in wanted.items() if have.get(name) != tag}
        listings = [contents.listing(generation) for generation in contents.generations]
        for listing in listings:
            if listing.commit:
                self._update_archive(listing, stale)
        segments = [
            listing.files.segment(log, first)
            for listing in listings
            for log, firsts in listing.segments.items()
            for first in firsts
        ]
        history = {name for name in stale if name.endswith((".commit", ".parquet"))}
        others = sorted(stale - history - {path.name for path in segments})
        self._fetch([*(s for s in segments if s.name in stale), *(folder / n for n in others)])
        for name in history:
            if name.endswith(".parquet") and not (folder / name).exists():
                fs.close(fs.create(folder / name))
        # The .arriving files go last, or their parts would seem to have lost their commit.
        unwanted = filter(run_files.is_of_a_copy, Contents.of(folder).names - wanted.keys())
        for name in sorted(unwanted, key=lambda name: name.endswith(".arriving")):
            fs.remove(folder / name)
        fs.place(folder / _TAGS, [msgspec.json.encode(wanted)])

    def _update_archive(self, listing: Listing, stale: set[str]) -> None:
        """Fetch the commit in force, and show it only after the parts that it names."""
        files, path = listing.files, listing.files.commit(listing.commit)
        staged = path
        if path.name in stale or not path.exists():
            staged = path.with_name(f".new-{path.name}")
            fs.place(staged, [self._get(path).data])
        with suppress(DamageError):  # whoever reads the run will be told
            named = filter(self._wants, commits.read(staged).parts)
            parts = [files.folder / part.name for part in named if part.name in listing.parts]
            if parts := [part for part in parts if part.name in stale or not fs.size_of(part)]:
                fs.place(files.arriving(listing.commit), [])
                workers.each(lambda part: fs.place(part, [self._get(part).data]), parts)
        if staged != path:
            fs.rename(staged, path)

    def _fetch(self, paths: Collection[Path]) -> None:
        """Download files in parallel, and let them appear in the order given."""
        fetched: dict[Path, Fetched] = {}

        def get(path: Path) -> None:
            fetched[path] = self._get(path)

        ordered = [*paths]
        for start in range(0, len(ordered), _BATCH):
            workers.each(get, batch := ordered[start : start + _BATCH], alone=len(batch) < 2)
            for path in batch:
                data, time = fetched.pop(path)
                fs.place(path, [data])
                fs.touch(path, (time, time))  # a segment's is its writer's heartbeat

    def _get(self, path: Path) -> Fetched:
        if (fetched := self._backend.get(path.relative_to(self._root).as_posix())) is None:
            raise _GoneError
        return fetched


def _tags_in(folder: Path) -> _Tags:
    try:
        return msgspec.json.decode((folder / _TAGS).read_bytes(), type=_Tags)
    except (FileNotFoundError, msgspec.DecodeError):
        return {}
