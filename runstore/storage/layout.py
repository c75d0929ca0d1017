"""The name of every file in a store. schemas/README.md draws the tree."""

import os
import re
import unicodedata
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple, get_args
from zlib import crc32

from runstore import naming
from runstore.errors import ExistsError, InvalidError
from runstore.naming import is_id
from runstore.storage import regular

MAX_FOLDERS = 200  # in the name of a stored file
COPIED = 0  # in place of the count of logs, in the name of a part that a copy has brought

MARKER = naming.MARKER
GITIGNORE = ".gitignore"
CACHE_OF = ".cache-of"  # in place of a store, the folder is a cache of the bucket that this names
RUNS = "runs"
BLOBS = "blobs"
INDEX = "index"
STORE_LOG = "store-log"
TOP_LEVEL = (MARKER, GITIGNORE, RUNS, BLOBS, INDEX, STORE_LOG)

# Checkpoints lie apart from the rest, so that freeing them takes no look at logged values.
Area = Literal["state", "values"]
AREAS: tuple[Area, ...] = get_args(Area)

# Only as we write them: a name is made again from its numbers, which must fit their columns.
_NUMBER, _SMALL = "(0|[1-9][0-9]{0,17})", "(0|[1-9][0-9]{0,6})"
_LOG = f"g{_NUMBER}-r{_SMALL}-a{_SMALL}"

DIGEST = re.compile(r"[0-9a-f]{64}")
_TRASHED = re.compile(r"([0-9a-f]{64})-[0-9a-f]{16}")
_CHANGE_FLAG = re.compile(r"(.+)-[0-9a-f]{16}\.changed")
_OF_INDEX = re.compile(r"([0-9a-f]{16})\.(index|valid)")
_FORMAT_FLAG = re.compile(rf"format-{_SMALL}")
_PACK = re.compile(r"([0-9a-f]{64})\.pack")
_POINTER = re.compile(rf"f{_NUMBER}\.fate")
_PIN = re.compile(rf"{_LOG}-[0-9a-f]{{16}}\.(state|values)\.pin")
_STOP = re.compile(rf"{_LOG}(\.stop|\.reply|-{_NUMBER}\.decision)")
_COPY_PIN = re.compile(r"copy-[0-9a-f]{16}\.(state|values)\.pin")
_ARRIVING = re.compile(r"g(\d+)-c(\d+)\.arriving")
_UNFREED = re.compile(r"g\d+-([0-9a-f]{64})\.unfreed")
_OMITTED = re.compile(r"g\d+-(state|values)\.omitted")
_OF_GENERATION = re.compile(r"g(\d+)-.*")
_TEMP_FILE = re.compile(r"\.draft-[0-9a-f]{16}")
_SEGMENT = re.compile(rf"{_LOG}-s{_NUMBER}\.wal")
_COMMIT = re.compile(rf"g{_NUMBER}-c{_NUMBER}\.commit")
_PART = re.compile(r"g(\d+)-c(\d+)-n(\d+)-[0-9a-f]{8}\.[a-z]+\.parquet")
_EVENT_FILE = re.compile(rf"([a-z_]+)-([0-9a-f]{{16}})-c{_NUMBER}-[0-9a-f]{{16}}\.event")
_SEEN_CLOCK = re.compile(rf"c{_NUMBER}\.seen")
PART_PATTERN = rf"^{_PART.pattern}$"


class Log(NamedTuple):
    """Names the log of one rank's attempt. Logs sort in replay order."""

    rank: int
    attempt: int


class Origin(NamedTuple):
    """The commit that a part was made for, and how many logs the run had by then."""

    commit: int
    logs: int


class Subject(NamedTuple):
    """What an event of the store log is about: its type, and a hash of its `name`."""

    type: str
    key: str


class EventFile(NamedTuple):
    """A file of the store log, and what its name says. Files sort by their clock."""

    clock: int
    subject: Subject
    name: str


def new_event_file(subject: Subject, clock: int) -> EventFile:
    """Name a new file of the store log, as no other store or process will."""
    name = f"{subject.type}-{subject.key}-c{clock}-{os.urandom(8).hex()}.event"
    assert _EVENT_FILE.fullmatch(name), name
    return EventFile(clock, subject, name)


def event_files(names: Iterable[str]) -> list[EventFile]:
    """List the files of the store log among these names, by ascending clock."""
    matches = map(_EVENT_FILE.fullmatch, names)
    return sorted(EventFile(int(m[3]), Subject(m[1], m[2]), m[0]) for m in matches if m)


def seen_clock(clock: int) -> str:
    """Name the flag that says that another store's log is known to have reached this clock."""
    return f"c{clock}.seen"


def seen_clocks(names: Iterable[str]) -> list[int]:
    """List the clocks of the `.seen` flags among these names, ascending."""
    return sorted(int(match[1]) for match in map(_SEEN_CLOCK.fullmatch, names) if match)


def run_ids(root: Path) -> list[str]:
    """List the ids that have a folder, in order. Those of deleted runs are among them."""
    try:
        with os.scandir(root / RUNS) as entries:
            return sorted(e.name for e in entries if is_id(e.name) and e.is_dir())
    except FileNotFoundError:
        return []


def format_flag(root: Path, version: int) -> Path:
    """Return the empty file that records an upgrade to this format, in case the marker is lost."""
    return root / BLOBS / f"format-{version}"


def flagged_formats(root: Path) -> list[int]:
    """List the formats whose flags the store has."""
    try:
        names = regular.names_in(root / BLOBS)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [int(match[1]) for name in names if (match := _FORMAT_FLAG.fullmatch(name))]


def run_folder(root: Path, run_id: str) -> Path:
    """Return the folder that holds all generations of a run."""
    return root / RUNS / run_id


def other_spelling(root: Path, run_id: str) -> str | None:
    """Return the other id whose folder this disk takes `run_id` for, if there is one.

    Some disks ignore case, or dots at the end of a name. Others cost one `stat` and no listing.
    """
    variants = {run_id.swapcase(), run_id.rstrip(".")} - {run_id}
    if not any(os.path.lexists(run_folder(root, variant)) for variant in variants):
        return None
    if not os.path.lexists(run_folder(root, run_id)):
        return None
    if run_id in (names := regular.names_in(root / RUNS)):
        return None
    alike = (name for name in names if folded(name) == folded(run_id))
    return min(alike, key=lambda name: name.lower() != run_id.lower(), default=None)


def check_spelling(root: Path, run_id: str) -> None:
    """Raise ExistsError if this disk takes the id for that of another run."""
    if other := other_spelling(root, run_id):
        raise ExistsError(
            f"the id {run_id!r} cannot be used in {root}: its disk does not tell it from "
            f"{other!r}. Write {other!r} for that run, or choose another id."
        )


def folded(name: str) -> str:
    """Return a form that is equal for all the names that some disk takes for the same path."""
    parts = unicodedata.normalize("NFD", name).casefold().split("/")
    return "/".join(part.rstrip(". ") for part in parts)


def pointer(folder: Path, number: int) -> Path:
    """Return the path of a run's generation pointer with this number."""
    return folder / f"f{number}.fate"


def new_copy_pin(folder: Path, area: Area) -> Path:
    """Return a new path for the pin of a copy between stores, which belongs to no log."""
    return folder / f"copy-{os.urandom(8).hex()}.{area}.pin"


def pulling(folder: Path) -> Path:
    """Return the file that says that `init` has begun to pull the run, and has not finished."""
    return folder / "pull.unfinished"


def is_of_a_copy(name: str) -> bool:
    """Whether a copy between stores may leave a file of this name in a run's folder."""
    kinds = (_POINTER, _SEGMENT, _COMMIT, _PART, _COPY_PIN, _ARRIVING, _UNFREED, _OMITTED)
    return any(kind.fullmatch(name) for kind in kinds)


def is_digest(text: str) -> bool:
    """Whether the text has the form of a blob's hash."""
    return bool(DIGEST.fullmatch(text))


def blob(root: Path, area: Area, digest: str) -> Path:
    """Return the path of a blob."""
    return root / BLOBS / area / digest[:2] / digest


def blob_folders(root: Path, area: Area) -> list[Path]:
    """List the folders that hold an area's blobs, without its trash."""
    return sorted((root / BLOBS / area).glob("[0-9a-f][0-9a-f]/"))


def trash(root: Path, area: Area) -> Path:
    """Return the folder to which collectors move blobs before they remove them."""
    return root / BLOBS / area / "trash"


def new_trashed(root: Path, area: Area, digest: str) -> Path:
    """Return a trash path that is never used again, so a stalled collector hits no other file."""
    return trash(root, area) / f"{digest}-{os.urandom(8).hex()}"


def trashed_digest(name: str) -> str | None:
    """Return the digest in the name of a file in the trash, or None if it has none."""
    return match[1] if (match := _TRASHED.fullmatch(name)) else None


def references(root: Path) -> Path:
    """Return the folder of the reference index. Only a large store has one."""
    return root / BLOBS / "state" / "references"


def new_change_flag(run_id: str) -> str:
    """Name a flag that says that a run may need blobs which the reference index does not list."""
    return f"{run_id}-{os.urandom(8).hex()}.changed"


def change_flags(names: Iterable[str]) -> dict[str, str]:
    """Return the run's id of each change flag among these names, by the flag's name."""
    return {m[0]: m[1] for m in map(_CHANGE_FLAG.fullmatch, names) if m and is_id(m[1])}


class IndexNames(NamedTuple):
    """The name of a reference index, and that of the flag without which it does not count."""

    file: str
    flag: str

    @classmethod
    def new(cls) -> "IndexNames":
        """Return names that are never used again."""
        return cls._of(os.urandom(8).hex())

    @classmethod
    def among(cls, names: Iterable[str]) -> set["IndexNames"]:
        """Return the indexes of which these names have the file, the flag or both."""
        return {cls._of(match[1]) for match in map(_OF_INDEX.fullmatch, names) if match}

    @classmethod
    def _of(cls, stem: str) -> "IndexNames":
        return cls(f"{stem}.index", f"{stem}.valid")


def index(root: Path) -> Path:
    """Return the path of the summary index."""
    return root / INDEX / "overview"


def worklist(root: Path) -> Path:
    """Return the folder with an entry for each run that may need a compaction."""
    return root / INDEX / "worklist"


def hashes(root: Path, digest: str) -> Path:
    """Return the file that remembers a data set's hashes. `digest` is that of the set's path."""
    return root / INDEX / f"{digest}.hashes"


def pack(root: Path, digest: str) -> Path:
    """Return a pack's path. It is not *.parquet, so that a glob for parts finds no row twice."""
    return root / INDEX / f"{digest}.pack"


def packs(root: Path) -> dict[Path, str]:
    """Return the digest of each pack, by its path."""
    matches = map(_PACK.fullmatch, sorted(Contents.of(root / INDEX).names))
    return {root / INDEX / match[0]: match[1] for match in matches if match}


def retired(pack: Path) -> Path:
    """Return the file that says that a pack is no longer used, and may soon be removed."""
    return pack.with_suffix(".retired")


def inside(folder: Path, name: str) -> Path:
    """Return the path of a stored name in a folder. Raises if it would lead out of the folder."""
    path = folder / name
    as_on_windows = PureWindowsPath(name)
    if "\0" in name or as_on_windows.root or ".." in as_on_windows.parts or path == folder:
        raise InvalidError(f"the name {name!r} is no path inside {folder}")
    if len(as_on_windows.parts) > MAX_FOLDERS:
        raise InvalidError(f"the name {name[:100]!r} is over {MAX_FOLDERS} folders deep")
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise InvalidError(f"the name {name!r} leads out of {folder}, through a link")
    return path


def temp_file_in(folder: Path) -> Path:
    """Return a new path for a temporary file."""
    return folder / f".draft-{os.urandom(8).hex()}"


def candidate_prefix(path: Path) -> str:
    """Return how the names start of the temporary files that compete to become `path`."""
    return f".draft-{crc32(os.fsencode(path.name)):08x}"


def new_candidate(path: Path) -> Path:
    """Return a name for a temporary file that competes to become `path`."""
    return path.with_name(candidate_prefix(path) + os.urandom(4).hex())


def is_temp_file(name: str) -> bool:
    """Whether this is the name of a temporary file."""
    return bool(_TEMP_FILE.fullmatch(name))


def quarantined(path: Path) -> Path:
    """Return the path under which a damaged file's bytes are kept."""
    return path.with_name(path.name + ".damaged")


@dataclass(frozen=True)
class RunFiles:
    """The paths of one generation of a run. All generations share the run's folder."""

    folder: Path
    generation: int

    def segment(self, log: Log, first_seq: int) -> Path:
        """Return the path of the segment that starts at `first_seq`."""
        return self.folder / f"{self._stem(log)}-s{first_seq}.wal"

    def fence(self, log: Log) -> Path:
        """Return the file that tells a log's writer to stop."""
        return self.folder / f"{self._stem(log)}.fenced"

    def stop_request(self, log: Log) -> Path:
        """Return the file that asks a log's writer to save and end."""
        return self.folder / f"{self._stem(log)}.stop"

    def stop_reply(self, log: Log) -> Path:
        """Return the file in which a log's writer answers a request to stop."""
        return self.folder / f"{self._stem(log)}.reply"

    def stop_decision(self, leader: Log, number: int) -> Path:
        """Return the file that says at which step all ranks stop, for the request of that round."""
        return self.folder / f"{self._stem(leader)}-{number}.decision"

    def apart(self, log: Log) -> Path:
        """Return the file that says that a log was written on another disk."""
        return self.folder / f"{self._stem(log)}.apart"

    def workspace(self) -> Path:
        """Return the folder in which the script's libraries may write."""
        return self.folder / f"g{self.generation}-files"

    def new_pin(self, log: Log, area: Area) -> Path:
        """Return a new path for a pin of this log's writer."""
        return self.folder / f"{self._stem(log)}-{os.urandom(8).hex()}.{area}.pin"

    def commit(self, number: int) -> Path:
        """Return the path of the commit with this number."""
        return self.folder / f"g{self.generation}-c{number}.commit"

    def new_part(self, commit: int, logs: int, table: str) -> Path:
        """Return a new path for a part. The count of `logs` lets a reader notice a lost commit."""
        stem = f"g{self.generation}-c{commit}-n{logs}-{os.urandom(4).hex()}"
        return self.folder / f"{stem}.{table}.parquet"

    def copied_part(self, commit: int, table: str, digest: str) -> Path:
        """Return a copied part's path. It never varies, so a repeated copy finds what it sent."""
        return self.folder / f"g{self.generation}-c{commit}-n{COPIED}-{digest[:8]}.{table}.parquet"

    def arriving(self, commit: int) -> Path:
        """Return the file that says that a commit is on its way from another store, not lost."""
        return self.folder / f"g{self.generation}-c{commit}.arriving"

    def omitted(self, area: Area) -> Path:
        """Return the file that says that the run was copied without some of its blobs."""
        return self.folder / f"g{self.generation}-{area}.omitted"

    def unfreed(self, manifest: str) -> Path:
        """Return the file that says that a copy has yet to free a checkpoint's blobs."""
        return self.folder / f"g{self.generation}-{manifest}.unfreed"

    def list(self) -> "Listing":
        """List the files that the generation has now."""
        return Contents.of(self.folder).listing(self.generation)

    def salt(self, log: Log) -> int:
        """Return the value that the checksums of a log's frames start from."""
        return crc32(f"{self.folder.name}/{self._stem(log)}".encode())

    def _stem(self, log: Log) -> str:
        return f"g{self.generation}-r{log.rank}-a{log.attempt}"


@dataclass
class Listing:
    """What a run's folder holds of one generation."""

    files: RunFiles
    segments: dict[Log, list[int]] = field(default_factory=dict)  # first seqs, ascending
    commits: list[int] = field(default_factory=list)  # ascending
    parts: dict[str, Origin] = field(default_factory=dict)  # by name
    pins: dict[str, tuple[Log, str]] = field(default_factory=dict)  # whose, and for which area
    stops: dict[str, Log] = field(default_factory=dict)  # the files of requests to stop, and whose
    temp_files: list[str] = field(default_factory=list)

    @property
    def commit(self) -> int:
        """The number of the commit in force; 0 before the first."""
        return self.commits[-1] if self.commits else 0


@dataclass(frozen=True)
class Contents:
    """The names in a run's folder at one moment."""

    folder: Path
    names: frozenset[str]

    @classmethod
    def of(cls, folder: Path) -> "Contents":
        """List a folder. One that does not exist is empty."""
        try:
            return cls(folder, frozenset(regular.names_in(folder)))
        except FileNotFoundError:
            return cls(folder, frozenset())

    @property
    def pointers(self) -> list[int]:
        """The numbers of the generation pointers, ascending."""
        return sorted(int(match[1]) for match in map(_POINTER.fullmatch, self.names) if match)

    @property
    def generations(self) -> list[int]:
        """The generations that have a segment, a commit or a part, ascending."""
        names = self._arrived()
        kinds = (_SEGMENT.fullmatch(n) or _COMMIT.fullmatch(n) or _PART.fullmatch(n) for n in names)
        return sorted({int(match[1]) for match in kinds if match})

    @property
    def unfreed(self) -> dict[str, str]:
        """The manifest that each `.unfreed` file names, by the file's name."""
        return {match[0]: match[1] for match in map(_UNFREED.fullmatch, self.names) if match}

    def omits(self, area: Area) -> bool:
        """Whether some generation was copied without some of its blobs in an area."""
        return any(match and match[1] == area for match in map(_OMITTED.fullmatch, self.names))

    def arriving(self, generation: int) -> list[int]:
        """List the numbers of the commits that have an `.arriving` file."""
        matches = map(_ARRIVING.fullmatch, self.names)
        return [int(match[2]) for match in matches if match and int(match[1]) == generation]

    def copy_pins(self, area: Area) -> list[Path]:
        """List the pins that copies between stores have made for an area."""
        matches = map(_COPY_PIN.fullmatch, self.names)
        return [self.folder / match[0] for match in matches if match and match[1] == area]

    def paths_of(self, generation: int) -> list[Path]:
        """List all files and folders of a generation."""
        matches = map(_OF_GENERATION.fullmatch, sorted(self.names))
        return [self.folder / m.string for m in matches if m and int(m[1]) == generation]

    def listing(self, generation: int) -> Listing:
        """Sort the names of one generation by their kind."""
        listing = Listing(RunFiles(self.folder, generation))
        for name in self._arrived():
            if is_temp_file(name):
                listing.temp_files.append(name)
            elif not name.startswith(f"g{generation}-"):
                continue
            elif match := _PART.fullmatch(name):
                listing.parts[name] = Origin(int(match[2]), int(match[3]))
            elif match := _STOP.fullmatch(name):
                listing.stops[name] = Log(int(match[2]), int(match[3]))
            elif match := _COMMIT.fullmatch(name):
                insort(listing.commits, int(match[2]))
            elif match := _SEGMENT.fullmatch(name):
                log = Log(int(match[2]), int(match[3]))
                insort(listing.segments.setdefault(log, []), int(match[4]))
            elif match := _PIN.fullmatch(name):
                listing.pins[name] = Log(int(match[2]), int(match[3])), match[4]
        listing.segments = dict(sorted(listing.segments.items()))
        return listing

    def _arrived(self) -> frozenset[str]:
        """Return the names, without the parts that a copy has sent ahead of their commit."""
        awaited = tuple(
            f"{stem}-"
            for name in self.names
            if name.endswith(".arriving") and f"{(stem := name[:-9])}.commit" not in self.names
        )
        if not awaited:
            return self.names
        return frozenset(name for name in self.names if not name.startswith(awaited))
