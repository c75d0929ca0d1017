"""The names of the files in a run's folder, and what a listing of it says."""

import os
import re
from bisect import insort
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from runstore.storage.layout import NUMBER, SMALL_NUMBER, Area, is_temp_file, names_in

COPIED = 0  # in place of the count of logs, in the name of a part that a copy has brought

_LOG = f"g{NUMBER}-r{SMALL_NUMBER}-a{SMALL_NUMBER}"
_POINTER = re.compile(rf"f{NUMBER}\.fate")
_PIN = re.compile(rf"{_LOG}-[0-9a-f]{{16}}\.(state|values)\.pin")
_STOP = re.compile(rf"{_LOG}(\.stop|\.reply|-{NUMBER}\.decision)")
_COPY_PIN = re.compile(r"copy-[0-9a-f]{16}\.(state|values)\.pin")
_ARRIVING = re.compile(r"g(\d+)-c(\d+)\.arriving")
_UNFREED = re.compile(r"g\d+-([0-9a-f]{64})\.unfreed")
_OMITTED = re.compile(r"g\d+-(state|values)\.omitted")
_OF_GENERATION = re.compile(r"g(\d+)-.*")
_SEGMENT = re.compile(rf"{_LOG}-s{NUMBER}\.wal")
_COMMIT = re.compile(rf"g{NUMBER}-c{NUMBER}\.commit")
_PART = re.compile(r"g(\d+)-c(\d+)-n(\d+)-[0-9a-f]{8}\.[a-z]+\.parquet")
PART_PATTERN = rf"^{_PART.pattern}$"


class Log(NamedTuple):
    """Names the log of one rank's attempt. Logs sort in replay order."""

    rank: int
    attempt: int


class Origin(NamedTuple):
    """The commit that a part was made for, and how many logs the run had by then."""

    commit: int
    logs: int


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
        return cls(folder, frozenset(names_in(folder)))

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
