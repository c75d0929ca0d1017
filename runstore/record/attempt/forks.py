"""Opening a run as a fork. A script that is started again finds its inheritance in place."""

from runstore.errors import ExistsError, InvalidError, StateError, storage_errors, warn
from runstore.events import Checkpointed, Restored, Rewound
from runstore.history.checkpoints.catalog import Checkpoint, refreshed, store_of
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.record.attempt.recorder import DiskRecorder
from runstore.record.request import Request
from runstore.storage import layout

_TRIES = 100


def check(request: Request, fork: Checkpoint) -> None:
    """Raise, before anything is written, unless the run can be this fork."""
    run = f"run {request.run_id!r}"
    if (store_of(fork), fork.run_id) == (request.root, request.run_id):
        raise InvalidError(f"{run} cannot fork itself: give the fork another id, or use restore()")
    overwrites = request.resume == "overwrite"
    existing = (
        None if overwrites else RunReader(request.root, request.run_id, control_only=True).read()
    )
    if not (existing and (forked := existing.metadata.forked)):
        if existing:
            _check_is_blank(existing)
        refreshed(fork)
    elif forked.parent != fork.run_id:
        raise ExistsError(f"{run} is a fork of {forked.parent!r}, not of {fork.run_id!r}")
    elif forked.step != fork.step and not request.rank:
        warn(f"{run} was forked at step {forked.step}, and goes on from there: not at {fork.step}")


def inherit(recorder: DiskRecorder, fork: Checkpoint) -> Snapshot:
    """Give the new run its parent's history and state, and return the run as it is then."""
    from runstore.history.maintenance import inheritance

    blob_writers = {area: recorder.blob_writer(area) for area in layout.AREAS}
    with storage_errors(f"fork {fork!r}"):
        for _ in range(_TRIES):
            if (child := recorder.read()).metadata.forked:  # by us, or by another rank
                for blob_writer in blob_writers.values():
                    recorder.release(blob_writer)
                return child
            _check_is_blank(child)
            inheritance.inherit(child, *refreshed(fork), blob_writers)
    raise StateError(f"cannot fork {fork!r}: others keep compacting the new run")


def _check_is_blank(run: Snapshot) -> None:
    control_events = (e for attempt in run.metadata.opened for _, e in attempt.control_events)
    has_trained = any(isinstance(e, Checkpointed | Restored | Rewound) for e in control_events)
    full = None if has_trained else RunReader(run.root, run.run_id).read()  # with all ranks
    if has_trained or (full and full.records.top_step(as_logged=True) is not None):
        raise ExistsError(
            f"run {run.run_id!r} has a history of its own, so it cannot become a fork: "
            "choose another id, or pass resume='overwrite'"
        )
