"""`init`, which opens a run, and `prepare`, which readies one for a job."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from runstore import hydra_jobs, naming
from runstore.errors import first_few, warn
from runstore.events import Objective
from runstore.history.checkpoints.catalog import Checkpoint
from runstore.history.checkpoints.retention import Keep
from runstore.history.checkpoints.scoring import Scorer
from runstore.history.maintenance.editing import check_project, labels_of
from runstore.history.state.metadata import INHERITED, RunMetadata
from runstore.history.state.snapshot import Snapshot
from runstore.printing import notify
from runstore.record import hydra_runs, notebooks
from runstore.record import request as requests
from runstore.record.attempt import forks, shared_id
from runstore.record.attempt.recorder import DiskRecorder, Recorder, WithdrawnError
from runstore.record.attempt.takeover import BeingWrittenError
from runstore.record.logging import display
from runstore.record.process import exits, ranks, rehearsal
from runstore.record.request import Request, Resume
from runstore.record.run import Run
from runstore.storage.run_files import Log
from runstore.values.config.plain import changed_keys, merged, news, plain_config
from runstore.values.masking import Mask, aws_credentials
from runstore.values.scalars import checked_texts

_is_first = True  # only a process's first run takes its id from the environment


def init(
    project: str = "default",
    name: str | None = None,
    config: object = None,
    *,
    id: str | None = None,
    store: str | os.PathLike[str] | None = None,
    remote: str | os.PathLike[str] | None = None,
    resume: Resume = "allow",
    tags: Iterable[str] | None = None,
    group: str | None = None,
    notes: str | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    keep: Keep | None = None,
    fork: Checkpoint | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    capture: bool | Iterable[str] = True,
    source_ignore: Iterable[str] = (),
    secrets: Iterable[str] = (),
    check_resume: bool = True,
    timestamp: bool = False,
    confirm: bool = False,
    echo: bool = False,
    temporary: bool = False,
    disabled: bool = False,
    quiet: bool = False,
) -> Run:
    """Open a run, or a new attempt of the run that has this id.

    In a Hydra job, the run takes its config, group and status from the job. In a notebook, it
    first ends an attempt of this run that is still open, and a run that this cell opened before.

    Args:
        project: What the run belongs to. An id of another project raises.
        name: Free text. The default is the id.
        config: A dict, Namespace, dataclass or similar, or a YAML, JSON or TOML file. It merges
            into earlier attempts' config.
        id: Letters, digits, ".", "_" and "-". The default is $RUNSTORE_RUN_ID for the first run
            of a process, and otherwise random.
        store: A folder. The default is $RUNSTORE_DIR, or else ./runstore-data.
        remote: Another store, a folder or "s3://bucket/prefix". The run is pulled from there if it
            exists, and pushed there in the background.
        resume: If the id exists, "allow" opens a new attempt, "never" raises, and "overwrite"
            starts afresh. "must" raises if it does not exist. "attach" adds records beside or
            after the training, and leaves its status alone.
        tags, group, notes: Labels. Those not given stay as they were.
        maximize, minimize: The metric that decides which checkpoint is best.
        keep: Which checkpoints stay. The default is all.
        fork: A checkpoint of another run, whose history, config and state this run inherits.
        rank, world_size: For several processes that write one run. The defaults come from
            torch.distributed or torchrun, whose ranks share a run even without an id.
        capture: What is recorded unasked: all, nothing, or some of "provenance", "source",
            "console" and "system".
        source_ignore: Patterns as in .gitignore, for files to keep out of the source snapshot.
        secrets: Texts, such as API keys, to hide in all that is recorded unasked.
        check_resume: Warn if a resume is not exact, or if a checkpoint lacks what a resume needs.
            RUNSTORE_CHECK_RESUME=0 turns it off too.
        timestamp: End a new run's name in the date and time.
        confirm: Print the config, and on a terminal ask whether to start.
        echo: Print each log() call.
        temporary: Record into a store of its own, which is removed when the run ends.
        disabled: Give a run with the same interface that writes nothing.
        quiet: Print nothing but warnings.
    """
    global _is_first
    if id is None and _is_first:
        id = os.environ.get("RUNSTORE_RUN_ID") or None
    if plan := rehearsal.plan():
        store, remote, keep, confirm = plan.store, None, None, False
        resume = "allow" if resume == "must" else resume
    place = ranks.place_of(rank, world_size)
    request = Request(
        root=naming.locate(store),
        run_id=requests.random_id() if id is None else naming.check_id(id),
        project=check_project(project),
        resume=requests.check_mode(resume, id),
        rank=place.rank,
        world_size=place.world_size,
        labels=requests.with_objective(labels_of(name, group, notes, tags), maximize, minimize),
        config={} if config is None else plain_config(config, one_event=True),
        quiet=quiet,
        keep=requests.check_keep(keep),
        fork=requests.check_fork(fork, resume),
        capture=requests.check_capture(capture),
        source_ignore=tuple(checked_texts(source_ignore, "source_ignore") or ()),
        check_resume=bool(plan) or (check_resume and os.getenv("RUNSTORE_CHECK_RESUME") != "0"),
        echo=echo,
        timestamp=timestamp,
        mask=Mask.of([*(checked_texts(secrets, "secrets") or ()), *aws_credentials()]),
    )
    job = hydra_jobs.current()
    if not disabled:
        request = requests.with_remote(request, remote, id is not None, temporary)
    if confirm and not request.rank:
        shown = hydra_runs.config_of(job, request) if job and config is None else request.config
        display.confirm(shown, may_ask=request.world_size == 1)
    if temporary and not disabled:
        import tempfile

        folder = Path(tempfile.mkdtemp(prefix="runstore-"))
        request = replace(
            request, root=folder, resume="allow", rank=0, world_size=1, temporary=True
        )
    lacks_id = id is None and not (disabled or temporary)
    if disabled:
        run = _disabled(hydra_runs.with_job(request, job, config is not None) if job else request)
    elif lacks_id and job and hydra_runs.may_be_requeued(request, place):
        run = _opened_for_scheduler(request, config, job)
    else:
        if lacks_id and (shared := shared_id.find(request, place)):
            request = replace(request, run_id=shared)
        notebooks.end_replaced(request)
        run = _opened(request, config, job)
    _is_first = False
    return run


def prepare(
    project: str = "default",
    name: str | None = None,
    config: object = None,
    *,
    id: str | None = None,
    store: str | os.PathLike[str] | None = None,
    tags: Iterable[str] | None = None,
    group: str | None = None,
    notes: str | None = None,
    source_ignore: Iterable[str] = (),
) -> str:
    """Store a run's labels, config and source, with the status "queued". Returns its id.

    The job opens it with `init(project, id=...)`. The arguments are as for `init`.
    """
    request = Request(
        root=naming.locate(plan.store if (plan := rehearsal.plan()) else store),
        run_id=requests.random_id() if id is None else naming.check_id(id),
        project=check_project(project),
        resume="allow",
        rank=0,
        world_size=1,
        labels=labels_of(name, group, notes, tags),
        config={} if config is None else plain_config(config, one_event=True),
        quiet=True,
        capture=frozenset({"provenance", "source"}),
        source_ignore=tuple(checked_texts(source_ignore, "source_ignore") or ()),
        queued=True,
        mask=Mask.of(aws_credentials()),
    )
    _opened(request, config).finish()
    return request.run_id


def _disabled(request: Request) -> Run:
    name = request.labels.name or request.run_id
    return Run(Recorder(request), name, request.config, request.labels.objective)


def _opened_for_scheduler(request: Request, config: object, job: hydra_jobs.Job) -> Run:
    """Open a run under an id that the job arrives at again when it is requeued."""
    ids = hydra_runs.ids(request, job)
    while True:
        try:
            return _opened(replace(request, run_id=next(ids), has_new_id=False), config, job)
        except BeingWrittenError:  # the job has started the same command twice at once
            if request.world_size != 1:
                raise


def _opened(request: Request, config: object, job: hydra_jobs.Job | None = None) -> Run:
    while True:
        recorder = DiskRecorder(request)
        recorder.remote_sync.fetch()
        if job:  # only now is it known what the run has
            recorder.request = hydra_runs.with_job(request, job, config is not None)
        if request.fork:
            forks.check(request, request.fork)
        try:
            run = _started(recorder, config, job)
            if not request.queued:
                notebooks.note(run)
            if job:
                hydra_runs.end_with(job, run)
            return run
        except WithdrawnError:
            continue
        except BaseException as error:
            # The caller gets no run to finish, and in a notebook will want to try again.
            recorder.abandon(exits.by_exception(error))
            raise


def _started(recorder: DiskRecorder, config: object, job: hydra_jobs.Job | None) -> Run:
    request = recorder.request
    before, now = recorder.open()
    earlier_config = before.metadata.logged_config if before and recorder.resumed else {}
    if request.fork and not now.metadata.forked:
        now = forks.inherit(recorder, request.fork)
    if request.fork and not recorder.resumed:
        earlier_config = now.metadata.attempts[Log(0, INHERITED)].config
    if request.speaks:
        verb = "attached to" if request.resume == "attach" else "recording"
        attempt = f", attempt {recorder.attempt}" if recorder.resumed else ""
        where = f"{request.root} and {request.remote}" if request.remote else request.root
        notify(f"{verb} run {request.run_id}{attempt} in {where}")
    metadata = now.metadata
    given = news(before.metadata.given.get(request.rank, {}) if before else {}, request.config)
    # Ranks may differ, and keep their own. A correction must not change what the script trains.
    own_config = merged(metadata.logged_config, given)
    run = Run(recorder, metadata.name or request.run_id, own_config, metadata.logged_objective)
    if isinstance(config, str | os.PathLike) and not request.rank:
        run.save(config)
    _tell_of_corrections(request, metadata)
    for message in now.damage_reports():
        warn(message)
    if before and not request.rank:
        _warn_of_new_objective(before, now)
    if not request.rank and (changed := changed_keys(earlier_config, given)):
        message = f"the config of run {run.id!r} has changed: {', '.join(changed)}"
        if recorder.resumed and job and job.sweep:
            message += ". If the jobs of a sweep share this id, give each its own, or none."
        elif now.assembly.loadable:
            message += (
                ". A restore brings back the checkpoint's settings, such as the learning rate, "
                "unless it is restore(new_hyperparameters=True)."
            )
        # A fork is made to change something, and restore() warns if it undoes that.
        (request.notify if request.fork and not recorder.resumed else warn)(message)
    return run


def _tell_of_corrections(request: Request, metadata: RunMetadata) -> None:
    names, objective = metadata.key_names, metadata.logged_objective
    shown = names.as_shown()
    said = [f"{key!r} is " + (f"shown as {new!r}" if new else "hidden") for key, new in shown]
    if metadata.config_corrections:
        changed = changed_keys(metadata.logged_config, metadata.config)
        said += [f"run.config keeps the script's own {key!r}" for key in changed]
    if said:
        request.notify(f"run {request.run_id} has corrections: {first_few(said, 5)}")
    if objective and names.of(objective.key).hidden and not request.rank:
        warn(
            f"the objective {objective.key!r} of run {request.run_id!r} is a hidden key, so its "
            "values at a checkpoint's step give no score. Show it again with `runstore edit --key`."
        )


def _warn_of_new_objective(before: Snapshot, now: Snapshot) -> None:
    def worded(objective: Objective | None) -> str:
        return f"{objective.mode}imize={objective.key!r}" if objective else "none"

    old, new = before.metadata.objective, now.metadata.objective
    if old != new and any(map(Scorer(now).was_judged_otherwise, now.assembly.whole)):
        warn(
            f"the objective of run {now.run_id!r} has changed from {worded(old)} to {worded(new)}. "
            "Scores of another key no longer count, and Keep frees no checkpoint that was saved "
            "for another objective."
        )
