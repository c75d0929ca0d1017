"""Statistics of tensors. They are a dict of numbers, so they are logged as metrics."""

import math
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from runstore.errors import (
    InvalidError,
    UnsupportedError,
    check_known,
    converting,
    type_name,
)
from runstore.values.media import array
from runstore.values.scalars import checked_texts, in_seconds
from runstore.values.state import tensors, tree

NAMES = ("mean", "std", "min", "max", "norm", "non_finite")


class Stats(dict[str, float]):
    """For `Run.log`: statistics of a tensor, or of each in a module or in nested dicts and lists.

    `which` picks among mean, std, min, max, norm and non_finite, which counts the NaN and
    infinite values. The others are of the finite values. Without `which`, it has them all. What
    is not a tensor is passed over.
    """

    @converting()
    def __init__(self, values: Any, which: str | Iterable[str] | None = None) -> None:
        wanted = checked_texts(NAMES if which is None else which, "which") or []
        check_known("there is no statistic", wanted, NAMES, InvalidError)
        if isinstance(values, list | tuple) and all(map(_is_number, values)):
            values = array.as_numpy(values)
        is_tree = isinstance(values, (Mapping, *tree.SEQUENCES))
        if not (is_tree or _is_tensor(values) or hasattr(values, "named_parameters")):
            raise UnsupportedError(f"a {type_name(values)} holds no tensors")
        for path, leaf in (tree.named_leaves(values, "/") if is_tree else {"": values}).items():
            if hasattr(leaf, "named_parameters"):
                inside = Stats(dict(leaf.named_parameters()), wanted).items()
                self.update({f"{path}/{key}" if path else key: number for key, number in inside})
            elif _is_tensor(leaf):
                stats = _of(leaf)
                self.update({f"{path}/{n}" if path else n: stats[n] for n in wanted if n in stats})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | timedelta) or getattr(value, "shape", None) == ()


def _is_tensor(value: Any) -> bool:
    """A column of pandas or Polars counts as one."""
    return bool(tensors.library_of(value)) or type(value).__name__ == "Series"


def _of(value: Any) -> dict[str, float]:
    if tensors.library_of(value) == "torch":  # on its device, with one transfer
        torch = tensors.import_torch()
        flat = value.detach().to_dense().flatten()
        flat = (flat.abs() if flat.is_complex() else flat).to(tensors.widest_float(flat))
        finite, stack = flat[flat.isfinite()], torch.stack
    else:
        flat = (array.as_numpy(value) if tensors.library_of(value) else np.asarray(value)).ravel()
        if (seconds := in_seconds(flat)) is not None:
            flat = np.array(seconds)
        if flat.dtype.kind not in "bfiuc":
            return {}
        flat = (np.abs(flat) if flat.dtype.kind == "c" else flat).astype(np.float64)
        finite, stack = flat[np.isfinite(flat)], np.array
    numbers = [math.nan] * 5
    if len(finite):
        mean = finite.mean()
        std, norm = ((finite - mean) ** 2).mean() ** 0.5, (finite**2).sum() ** 0.5
        numbers = stack([mean, std, finite.min(), finite.max(), norm]).tolist()
    return dict(zip(NAMES, [*numbers, len(flat) - len(finite)], strict=True))
