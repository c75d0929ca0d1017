"""Keeping a commit small, by merging the summaries of its parts once they repeat too much.

A commit has a summary of each part, with an entry for each key and rank. With thousands of keys
that would grow by a megabyte for each part. So such a commit has one *merged summary* for the table
instead, and none for its parts.

A minimum cannot be taken out of a merged summary again when a resume supersedes it. So the footer
of each part has the merged summary of the parts before it. A resume starts from the first part that
it changes, and reads the rows of no earlier one.
"""

import base64
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from runstore.errors import DamageError, decoding, storage_errors, warn
from runstore.history.format import stats
from runstore.history.format.commit import Commit, Part, Summary
from runstore.history.format.parts import PartChecker
from runstore.history.format.rows import RECORD_TABLES, RecordTable
from runstore.storage import blobs
from runstore.storage.run_files import Log

MAX_BYTES = 1_750_000  # of the parts' summaries in a commit, whose file has them twice

_FOOTER_KEY = "runstore.before"


class Summaries:
    """Works out the summaries of one commit's parts, and of the parts that are written after it."""

    def __init__(
        self, folder: Path, commit: Commit, attached: Collection[Log], checker: PartChecker
    ) -> None:
        self._folder, self._commit = folder, commit
        self._attached, self._checker = attached, checker
        # By table, the last one that was worked out, and the digest of its parts.
        self._last: dict[RecordTable, tuple[str, Summary]] = {}

    def live(self, table: RecordTable, left: Mapping[str, Summary]) -> list[Summary]:
        """List summaries that add up to the live records in the commit's parts of a table.

        `left` has, by name, what is left of the parts in which the logs supersede rows.
        """
        parts = self._commit.parts_of(table)

        def each(start: int) -> Iterator[Summary]:
            for part in parts[start:]:
                try:
                    yield left[part.name] if part.name in left else self.of_part(table, part)
                except DamageError as error:
                    warn(str(error))

        if not self._commit.is_merged(table):
            return list(each(0))
        first = next((at for at, part in enumerate(parts) if part.name in left), len(parts))
        try:
            unchanged = self.of_parts(table, parts[:first])
        except DamageError:
            first, unchanged = 0, ()
        return [unchanged, stats.merge_streams(each(first))]

    def of_part(self, table: RecordTable, part: Part) -> Summary:
        """Return one part's summary: from the commit if that has it, or else from its rows."""
        if part.stats is not None:
            return part.stats
        from runstore.history.format import parquet

        if error := self._checker.error_in(str(path := self._folder / part.name), part):
            raise error
        with storage_errors(f"read {path}"):
            return stats.key_stats(parquet.read_rows(path, table), self._attached)

    def of_parts(self, table: RecordTable, parts: Sequence[Part]) -> Summary:
        """Return the merged summary of these parts, which come in the order of a commit.

        Raises DamageError if that needs the rows of a damaged part.
        """

        def from_the_end() -> Iterator[Summary]:
            for count in range(len(parts), 0, -1):
                if (known := self._known(table, parts[:count])) is not None:
                    yield known
                    return
                yield self.of_part(table, parts[count - 1])

        self._last[table] = _digest_of(parts), (merged := stats.merge_streams(from_the_end()))
        return merged

    def footer(self, table: RecordTable, before: Sequence[Part]) -> dict[str, str]:
        """Return what to add to the footer of a part that will follow the parts `before`."""
        if before:
            with suppress(DamageError):
                body = msgspec.msgpack.encode((_digest_of(before), self.of_parts(table, before)))
                packed = b"".join(blobs.encode(body, compress=True, width=None)[1])
                return {_FOOTER_KEY: base64.b64encode(packed).decode()}
        return {}

    def bounded(self, commit: Commit) -> Commit:
        """Return the next commit as it is to be stored, with merged summaries if it needs them."""
        size = sum(len(msgspec.msgpack.encode(part.stats)) for part in commit.parts)
        tables = [
            table
            for table in RECORD_TABLES
            if commit.is_merged(table) or (size > MAX_BYTES and _repeat(commit.parts_of(table)))
        ]
        merged: dict[str, Summary] = {}
        for table in tables:
            with suppress(DamageError):  # then readers work it out, until the part is repaired
                merged[table] = self.of_parts(table, commit.parts_of(table))
        parts = tuple(
            msgspec.structs.replace(part, stats=None) if part.table in tables else part
            for part in commit.parts
        )
        return msgspec.structs.replace(commit, parts=parts, merged_stats=merged)

    def _known(self, table: RecordTable, parts: Sequence[Part]) -> Summary | None:
        """Return the merged summary of these very parts, if it is at hand or in a footer."""
        digest, stored = _digest_of(parts), self._commit.parts_of(table)
        if table in self._last and self._last[table][0] == digest:
            return self._last[table][1]
        if digest != _digest_of(stored[: len(parts)]) or not self._commit.is_merged(table):
            return None
        if len(parts) == len(stored):
            return self._commit.merged_stats.get(table)
        return self._in_footer(stored[len(parts)], digest)

    def _in_footer(self, part: Part, digest: str) -> Summary | None:
        from runstore.history.format import parquet

        if self._checker.error_in(str(path := self._folder / part.name), part):
            return None
        with storage_errors(f"read {path}"), decoding(path, DamageError):
            if not (text := parquet.read_metadata(path, _FOOTER_KEY)):
                return None
            body, _ = blobs.decode(base64.b64decode(text)) or (b"", "")
            of_parts, summary = msgspec.msgpack.decode(body, type=tuple[str, Summary])
        return summary if of_parts == digest else None  # else an earlier part has been rewritten


def _digest_of(parts: Sequence[Part]) -> str:
    """Identify parts by their content, since a copy gives them other names."""
    return blobs.digest_of("".join(part.digest for part in parts).encode())


def _repeat(parts: Sequence[Part]) -> bool:
    """Whether merging the summaries of these parts would save a third of their entries."""
    entries = [(s.key, s.rank, s.stream) for part in parts for s in part.stats or ()]
    return 3 * len(set(entries)) < 2 * len(entries)
