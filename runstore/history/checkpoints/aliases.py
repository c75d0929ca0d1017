"""Aliases: store-wide names for checkpoints. Each move of one is an event in the store log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runstore import events
from runstore.errors import DamageError, InvalidError, not_found, storage_errors
from runstore.events import Checkpointed
from runstore.history.format import store_log
from runstore.history.format.store_events import Aliased, SavedShard, Target
from runstore.history.format.store_log import Entry, StoreLog
from runstore.history.state.assembly import AssembledCheckpoint, Shard
from runstore.storage import fs, layout, run_files, workers
from runstore.storage import root as roots
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.scalars import checked_text
from runstore.values.state.manifest import blobs_of

FORMAT = 2  # the collectors of the first release would free what an alias points to
MAX_NAME = 200

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._/:@+-]*")


def checked_name(name: object) -> str:
    """Return `name`, or raise if it cannot be an alias."""
    if len(text := checked_text(name, "an alias")) > MAX_NAME or not _NAME.fullmatch(text):
        raise InvalidError(
            f"invalid alias {text[: MAX_NAME + 1]!r}: use up to {MAX_NAME} letters, digits and any "
            "of . _ / : @ + -, and start with a letter or digit"
        )
    return text


def point(name: str, target: Target, blobs: Blobs) -> None:
    """Point an alias to a checkpoint. Raises DamageError unless all of its blobs are valid.

    It pins them before it looks, as a save does, so no collector can take one before the event.
    """
    roots.check_writable(root := blobs.root)
    digests = {digest for manifest in manifests_of(target) for digest in blobs_of(blobs, manifest)}
    with storage_errors(f"write {(folder := layout.run_folder(root, target.run_id))}"):
        fs.make_folder(folder)
    blob_writer = BlobWriter(blobs, run_files.new_copy_pin(folder, "state"))
    try:
        workers.each(lambda digest: blob_writer.adopt(digest, blobs), digests)
        blob_writer.sync()
        roots.upgrade(root, FORMAT)
        store_log.append(root, Aliased(events.now(), name, target))
    finally:
        blob_writer.release()


def remove(root: Path, log: StoreLog, name: str) -> None:
    """Remove an alias, also one whose last move is damaged."""
    roots.check_writable(root)
    with suppress(DamageError):
        find(log, name)
    store_log.append(root, Aliased(events.now(), name))


def find(log: StoreLog, name: str) -> Target:
    """Return what an alias points to. If its last move is damaged, no earlier one will do."""
    try:
        move = log.last(Aliased, name)
    except DamageError as error:
        raise DamageError(
            f"it is not known what the alias {name!r} points to, since {error}. Set it again, or "
            "pull from a store that has it"
        ) from None
    if move and move.target:
        return move.target
    message = f"the alias {name!r} was removed" if move else f"there is no alias {name!r}"
    raise not_found(message, name, current(log))


def current(log: StoreLog) -> dict[str, Target]:
    """Return what each alias points to, by its name. One whose last move is damaged is left out."""
    return {name: move.target for name, move in sorted(log.current(Aliased).items()) if move.target}


def current_among(entries: list[Entry]) -> dict[str, Target]:
    """Like `current`, from the entries of one look at the log."""
    return {move.name: move.target for move, counts in moves(entries) if counts and move.target}


def moves(entries: list[Entry]) -> Iterator[tuple[Aliased, bool]]:
    """Yield each valid move among entries that are in order, and whether it is its alias's last."""
    lasts = {entry.file.subject: entry for entry in entries}
    for entry in entries:
        if isinstance(move := entry.event, Aliased):
            yield move, lasts[entry.file.subject] is entry


def manifests_of(target: Target) -> list[str]:
    """List the manifest of each shard."""
    return [shard.state for shard in target.shards]


def target_of(
    run_id: str, generation: int, saved: AssembledCheckpoint, score: float | None
) -> Target:
    """Describe a checkpoint for an alias's event."""
    shards = tuple(
        SavedShard(rank, shard.event.state, shard.event.bytes, shard.at, shard.event.time)
        for rank, shard in sorted(saved.shards.items())
    )
    return Target(run_id, generation, saved.leader.event.step, shards, saved.name, score)


def assemble(target: Target) -> AssembledCheckpoint:
    """Make the checkpoint that a target describes, as far as loading it takes."""
    shards = {
        s.rank: Shard(s.rank, s.at, Checkpointed(s.time, target.step, s.at.seq, s.state, s.bytes))
        for s in target.shards
    }
    return AssembledCheckpoint(shards, target.name, target.score, dropped=False)
