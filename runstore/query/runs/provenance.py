"""Reading back where a run came from, and its source."""

from pathlib import Path
from typing import Any

import msgspec

from runstore.errors import DamageError, NotFoundError
from runstore.history.state.attempts import Attempt
from runstore.history.state.snapshot import Snapshot
from runstore.values import source


def describe(run: Snapshot, number: int | None) -> dict[str, Any]:
    """Return the provenance of the attempt `number`, or of the latest."""
    attempt = _chosen(number, [a for a in run.metadata.of_rank(0) if a.launched or a.inspected])
    if attempt is None:
        raise NotFoundError(f"run {run.run_id!r} has no provenance{_in(number)}")
    facts: dict[str, Any] = {"attempt": attempt.log.attempt}
    if attempt.started:
        facts["host"] = attempt.started.process.host
    for event in filter(None, (attempt.launched, attempt.inspected)):
        facts |= msgspec.structs.asdict(event)
    if digest := facts.pop("details", None):
        try:
            details = msgspec.msgpack.decode(run.blobs.get(digest), type=source.Details)
        except msgspec.DecodeError as error:
            raise DamageError(f"{run.blobs.path(digest)} is not provenance: {error}") from None
        facts |= msgspec.structs.asdict(details)
    shown = {name: value for name, value in facts.items() if name not in ("time", "source")}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in shown.items()}


def read_source(run: Snapshot, number: int | None) -> dict[str, bytes]:
    """Return the content of each source file of an attempt, by its name."""
    files = source.read(_bundles(run, number), run.blobs)
    return {name: files[name].content for name in sorted(files)}


def write_source(run: Snapshot, folder: Path, number: int | None) -> None:
    """Write the source files of an attempt into `folder`."""
    source.write_out(_bundles(run, number), folder, run.blobs)


def _bundles(run: Snapshot, number: int | None) -> tuple[str, ...]:
    having = [a for a in run.metadata.of_rank(0) if a.inspected and a.inspected.source]
    submitted = [attempt for attempt in having if attempt.queued and number is None]
    attempt = _chosen(number, submitted or having)
    if not (attempt and attempt.inspected):
        raise NotFoundError(f"run {run.run_id!r} has no source snapshot{_in(number)}")
    return attempt.inspected.source


def _chosen(number: int | None, attempts: list[Attempt]) -> Attempt | None:
    """Return the attempt `number`, or else the latest that is not an evaluator's."""
    if number is not None:
        return next((attempt for attempt in attempts if attempt.log.attempt == number), None)
    own = [attempt for attempt in attempts if attempt.queued or not attempt.attached]
    return (own or attempts)[-1] if attempts else None


def _in(number: int | None) -> str:
    return "" if number is None else f" in attempt {number}"
