"""The names of a store's files, but for those in `run_files`. schemas/README.md draws the tree."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple, get_args
from zlib import crc32

from runstore import naming
from runstore.errors import ExistsError, InvalidError
from runstore.naming import is_id
from runstore.storage import regular

MAX_FOLDERS = 200  # in the name of a stored file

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
NUMBER, SMALL_NUMBER = "(0|[1-9][0-9]{0,17})", "(0|[1-9][0-9]{0,6})"

DIGEST = re.compile(r"[0-9a-f]{64}")
_TRASHED = re.compile(r"([0-9a-f]{64})-[0-9a-f]{16}")
_CHANGE_FLAG = re.compile(r"(.+)-[0-9a-f]{16}\.changed")
_OF_INDEX = re.compile(r"([0-9a-f]{16})\.(index|valid)")
_FORMAT_FLAG = re.compile(rf"format-{SMALL_NUMBER}")
_PACK = re.compile(r"([0-9a-f]{64})\.pack")
_TEMP_FILE = re.compile(r"\.draft-[0-9a-f]{16}")
_EVENT_FILE = re.compile(rf"([a-z_]+)-([0-9a-f]{{16}})-c{NUMBER}-[0-9a-f]{{16}}\.event")
_SEEN_CLOCK = re.compile(rf"c{NUMBER}\.seen")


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


def names_in(folder: Path) -> list[str]:
    """List a folder. One that does not exist is empty."""
    try:
        return regular.names_in(folder)
    except FileNotFoundError:
        return []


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
    matches = map(_PACK.fullmatch, sorted(names_in(root / INDEX)))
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
