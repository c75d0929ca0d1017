"""The commit: which Parquet files hold a run, and how far into each log they reach."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from runstore import events
from runstore.errors import DamageError
from runstore.events import Digest, Position
from runstore.storage import fs, regular, run_files
from runstore.storage.log import frames

Table = Literal["metrics", "values", "events"]

GRACE = 3600.0  # seconds for which a replaced part stays, for readers that still hold it
MAX_PLACE = 10**7  # ranks and attempts have seven digits at most


class Entry(Struct, frozen=True, array_like=True, order=True):
    """An encoded event and its place. Entries sort in replay order."""

    rank: int
    attempt: int
    seq: int
    body: bytes

    @property
    def position(self) -> Position:
        """Where it stands in its rank's logs."""
        return Position(self.attempt, self.seq)


class Cursor(Struct, frozen=True):
    """How much of one log has been read."""

    rank: int
    attempt: int
    segment: int = 0  # its first sequence number
    offset: int = 0  # bytes into it
    seq: int = 0  # the next one expected
    time: int = 0  # of the last event read

    @property
    def log(self) -> run_files.Log:
        """The log that it points into."""
        return run_files.Log(self.rank, self.attempt)


class Span(Struct, frozen=True, array_like=True):
    """Bounds on the live records that one log has in a part."""

    rank: int
    attempt: int
    first_seq: int
    last_seq: int
    min_step: int
    max_step: int


class KeyStats(Struct, frozen=True, array_like=True):
    """The live records of one key and rank. The numbers are None where there is none.

    `stream` is the number of an attached attempt, or 0 for all the others together.
    """

    rank: int
    key: str
    stream: int
    count: int
    top_step: int
    last_at: tuple[int, int]  # attempt, seq
    last_time: int
    last_step: int
    last: float | None = None
    min: float | None = None
    min_step: int | None = None
    max: float | None = None
    max_step: int | None = None


Summary = tuple[KeyStats, ...]


class Part(Struct, frozen=True, omit_defaults=True):
    """A Parquet file. The fields after `digest` are derived from its rows.

    `stats` is null if the commit has merged those of the table, which needs format 2. The first
    release writes no `payload_bytes` and no `ends`.
    """

    name: Annotated[str, Meta(pattern=run_files.PART_PATTERN)]
    table: Table
    rows: int
    digest: Digest
    spans: tuple[Span, ...] = ()
    stats: Summary | None = ()
    payload_bytes: int | None = None  # unpacked
    ends: tuple[tuple[int, int, int], ...] | None = None  # rank, attempt and last seq of each log

    def may_hold(self, firsts: Mapping[run_files.Log, int]) -> bool:
        """Whether it may have events of these logs from these seqs on, superseded or not."""
        return self.ends is None or any(
            last >= firsts.get(run_files.Log(rank, attempt), last + 1)
            for rank, attempt, last in self.ends
        )


class Score(Struct, frozen=True, array_like=True):
    """A value of the objective, and where it was logged.

    `below` is the attempt and seq of the training's value at the next lower step, if that step has
    no checkpoint.
    """

    value: float
    rank: int
    attempt: int
    seq: int
    below: tuple[int, int] | None = None


class Damage(Struct, frozen=True):
    """A damaged file. `what` has the error and what is lost, with "; " between them."""

    file: str
    what: str


class Abridgment(Struct, frozen=True):
    """Says that a commit leaves out the control events that are spent. It needs format 2.

    `lone_leaders` are the dropped checkpoints of which it has only rank 0's shard.
    """

    lone_leaders: tuple[Position, ...] = ()


class Commit(Struct, frozen=True):
    """A run's archive. Its control events and scores repeat the Parquet, which init() skips."""

    number: int = 0
    cursors: tuple[Cursor, ...] = ()
    parts: tuple[Part, ...] = ()
    retired: dict[str, int] = {}  # parts that were replaced, and when
    damage: tuple[Damage, ...] = ()  # found in segments that are now archived
    control_events: tuple[Entry, ...] = msgspec.field(default=(), name="steering")
    scored_by: str | None = None  # the objective's key
    scores: dict[int, Score] = {}  # its values at the steps of checkpoints
    merged_stats: dict[str, Summary] = {}  # by table, for parts that have no `stats`
    abridged: Abridgment | None = None

    @property
    def cursor_by_log(self) -> dict[run_files.Log, Cursor]:
        """How far the archive reaches into each log, as a new dict."""
        return {cursor.log: cursor for cursor in self.cursors}

    def parts_of(self, table: str) -> list[Part]:
        """List the parts of one table, the oldest first."""
        return [part for part in self.parts if part.table == table]

    def is_merged(self, table: str) -> bool:
        """Whether a table has one merged summary, in place of one for each part."""
        return any(part.stats is None for part in self.parts_of(table))

    def encoded(self) -> bytes:
        """Return the content of its file."""
        return frames.frame_twice(0, self.number, msgspec.msgpack.encode(self))

    def in_grace(self) -> dict[str, int]:
        """Return the retired parts that a reader may still be reading."""
        since = events.now() - GRACE * 1e6
        return {name: at for name, at in self.retired.items() if at > since}

    def needs(self) -> set[str]:
        """Return the names of the parts that must not be removed."""
        return {part.name for part in self.parts} | self.in_grace().keys()


_Read = TypeVar("_Read")


def publish(files: run_files.RunFiles, commit: Commit) -> fs.Outcome:
    """Create the commit's file, which only one of the compactions with that number can."""
    path, number = files.commit(commit.number), commit.number
    return fs.publish_and_confirm(path, [commit.encoded()], lambda: files.list().commit == number)


def read(path: Path) -> Commit:
    """Read a commit's file. Raises DamageError if it is damaged or contradicts itself."""
    commit = read_twice(path, Commit)
    if not (path.name.endswith(f"-c{commit.number}.commit") and _is_consistent(commit)):
        raise DamageError(f"{path} is not a commit: it contradicts itself or its name")
    return commit


def _is_consistent(commit: Commit) -> bool:
    logs = {(cursor.rank, cursor.attempt) for cursor in commit.cursors}
    spans = (span for part in commit.parts for span in part.spans)
    placed: list[Entry | Score | Span] = [*commit.control_events, *commit.scores.values(), *spans]
    return (
        bool(logs)
        and all(0 <= number < MAX_PLACE for log in logs for number in log)
        and all(0 <= n < 2**63 for c in commit.cursors for n in (c.segment, c.offset, c.seq))
        and all((item.rank, item.attempt) in logs for item in placed)
        and len({part.name for part in commit.parts}) == len(commit.parts)
    )


def read_twice(path: Path, kind: type[_Read]) -> _Read:
    """Read a file that holds two copies of one structure."""
    for _, _, _, body in frames.scan(0, regular.read(path)):
        try:
            return msgspec.msgpack.decode(body, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise DamageError(f"{path} is not a {kind.__name__.lower()}: {error}") from None
    raise DamageError(f"{path} is damaged: both of its copies fail their checksum")
