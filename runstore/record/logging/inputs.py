"""Recording what a run consumes, once, and warning if a resume finds it changed."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from runstore import events
from runstore.errors import InvalidError, check_type, warn
from runstore.events import Used
from runstore.history.checkpoints import lineage
from runstore.history.checkpoints.catalog import Checkpoint
from runstore.history.state.attempts import Attempt
from runstore.record.attempt.recorder import Recorder
from runstore.values import fingerprints
from runstore.values.fingerprints import Artifact
from runstore.values.scalars import as_path, as_text, checked_text


class Inputs:
    """Records the inputs of one attempt."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._names: dict[object, str] = {}  # by path or fingerprint: those that were not given
        self._used: dict[str, str] = {}  # by name: the fingerprints that this attempt has seen
        self._left_to_rank_0: dict[str, Path] = {}

    def use(self, what: object, name: object) -> str | None:
        """Record a checkpoint, a path or a drop-in's artifact, and return its fingerprint."""
        self._recorder.check_open()
        rule = "use() takes a Checkpoint, or the path of a file or folder"
        check_type(what, Checkpoint | Artifact | str | os.PathLike, rule)
        if (given := None if name is None else checked_text(name, "name")) == "":
            raise InvalidError("an input's name must not be empty")
        if what == "":  # as from a variable that is not set; it would mean the working directory
            raise InvalidError("use() was given an empty path")
        if self._recorder.disabled:
            return None
        if isinstance(what, Checkpoint | Artifact):
            used = (
                lineage.of_artifact(what)
                if isinstance(what, Artifact)
                else lineage.of_checkpoint(what)
            )
            return self._record(replace(used, name=given or self._name(used.fingerprint, used)))
        path = as_path(what)
        given = given or self._name(path, path)
        # Ranks nearly always share their data, so only one reads it.
        rank = self._recorder.request.rank
        if rank and not (given in self._earlier and self._earlier[given][0].log.rank == rank):
            self._left_to_rank_0[given] = path
            return None
        return self._use_path(path, given)

    def finish(self) -> None:
        """Record the paths that rank 0 has turned out not to use, such as this rank's own shard."""
        waiting, self._left_to_rank_0 = self._left_to_rank_0, {}
        if waiting:
            for _, used in self._recorded():
                waiting.pop(used.name, None)
            for name, path in waiting.items():
                self._use_path(path, name)

    def after_fork(self) -> None:
        """Leave the waiting paths to the parent."""
        self._left_to_rank_0 = {}

    @cached_property
    def _earlier(self) -> dict[str, tuple[Attempt, Used]]:
        """The last input of each name. This rank's own go before those of other ranks."""
        request = self._recorder.request
        counting = (pair for pair in self._recorded() if request.attached or not pair[0].attached)
        own_last = sorted(counting, key=lambda pair: pair[0].log.rank == request.rank)
        return {used.name: (attempt, used) for attempt, used in own_last}

    def _recorded(self) -> Iterator[tuple[Attempt, Used]]:
        if run := self._recorder.read():
            yield from lineage.recorded(run.metadata)

    def _name(self, identity: object, what: Path | Used) -> str:
        """Return the default name, which is numbered if another input of this attempt has it."""
        if identity not in self._names:
            stem = as_text(what.name) or "data"
            taken = {*self._names.values(), *self._used, *self._left_to_rank_0}
            self._names[identity] = next(name for name in _numbered(stem) if name not in taken)
        return self._names[identity]

    def _use_path(self, path: Path, name: str) -> str:
        fingerprint = fingerprints.of_path(path, self._recorder.request.root)
        kind = "folder" if path.is_dir() else "file"
        return self._record(Used(events.now(), name, kind, fingerprint))

    def _record(self, used: Used) -> str:
        request, last = self._recorder.request, self._used.get(used.name)
        if last is None and used.name in self._earlier:
            attempt, before = self._earlier[used.name]
            last = before.fingerprint
            is_resume = attempt.log.rank == request.rank and not request.attached
            # A run that loads what it has saved itself finds something newer each time.
            is_other = last != used.fingerprint and used.source_run_id != request.run_id
            if is_other and is_resume and not self._was_a_namesake(used):
                warn(
                    f"the input {used.name!r} of run {request.run_id!r} has changed since attempt "
                    f"{attempt.log.attempt}: it was {_worded(before)}, and is {_worded(used)}"
                )
        elif last is None and not request.attached:
            self._tell_if_in_place_of_another(used)
        if last != used.fingerprint:
            self._recorder.write_control(used)
        self._used[used.name] = used.fingerprint
        return used.fingerprint

    def _was_a_namesake(self, used: Used) -> bool:
        """Whether only the order has changed, in which inputs of one default name are numbered."""
        return any(
            before.fingerprint == used.fingerprint and _stem(name) == _stem(used.name)
            for name, (_, before) in self._earlier.items()
        )

    def _tell_if_in_place_of_another(self, used: Used) -> None:
        """Tell of a new input that comes before an earlier one. It may only be the next shard."""
        for name, (attempt, before) in self._earlier.items():
            if name not in self._used and before.kind == used.kind:
                if before.fingerprint != used.fingerprint:
                    self._recorder.request.notify(
                        f"the input {used.name!r} is new: attempt {attempt.log.attempt} used "
                        f"{name!r}"
                    )
                return


def _numbered(stem: str) -> Iterator[str]:
    return (f"{stem} ({number})" if number > 1 else stem for number in count(1))


def _stem(name: str) -> str:
    """Undo `_numbered`."""
    return re.sub(r" \(\d+\)$", "", name)


def _worded(used: Used) -> str:
    source = f" of run {used.source_run_id!r}" if used.source_run_id else ""
    step = "" if used.source_step is None else f" at step {used.source_step}"
    return f"the {used.kind} {used.fingerprint[:12]}{source}{step}"
