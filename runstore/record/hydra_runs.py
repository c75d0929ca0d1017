"""What a run takes from the Hydra job that opens it: group, config, overrides, id and status."""

import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import msgspec

from runstore.events import Ended, HydraJob
from runstore.history.checkpoints.catalog import store_of
from runstore.history.state.snapshot import Snapshot
from runstore.hydra_jobs import Job
from runstore.record.attempt.elastic import try_read
from runstore.record.capture.provenance import without_secrets
from runstore.record.process import exits
from runstore.record.process.ranks import Place, number_in_env
from runstore.record.request import Request, id_from
from runstore.record.run import Run
from runstore.storage.blobs import digest_of
from runstore.values.config.plain import plain_config
from runstore.values.masking import HIDDEN, is_secret_name
from runstore.values.scalars import as_text

_FIRST_START = "restart 0"

# Runs that have outlived their jobs in a global variable, each with the end of its job.
_kept: dict[Run, Ended] = {}
_passed: set[tuple[object, str]] = set()  # the stores and ids that `ids` need not look at again


def config_of(job: Job, request: Request) -> dict[str, Any]:
    """Return the job's config without its secrets, since it is recorded unasked."""

    def shown(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: shown(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [shown(item, name) for item in value]
        if isinstance(value, str) and value:
            return HIDDEN if is_secret_name(name) else without_secrets([value])[0]
        return value

    return dict(request.mask.config(shown(plain_config(job.config(), one_event=True))))


def with_job(request: Request, job: Job, has_config: bool) -> Request:
    """Add the job's overrides to a request, and its sweep and config where the run lacks them.

    A config that the run has from elsewhere stays: an evaluation script must not replace it.
    """
    run = None if request.resume == "overwrite" else try_read(request.root, request.run_id)
    source = run
    if request.fork and not run:
        source = try_read(store_of(request.fork), request.fork.run_id)
    name, labels = as_text(job.name), request.labels
    is_training = request.resume != "attach"
    configures = is_training and not has_config and _takes_config(source, name)
    if is_training and labels.group is None and not (run and run.metadata.group):
        labels = msgspec.structs.replace(labels, group=job.sweep and as_text(job.sweep))
    overrides = without_secrets([request.mask.text(as_text(each)) for each in job.overrides])
    return replace(
        request,
        labels=labels,
        config=config_of(job, request) if configures else request.config,
        hydra=HydraJob(name, tuple(overrides), configures, _start()),
    )


def may_be_requeued(request: Request, place: Place) -> bool:
    """Whether a scheduler may start this process again, and `ids` can then find its run."""
    workers = sys.modules.get("multiprocessing")
    if request.resume != "allow" or (workers and workers.parent_process()):
        return False
    if number_in_env("TORCHELASTIC_MAX_RESTARTS"):  # see `shared_id`
        return False
    # Only under submitit is a job one command, so that ranks cannot mistake each other.
    are_found = place.launched and "SUBMITIT_EXECUTOR" in os.environ
    return _start() is not None and (place.world_size == 1 or are_found)


def ids(request: Request, job: Job) -> Iterator[str]:
    """Yield the ids that a job may take for a run, in an order that is the same after a requeue.

    Runs that nothing else tells apart take them in turn.
    """
    env = os.environ.get
    key: list[object] = [env("SLURM_CLUSTER_NAME"), env("SLURM_JOB_ID"), request.project]
    key += [env("SUBMITIT_FOLDER"), env("SUBMITIT_LOCAL_JOB_ID")]
    if request.world_size == 1:  # ranks may differ in all of these
        key += [env("SLURM_PROCID"), env("SUBMITIT_LOCAL_GLOBALID"), job.name, job.overrides]
        key += [request.labels.name, request.config]
    for number in count():
        run_id = id_from(bytes.fromhex(digest_of(ascii([*key, number]).encode())))
        if (request.root, run_id) in _passed:
            continue
        _passed.add((request.root, run_id))
        run = try_read(request.root, run_id)
        if run is None or _may_reopen(run, request.rank):
            if run is None and number_in_env("SLURM_RESTART_COUNT") and not request.remote:
                request.notify("the job was requeued, but has no checkpoint of this run to resume")
            yield run_id


def end_with(job: Job, run: Run) -> None:
    """Give the run its job's status. In a sweep it ends with the job, and else with the process."""
    job.at_end(partial(_end if job.sweep else _expect_failure, run))


def _expect_failure(run: Run, error: BaseException | None) -> None:
    if error and run.is_open:
        exits.expect(run, exits.by_exception(error))


def _end(run: Run, error: BaseException | None) -> None:
    _kept[run] = exits.by_exception(error)
    for each, ended in list(_kept.items()):
        if each.is_open and _is_global(each):  # the script may go on with it
            exits.expect(each, ended)
        else:
            del _kept[each]
            if each.is_open:
                each._end(ended)


def _is_global(run: Run) -> bool:
    """Whether a module or a class has the run as a variable."""
    holders = (holder for holder in gc.get_referrers(run) if isinstance(holder, dict))
    return any("__builtins__" in holder or "__module__" in holder for holder in holders)


def _takes_config(run: Snapshot | None, name: str) -> bool:
    if not (run and run.metadata.config):
        return True
    jobs = (attempt.started and attempt.started.hydra for attempt in run.metadata.trainings)
    return any(job and job.configures and job.name == name for job in jobs)


def _may_reopen(run: Snapshot, rank: int) -> bool:
    """Whether another rank has just chosen the run, or an earlier start has left a checkpoint.

    With no checkpoint, a script trains from the beginning, which must not extend the old curves.
    """
    jobs = [(a.log.rank, a.started and a.started.hydra) for a in run.metadata.trainings]
    if ranks := {each for each, job in jobs if job and job.start == _start()}:
        return rank not in ranks
    if "SUBMITIT_LOCAL_JOB_ID" in os.environ and not run.metadata.newest(rank):
        return True  # there, each rank has a start of its own
    return _start() != _FIRST_START and bool(run.assembly.loadable)


def _start() -> str | None:
    """Return what tells this start of a scheduler's job from its others. None without one."""
    if "SUBMITIT_LOCAL_JOB_ID" in os.environ:
        return f"process {os.getpid()}"
    if "SLURM_JOB_ID" in os.environ:
        return f"restart {number_in_env('SLURM_RESTART_COUNT') or 0}"
    return None
