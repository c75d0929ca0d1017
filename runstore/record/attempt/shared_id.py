"""How the ranks of one job find one run, with no id and without talking to each other."""

import os
import re
import time
from collections import Counter
from itertools import count

from runstore.errors import InvalidError, StateError, StorageError, warn
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.record.attempt import elastic
from runstore.record.process.ranks import Place, number_in_env, process_group
from runstore.record.request import Request, id_from, random_id
from runstore.storage import layout
from runstore.storage.blobs import digest_of
from runstore.storage.log import lease
from runstore.storage.run_files import Contents
from runstore.values.config.plain import changed_keys

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_opened: Counter[str] = Counter()  # runs without an id, by project: every rank counts alike


def find(request: Request, place: Place) -> str | None:
    """Work out a run id that the other ranks, and the workers after a restart, arrive at too.

    Returns None if no other process needs to find the run, so that a random id will do.
    """
    if not place.launched and place.rank:
        raise InvalidError(f"rank {place.rank} needs the run's id: give every rank the same one")
    restarts = bool(number_in_env("TORCHELASTIC_MAX_RESTARTS"))
    may_resume = restarts and request.resume == "allow" and not request.remote
    if not place.launched or (place.world_size == 1 and not may_resume):
        return None
    id_file = _count_run(request)
    if id_file and restarts:
        for _ in range(_runs_skipped(request, id_file)):
            id_file = _count_run(request)
    if id_file and (earlier := id_file.read()):
        if restarts:
            return earlier
        if not request.rank:
            warn(
                f"torchrun has restarted its workers, and they start a new run. To resume one "
                f"such as {earlier!r}, pass --max-restarts to torchrun, or an id to init()."
            )
    launch, unique = _launch()
    number = id_file.number if id_file and restarts else _opened[request.project]
    latest, free = _latest_and_free(request, launch, number)
    run_id = latest if latest and _is_of_this_launch(request, latest, unique) else free
    if id_file:
        id_file.write(run_id)
    return run_id


def _count_run(request: Request) -> elastic.IdFile | None:
    _opened[request.project] += 1
    return elastic.IdFile.for_next_run(request)


def _runs_skipped(request: Request, id_file: elastic.IdFile) -> int:
    """Count the finished runs that a restarted script passes over, as a sweep does.

    Names and configs tell which run it means. They need not be equal, since they often hold the
    time or the rank, so the closest run is taken.
    """
    is_restart = id_file.read() is not None
    if is_restart:
        ids = (id_file.of_run(n).read() for n in count(id_file.number))
    else:  # this node may have replaced another
        ids = (_latest_and_free(request, _launch()[0], n)[0] for n in count(id_file.number))
    runs: list[Snapshot] = []
    while (run_id := next(ids)) and (run := elastic.try_read(request.root, run_id)):
        runs.append(run)
        if runs[0].status != "finished" or not _differences(request, runs[0]):
            return 0
    differences = [_differences(request, run) for run in runs]
    fewest = min(differences, default=0)
    if fewest and all(run.status == "finished" for run in runs):
        return len(runs) if is_restart else 0
    if fewest and is_restart and differences.count(fewest) > 1:
        raise StateError(
            "torchrun has restarted its workers, and neither the name nor the config tells which "
            f"of the runs {[run.run_id for run in runs]} to reopen: give each run an id"
        )
    return differences.index(fewest) if runs else 0


def _differences(request: Request, run: Snapshot) -> int:
    """Count the config keys, and the name, that the request would change."""
    config = run.metadata.given.get(request.rank, run.metadata.logged_config)
    name = request.labels.name
    is_renamed = name is not None and not request.timestamp and name != run.metadata.name
    return len(changed_keys(config, request.config)) + is_renamed


def _latest_and_free(request: Request, launch: str, number: int) -> tuple[str | None, str]:
    """Give the latest id in use for a launch's run of that number, and the next free one.

    Launches that cannot be told apart take the ids in turn, so only the latest may be ours.
    """
    is_elastic = number_in_env("TORCHELASTIC_MAX_RESTARTS")  # then nodes may come and go
    key = f"{launch}/{None if is_elastic else request.world_size}/{request.project}/{number}"
    ids = (id_from(bytes.fromhex(digest_of(f"{key}/{n}".encode()))) for n in count())
    latest = None
    while Contents.of(layout.run_folder(request.root, free := next(ids))).names:
        latest = free
    return latest, free


def _is_of_this_launch(request: Request, run_id: str, unique: bool) -> bool:
    try:
        run = RunReader(request.root, run_id, control_only=True).read()
    except StorageError:
        return False
    if run is None:  # being made, or deleted
        return not Contents.of(layout.run_folder(request.root, run_id)).pointers
    lacks_us = not run.metadata.newest(request.rank)
    may_be_restart = run.status != "finished" and number_in_env("TORCHELASTIC_MAX_RESTARTS")
    if may_be_restart and (since := elastic.agent_start()):
        starts = [a.started for a in run.metadata.trainings if a.started]
        # Peers that are starting need no comparison of clocks.
        alike = all(started.world_size == request.world_size for started in starts)
        if lacks_us and alike and run.status == "running":
            return True
        nodes = number_in_env("GROUP_WORLD_SIZE") or 1
        return elastic.is_of_this_launch(request, run, since, nodes)
    if number_in_env("TORCHELASTIC_RESTART_COUNT"):  # no agent is seen, or the run is finished
        return unique or run.status != "finished"
    last = max(cursor.time for cursor in run.cursors.values()) / 1e6
    just_done = run.status == "finished" and time.time() - last < lease.LEASE
    return lacks_us and (unique or run.status == "running" or just_done)


def _launch() -> tuple[str, bool]:
    """What the ranks have in common, and whether no other launch has it too."""
    env = os.environ
    name = env.get("TORCHELASTIC_RUN_ID", "")
    if _UUID.fullmatch(name):  # torchrun's own choice, and the same after an elastic restart
        return name, True
    if number_in_env("TORCHELASTIC_MAX_RESTARTS") and name not in ("", "none"):
        return f"{name}/{env.get('SLURM_JOB_ID')}", False  # the address may move at a restart
    if not number_in_env("TORCHELASTIC_MAX_RESTARTS") and (distributed := process_group()):
        # The first rank to get here sets it. Nobody waits for anybody.
        store = distributed.distributed_c10d._get_default_store()
        return store.compare_set("runstore/launch", "", random_id()).decode(), True
    shared = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
    return "/".join([name, *(env.get(variable, "") for variable in shared)]), False
