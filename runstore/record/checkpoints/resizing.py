"""Restoring a checkpoint that a job of another world size has saved.

Sharded tensors are redistributed as they are read. This is about all the rest: the generators, the
place in the data, and whatever else each rank has had for itself.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runstore.errors import first_lines, warn
from runstore.history.checkpoints.loading import GLOBALS, CheckpointReader, ReadState
from runstore.history.state.assembly import AssembledCheckpoint
from runstore.history.state.metadata import RunMetadata
from runstore.record.checkpoints import cycling
from runstore.record.request import Request
from runstore.storage.blobs import digest_of
from runstore.storage.run_files import Log
from runstore.values.live import generators, modules
from runstore.values.state import tensors, tree

_SHOWN = 5  # paths in a warning


def world_size_of(saved: AssembledCheckpoint, metadata: RunMetadata) -> int | None:
    """The world size of the job that saved a checkpoint. A fork knows only its parent's shards."""
    leader = saved.leader
    started = metadata.attempts[Log(0, leader.at.attempt)].started
    if leader.event.ranks > 1:
        return leader.event.ranks
    return started.world_size if started else len(saved.shards)


class Resize:
    """Adapts what one rank has read of a checkpoint that `before` ranks ran to."""

    def __init__(self, source: CheckpointReader, request: Request, before: int) -> None:
        self._source, self._request, self._before = source, request, before
        self._is_new = request.rank >= before and len(source.ranks) == before
        self._own_paths: list[str] = []  # at which the ranks' states differ, and that is lost
        self._has_cycle = False

    def adapt(self, read: ReadState) -> None:
        """Change the state to suit this rank. It touches no object."""
        seeded = self._seed(read) if self._is_new else {}
        for name, (stored, own) in read.states.items():
            compares = self._is_new or not self._request.rank
            paths = self._source.differences(name) if compares else []
            if self._is_new:  # a generator that was the same on all ranks stays so
                read.states[name] = stored, own or (self._before > 1 and not paths)
            for target, state, path in _objects_in(read.objects[name], stored, name):
                if isinstance(target, cycling.Cycle):
                    self._has_cycle = True
                    is_shared = not any(p.startswith(f"{path}['now']") for p in paths)
                    cycling.rescale(target, state, seeded, is_shared or not self._is_new)
                    if state["length"] is None:
                        self._own_paths.append(path)
                elif modules.is_stateful_loader(target):
                    self._own_paths.append(path)
                elif not generators.access_to(target):
                    continue
                paths = [p for p in paths if not f"{p}[".startswith(f"{path}[")]
            self._own_paths += paths
        if not self._request.rank and self._request.world_size:
            self._own_paths += self._source.names_beyond(self._request.world_size)

    def announce(self) -> None:
        """Say what the ranks have got. Only rank 0 does."""
        if self._request.rank or not (now := self._request.world_size):
            return
        before, facts = self._before, ["Ranks that saved their generators have them back"]
        if now > before:
            facts[0] += (
                ", and new ranks get seeds of their own where the ranks differed"
                if len(self._source.ranks) == before
                else ", and the others keep the script's seeds"
            )
        if self._has_cycle:
            facts.append("cycle() goes on at the same fraction of its epoch")
        self._request.notify(
            f"the world size was {before} and is now {now}, so training will not go on exactly as "
            f"it would have. {'. '.join(facts)}."
        )
        if self._own_paths:
            paths = ", ".join(first_lines(self._own_paths, _SHOWN, "more"))
            outcome = (
                f"Ranks from {before} up get rank 0's"
                if now > before
                else f"That of ranks from {now} up is left out"
            )
            warn(
                f"each rank had a state of its own in {paths}, which cannot be spread over another "
                f"number of ranks. {outcome}."
            )

    def _seed(self, read: ReadState) -> dict[str, Any]:
        """Give a new rank its global generators, and return those that are its own."""
        read.globals = states = self._source.leaders_globals()
        paths = self._source.differences(GLOBALS)
        seeded = {}
        for kind in list(states):
            if self._before == 1 or any(path.startswith(f"[{kind!r}]") for path in paths):
                state = states.pop(kind)
                if (new := _seeded(kind, state, _seed_from(state, self._request.rank))) is not None:
                    states[kind] = seeded[kind] = new
        return seeded


def _objects_in(target: Any, state: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Yield what is in registered containers, each with its stored state and its path."""
    if isinstance(target, Mapping) and isinstance(state, Mapping):
        for key in (key for key in target if key in state):
            yield from _objects_in(target[key], state[key], f"{path}[{key!r}]")
    elif isinstance(target, list | tuple) and isinstance(state, list | tuple):
        for index, (item, stored) in enumerate(zip(target, state, strict=False)):
            yield from _objects_in(item, stored, f"{path}[{index}]")
    else:
        yield target, state, path


def _seed_from(state: Any, rank: int) -> int:
    """A seed that depends on rank 0's generator, so that it repeats only if the training does."""
    leaves = tree.named_leaves(state, ".").values()
    data = b"".join(np.asarray(leaf).tobytes() for leaf in leaves if leaf is not None)
    return int(digest_of(b"%d %b" % (rank, data))[:8], 16)


def _seeded(kind: str, state: Any, seed: int) -> Any:
    """The state of a global generator that has this seed. None leaves it as the script set it."""
    if kind == "python":
        return random.Random(seed).getstate()
    if kind == "numpy":
        return np.random.RandomState(seed).get_state(legacy=False)
    if kind == "torch":
        return tensors.import_torch().Generator().manual_seed(seed).get_state()
    if kind in ("cuda", "xpu") and getattr(torch := tensors.import_torch(), kind).is_available():
        return [torch.Generator(kind).manual_seed(seed).get_state()] * len(state)
    return None
