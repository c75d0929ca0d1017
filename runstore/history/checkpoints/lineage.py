"""What a run has consumed: the inputs that it recorded, and the checkpoint that it forked."""

from collections.abc import Iterable, Iterator, Sequence

from runstore import events
from runstore.errors import NotFoundError
from runstore.events import Checkpointed, Used
from runstore.history.checkpoints.catalog import Checkpoint, assembled
from runstore.history.state.attempts import Attempt
from runstore.history.state.metadata import INHERITED, RunMetadata
from runstore.history.state.reader import RunReader
from runstore.storage.blobs import digest_of
from runstore.values import fingerprints


def recorded(metadata: RunMetadata) -> Iterator[tuple[Attempt, Used]]:
    """Yield the inputs that the run's attempts have recorded, by rank and then in order."""
    for attempt in metadata.attempts.values():
        yield from ((attempt, e) for _, e in attempt.control_events if isinstance(e, Used))


def inputs(metadata: RunMetadata) -> Iterator[Used]:
    """Yield all that a run has consumed. What several ranks have recorded comes several times."""
    if forked := metadata.forked:
        inherited = (a for log, a in metadata.attempts.items() if log.attempt == INHERITED)
        shards = (e for a in inherited for _, e in a.control_events if isinstance(e, Checkpointed))
        parent = forked.parent
        yield Used(forked.time, parent, "fork", _of_shards(shards), parent, forked.step)
    yield from (used for _, used in recorded(metadata))


def of_checkpoint(checkpoint: Checkpoint) -> Used:
    """Describe a checkpoint as an input, under the id of its run."""
    shards = (shard.event for _, shard in sorted(assembled(checkpoint).shards.items()))
    run_id = checkpoint.run_id
    return Used(events.now(), run_id, "checkpoint", _of_shards(shards), run_id, checkpoint.step)


def of_artifact(artifact: fingerprints.Artifact) -> Used:
    """Describe an artifact as an input. None of its files is read."""
    root, run_id, folder, name, references = artifact
    if not (run := RunReader(root, run_id, control_only=True).read()):
        raise NotFoundError(f"there is no run {run_id!r} in {root}")
    hashes = {
        path.removeprefix(f"{folder}/"): _combined(saved.blobs)
        for path, (_, saved) in run.metadata.files.items()
        if path.startswith(f"{folder}/")
    }
    fingerprint = fingerprints.of_listing([*hashes.items(), *references.items()])
    return Used(events.now(), name, "artifact", fingerprint, run_id)


def _of_shards(shards: Iterable[Checkpointed]) -> str:
    return _combined([shard.state for shard in shards])


def _combined(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else digest_of("".join(digests).encode())
