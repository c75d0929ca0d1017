"""Reading a checkpoint's state, all of it checked before any object is touched."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from runstore.errors import MismatchError, not_found
from runstore.history.checkpoints import per_rank
from runstore.history.state.assembly import AssembledCheckpoint
from runstore.storage.blobs import Blobs
from runstore.values.live import generators, live_objects
from runstore.values.state.manifest import Manifest
from runstore.values.state.resharding import Tensor

GLOBALS = ""  # the name under which the global generators are stored; no keyword can be it


class ReadState:
    """State that has been read and verified, and has touched no object yet."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = {name: value for name, value in objects.items() if value is not None}
        self.states: dict[str, tuple[Any, bool]] = {}  # and whether it is this rank's own
        self.unclaimed: list[str] = []  # saved by this rank, and not asked for
        self.globals: dict[str, Any] | None = None
        self.hyperparameters: dict[str, str] = {}  # that the checkpoint's training was given

    def put_back(self) -> None:
        """Load the state into the objects, once all of it has been checked to fit them."""
        for name, (stored, _) in self.states.items():
            live_objects.check_fit(self.objects[name], stored, name, resuming=bool(self.globals))
        loader = live_objects.Loader(self.objects)
        for name, (stored, own) in self.states.items():
            loader.load(self.objects[name], stored, name, with_generators=own)
        if self.globals:  # last, in case a load_state_dict() draws from them
            generators.set_global_state(self.globals)


class CheckpointReader:
    """Reads the state in one checkpoint's shards. `label` names the checkpoint in messages."""

    def __init__(self, blobs: Blobs, checkpoint: AssembledCheckpoint, label: str) -> None:
        self._blobs, self._checkpoint, self._label = blobs, checkpoint, label

    @property
    def names(self) -> list[str]:
        """The names of the objects that rank 0 has saved."""
        return self._names(self._leader)

    @property
    def ranks(self) -> list[int]:
        """The ranks that have a shard, ascending."""
        return sorted(self._checkpoint.shards)

    def load(self, only: str | None = None) -> dict[str, Any]:
        """Return the state of rank 0's objects by name, with their tensor shards joined."""
        return {name: self._leader.load(name, peers=self.manifests) for name in self.chosen(only)}

    def outline(self, name: str, stands_in: Callable[[Tensor], Any]) -> Any:
        """Return an object's state, with what `stands_in` makes of each tensor in its place."""
        return self._leader.outline(name, stands_in, self.manifests)

    def load_tensors(self, name: str, wanted: Sequence[Tensor]) -> list[Any]:
        """Load some of the tensors that `outline` has left out, whole and on the CPU."""
        return self._leader.load_tensors(name, wanted, self.manifests)

    def chosen(self, only: str | None) -> list[str]:
        """Return all of `names`, or else the one that is asked for if it is among them."""
        names = self.names
        if only is not None and only not in names:
            raise not_found(f"{self._label} has no {only!r}, only {names}", only, names)
        return names if only is None else [only]

    def read(self, objects: Mapping[str, Any], rank: int, with_globals: bool) -> ReadState:
        """Read each object's state from the rank's own shard if it is there, else the leader's."""
        read, own = ReadState(objects), self._checkpoint.shards.get(rank)
        mine = self._leader if rank == 0 else own and Manifest(self._blobs, own.event.state)
        for name, target in read.objects.items():
            live_objects.check_restorable(name, target)
        meshes = live_objects.meshes_in(read.objects)
        for name, target in read.objects.items():
            source = mine if mine and name in mine.names else self._leader
            if name not in source.names:
                saved = ", ".join(self._names(source)) or "nothing"
                raise MismatchError(
                    f"{self._label} has no state for {name!r}: it holds {saved}. To add an "
                    "object to a run, register it this once after restore()."
                )
            stored = source.load(name, live_objects.as_it_is(target), meshes, self.manifests)
            read.states[name] = stored, source is mine
        if mine:
            read.unclaimed = [name for name in self._names(mine) if name not in read.objects]
            read.globals = mine.load(GLOBALS) if with_globals else None
        read.hyperparameters = (mine or self._leader).hyperparameters
        return read

    def leaders_globals(self) -> dict[str, Any]:
        """Return the state of rank 0's global generators."""
        return dict(self._leader.load(GLOBALS))

    def differences(self, name: str) -> list[str]:
        """List the paths in an object's state at which the ranks differ, sharded tensors aside."""
        first, *others = [m.trees[name] for m in self.manifests() if name in m.trees]
        return per_rank.differences(self._blobs, name, first, others)

    def names_beyond(self, world_size: int) -> list[str]:
        """List the objects that only ranks beyond a world size have saved."""
        by_rank = dict(zip(self.ranks, self.manifests(), strict=True))
        within = {name for rank in by_rank if rank < world_size for name in by_rank[rank].names}
        return sorted({name for manifest in by_rank.values() for name in manifest.names} - within)

    @cached_property
    def _leader(self) -> Manifest:
        return Manifest(self._blobs, self._checkpoint.leader.event.state)

    def manifests(self) -> list[Manifest]:
        """Return the manifest of each of `ranks`."""
        return self._manifests

    @cached_property
    def _manifests(self) -> list[Manifest]:
        others = (shard for rank, shard in sorted(self._checkpoint.shards.items()) if rank)
        return [self._leader, *(Manifest(self._blobs, shard.event.state) for shard in others)]

    @staticmethod
    def _names(manifest: Manifest) -> list[str]:
        return [name for name in manifest.names if name != GLOBALS]
