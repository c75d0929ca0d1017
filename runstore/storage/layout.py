"""The name of every file in a store. schemas/README.md draws the tree."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from runstore.errors import InvalidError, UnsupportedError, type_name

MAX_ID = 128

MARKER = "runstore.json"
GITIGNORE = ".gitignore"
RUNS = "runs"
BLOBS = "blobs"
TOP_LEVEL = (MARKER, GITIGNORE, RUNS, BLOBS)

_ID = re.compile(r"[A-Za-z0-9._-]+")
_DRAFT = re.compile(r"\.draft-[0-9a-f]{16}")
_SEGMENT = re.compile(r"g(\d+)-r(\d+)-a(\d+)-s(\d+)\.wal")
_COMMIT = re.compile(r"g(\d+)-c(\d+)\.commit")
_PART = re.compile(r"g(\d+)-c(\d+)-n(\d+)-[0-9a-f]{8}\.[a-z]+\.parquet")
PART_PATTERN = rf"^{_PART.pattern}$"


class Log(NamedTuple):
    """The one writer of a series of segments. Logs sort in replay order."""

    rank: int
    attempt: int


class Origin(NamedTuple):
    """The commit that a part was made for, and how many logs the run had by then."""

    commit: int
    logs: int


def check_id(run_id: object) -> str:
    if not isinstance(run_id, str):
        raise UnsupportedError(f"a run id is text, not {type_name(run_id)}: {run_id!r}")
    if not is_id(run_id):
        raise InvalidError(
            f"invalid run id {run_id!r}: use 1 to {MAX_ID} letters, digits, '.', '_' or '-', "
            "and not only dots"
        )
    return run_id


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text) and text.strip(".")) and len(text) <= MAX_ID


def run_ids(root: Path) -> list[str]:
    try:
        with os.scandir(root / RUNS) as entries:
            return sorted(e.name for e in entries if is_id(e.name) and e.is_dir())
    except FileNotFoundError:
        return []


def run_folder(root: Path, run_id: str) -> Path:
    return root / RUNS / run_id


def blob(root: Path, digest: str) -> Path:
    return root / BLOBS / digest[:2] / digest


def draft_in(folder: Path) -> Path:
    return folder / f".draft-{os.urandom(8).hex()}"


def is_draft(name: str) -> bool:
    return bool(_DRAFT.fullmatch(name))


def set_aside(path: Path) -> Path:
    return path.with_name(path.name + ".damaged")


@dataclass(frozen=True)
class RunFiles:
    """One generation of a run. Overwriting a run starts the next, in the same folder."""

    folder: Path
    generation: int

    def segment(self, log: Log, first_seq: int) -> Path:
        return self.folder / f"{self._stem(log)}-s{first_seq}.wal"

    def fence(self, log: Log) -> Path:
        return self.folder / f"{self._stem(log)}.fenced"

    def commit(self, number: int) -> Path:
        return self.folder / f"g{self.generation}-c{number}.commit"

    def new_part(self, commit: int, logs: int, table: str) -> Path:
        """The count of the run's logs is what shows, should the commit vanish, that it has."""
        stem = f"g{self.generation}-c{commit}-n{logs}-{os.urandom(4).hex()}"
        return self.folder / f"{stem}.{table}.parquet"

    def salt(self, log: Log) -> int:
        """What the checksums of a log's frames start from."""
        return crc32(f"{self.folder.name}/{self._stem(log)}".encode())

    def _stem(self, log: Log) -> str:
        return f"g{self.generation}-r{log.rank}-a{log.attempt}"


@dataclass
class Listing:
    """What a run's folder holds of its newest generation."""

    files: RunFiles
    segments: dict[Log, list[int]] = field(default_factory=dict)  # first seqs, ascending
    commits: list[int] = field(default_factory=list)  # ascending
    parts: dict[str, Origin] = field(default_factory=dict)  # by name
    drafts: list[str] = field(default_factory=list)

    @property
    def commit(self) -> int:
        """The number of the commit in force; 0 before the first."""
        return self.commits[-1] if self.commits else 0


def list_run(folder: Path) -> Listing:
    """List a run's folder. The generation is 0 if it holds nothing."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        names = []
    matches = (_SEGMENT.fullmatch(n) or _COMMIT.fullmatch(n) or _PART.fullmatch(n) for n in names)
    found = [([int(number) for number in match.groups()], match) for match in matches if match]
    newest = max((numbers[0] for numbers, _ in found), default=0)
    listing = Listing(RunFiles(folder, newest), drafts=[n for n in names if is_draft(n)])
    for (generation, *numbers), match in sorted(found, key=lambda item: item[0]):
        if generation != newest:
            continue
        if match.re is _SEGMENT:
            rank, attempt, first_seq = numbers
            listing.segments.setdefault(Log(rank, attempt), []).append(first_seq)
        elif match.re is _COMMIT:
            listing.commits.append(numbers[0])
        else:
            listing.parts[match.string] = Origin(*numbers)
    return listing
