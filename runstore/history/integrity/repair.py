"""Mending what verification finds. No damaged byte is destroyed: its file is quarantined first.

Each remedy is one atomic step, after which the run is examined again. So a repair may be killed,
and may run beside writers and other repairs.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec

from runstore import events
from runstore.errors import StorageError, decoding, storage_errors, warn
from runstore.events import Dropped
from runstore.history.format.commit import Damage
from runstore.history.format.generations import GenerationPointer, Generations
from runstore.history.integrity import rebuilding, verification
from runstore.history.integrity.verification import Finding, Problem, Remedy, Verifier
from runstore.history.maintenance import compaction, editing
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, layout, pins, quarantine, regular, run_files
from runstore.storage import root as roots

_TRIES = 3  # of a remedy that leaves its problem there, as when a compaction got in first
_GUESSED = "it is not known whether the run was deleted or brought back: its newest version counts"


def repair(root: Path, verifier: Verifier) -> list[Problem]:
    """Mend what can be mended. Returns the problems that were repaired, and those that are left."""
    problems = [_mend_marker(root, problem) for problem in verification.marker_problems(root)]
    for run_id in layout.run_ids(root):
        problems += _repair_run(root, run_id, verifier)
    return problems


def _mend_marker(root: Path, problem: Problem) -> Problem:
    quarantine.add(problem.path)
    roots.rewrite_marker(root)
    return replace(problem, cost=None, repaired=True)


def _repair_run(root: Path, run_id: str, verifier: Verifier) -> list[Problem]:
    tried: list[Problem] = []
    mended: dict[Path, Problem] = {}
    while True:
        findings = verifier.examine(run_id)
        due = [f for f in findings if f.remedy and tried.count(f.problem) < _TRIES]
        if not due:
            break
        remedy = next(r for r in get_args(Remedy) if any(f.remedy == r for f in due))
        chosen = [finding for finding in due if finding.remedy == remedy]
        chosen = chosen[:1] if remedy == "part" else chosen
        tried += (finding.problem for finding in chosen)
        try:
            folder = layout.run_folder(root, run_id)
            with decoding(folder), storage_errors(f"write to {folder}"):
                _apply(root, run_id, remedy, chosen)
                pins.flag_change(root, run_id)  # a checkpoint that was replaced may count again
        except StorageError as error:
            warn(f"run {run_id!r} is not repaired: {error}")
            findings = verifier.examine(run_id)
            break
        cost = _GUESSED if remedy == "pointer" else None
        for problem in (finding.problem for finding in chosen):
            mended.setdefault(problem.path, replace(problem, cost=cost, repaired=True))
    left = [finding.problem for finding in findings]
    paths = {problem.path for problem in left}
    return [*(problem for path, problem in mended.items() if path not in paths), *left]


def _apply(root: Path, run_id: str, remedy: Remedy, findings: list[Finding]) -> None:
    paths, run = [finding.problem.path for finding in findings], findings[0].run
    if remedy == "copy":
        for path in paths:
            quarantine.add(path)
            fs.publish(path, [verification.as_written(regular.read(path))])
    elif remedy == "pointer":
        quarantine.add(paths[0])
        blank = Generations(run_files.Contents.of(paths[0].parent), GenerationPointer())
        if run_files.pointer(paths[0].parent, blank.contents.pointers[-1]) == paths[0]:
            blank.decide(blank.current, deleted=not blank.current)
    elif remedy == "commit":
        rebuilding.rebuild_commit(root, run_id, paths[0])
    elif remedy == "log":
        compaction.compact(root, run_id)  # which records the loss, and quarantines the segment
    elif run and remedy == "part":
        rebuilding.replace_part(run, next(p for p in run.commit.parts if p.name == paths[0].name))
    elif run and remedy == "blob":
        _drop(run, findings)
    elif run:
        over = {finding.note for finding in findings}
        _record(run, [damage for damage in run.commit.damage if damage not in over])


def _drop(run: Snapshot, findings: list[Finding]) -> None:
    """Record the loss, and then drop the checkpoints, so that the one before each is used."""
    notes = list(run.commit.damage)
    for problem in (finding.problem for finding in findings):
        quarantine.add(problem.path)
        file = Path(os.path.relpath(problem.path, run.files.folder)).as_posix()
        notes.append(Damage(file, f"{problem.fault}; {problem.cost}"))
    if not _record(run, list(dict.fromkeys(notes))):
        return
    if checkpoints := sorted({at for finding in findings for at in finding.checkpoints}):
        dropped = Dropped(events.now(), tuple(checkpoints), void=True)
        editing.edit(run.root, run.run_id, dropped, run.files.generation)


def _record(run: Snapshot, damage: list[Damage]) -> bool:
    """Publish a commit with this list of damage. Returns False if another commit came first."""
    old = run.commit
    new = msgspec.structs.replace(old, number=old.number + 1, damage=tuple(damage))
    return compaction.publish(run, new, [])
