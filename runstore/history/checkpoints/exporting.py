"""Exporting a checkpoint as a folder, with only a batch of its tensors in memory at a time."""

import json
import math
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runstore.errors import ExistsError, InvalidError, decoding, storage_errors, warn
from runstore.history.checkpoints.loading import CheckpointReader
from runstore.storage import fs, layout
from runstore.values.state import boxes, exports, shards, tensors
from runstore.values.state.resharding import Tensor
from runstore.values.state.tree import named_leaves

_PEFT_PREFIX = "base_model.model."
_HUGGING_FACE_INDEX, _DCP_INDEX = "model.safetensors.index.json", ".metadata"


@dataclass(frozen=True, eq=False)
class _Unread:
    """Stands for a tensor in the state of the object `name`."""

    name: str
    node: Tensor

    @property
    def form(self) -> tensors.Form:
        return shards.whole_form(self.node)

    @property
    def size(self) -> int:
        return math.prod(self.form.shape) * boxes.item_size(self.form)


def write(source: CheckpointReader, folder: Path, only: str | None, form: str, most: int) -> None:
    """Export to a folder in the format `form`. `most` is the size of a batch in bytes."""
    writers = {"huggingface": _write_hugging_face, "dcp": _write_dcp}
    if form not in writers:
        raise InvalidError(f"format must be 'huggingface' or 'dcp', not {form!r}")
    writers[form](source, folder, only, most)


def _write_hugging_face(
    source: CheckpointReader, folder: Path, only: str | None, most: int
) -> None:
    names = source.chosen(only)
    if len(names) != 1:
        raise InvalidError(
            f"a Hugging Face folder holds one model: choose one of {names} with only"
        )
    leaves = named_leaves(source.outline(names[0], lambda node: _Unread(names[0], node)), ".")
    unread = {leaf: key for key, leaf in leaves.items() if isinstance(leaf, _Unread)}
    rest = {key: leaf for key, leaf in leaves.items() if not isinstance(leaf, _Unread)}
    if not (batches := list(_batches(unread, most))):
        raise InvalidError(f"{names[0]!r} has no tensors")
    if all(key.startswith(_PEFT_PREFIX) for key in unread.values()):
        warn(
            f"{names[0]!r} is a PEFT model, whose names from_pretrained does not know. Load it "
            "with load_into(), and call its save_pretrained(), after merge_and_unload() if you like"
        )
    files: dict[str, str] = {}
    with _staging(folder, _HUGGING_FACE_INDEX, "model*.safetensors") as staged:
        for number, batch in enumerate(batches, start=1):
            file = staged / f"model-{number:05}-of-{len(batches):05}.safetensors"
            state = {unread[each]: value for each, value in _read(source, batch).items()} | rest
            exports.write(state, file)
            files |= {key: file.name for key, value in state.items() if exports.is_array(value)}
            state = rest = {}
        index = {"metadata": {"total_size": sum(each.size for each in unread)}, "weight_map": files}
        (staged / _HUGGING_FACE_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_dcp(source: CheckpointReader, folder: Path, only: str | None, most: int) -> None:
    torch = tensors.import_torch()
    dcp: Any = import_module("torch.distributed.checkpoint")

    # torch plans with tensors that have no data, and asks for each when it comes to write it.
    unread: dict[int, _Unread] = {}  # by the id of that tensor

    def outline(name: str) -> Any:
        def stand_in(node: Tensor) -> Any:
            each = _Unread(name, node)
            sample = tensors.allocate(replace(each.form, shape=(0,), order=()), 0)[0]
            if not isinstance(sample := exports.for_torch(sample), torch.Tensor):  # text or dates
                return _read(source, [each])[each]
            empty = torch.empty(each.form.shape, dtype=sample.dtype, device="meta")
            unread[id(empty)] = each
            return empty

        return _with_lists(exports.for_torch(source.outline(name, stand_in)))

    states = {name: outline(name) for name in source.chosen(only)}
    batch_of = {each: batch for batch in _batches(unread.values(), most) for each in batch}
    loaded: dict[_Unread, Any] = {}

    class Planner(dcp.DefaultSavePlanner):  # type: ignore[misc]
        def transform_object(self, write_item: Any, object: Any) -> Any:
            if each := unread.get(id(object)):
                if each not in loaded:
                    loaded.clear()
                    loaded.update(_read(source, batch_of[each]))
                object = exports.for_torch(loaded.pop(each))
            return super().transform_object(write_item, object)

    state = states[only] if only and isinstance(states[only], Mapping) else states
    with _staging(folder, _DCP_INDEX, "*.distcp") as staged, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*single process")
        # With one file for all, torch would hold on to every tensor until the end.
        writer = dcp.FileSystemWriter(staged, single_file_per_rank=False)
        try:
            dcp.save(state, storage_writer=writer, planner=Planner(), no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None


def _batches(unread: Iterable[_Unread], most: int) -> Iterator[list[_Unread]]:
    """Group tensors in order, up to `most` bytes of one object. A larger one is by itself."""
    batch: list[_Unread] = []
    size = 0
    for each in unread:
        if batch and (size + each.size > most or each.name != batch[0].name):
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += each.size
    if batch:
        yield batch


def _read(source: CheckpointReader, batch: list[_Unread]) -> dict[_Unread, Any]:
    values = source.load_tensors(batch[0].name, [each.node for each in batch])
    return dict(zip(batch, values, strict=True))


def _with_lists(value: Any) -> Any:
    """Turn tuples with tensors in them into lists, since torch looks for none in a tuple."""
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and _has_tensors(value):
        return [_with_lists(item) for item in value]
    return value


def _has_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensors, value.values() if isinstance(value, Mapping) else value))
    return tensors.library_of(value) is not None


@contextmanager
def _staging(folder: Path, index: str, pattern: str) -> Iterator[Path]:
    """Yield a folder whose files then move into `folder`. They count once `index` is there."""
    with storage_errors(f"write {folder}"), decoding(f"the state for {folder}"):
        if taken := [*folder.glob(index), *folder.glob(pattern)]:
            raise ExistsError(f"{taken[0]} is in the way: remove it, or choose another folder")
        fs.make_folder(staged := layout.temp_file_in(folder))
        try:
            yield staged
            for file in sorted(staged.iterdir(), key=lambda file: file.name == index):
                fs.sync_path(file)
                fs.rename(file, folder / file.name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        fs.sync_folder(folder)
