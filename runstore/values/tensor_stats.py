"""Statistics of tensors. They are a dict of numbers, so they are logged as metrics."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from runstore.errors import InvalidError, suggestion
from runstore.values import array, tensors
from runstore.values.scalars import checked_texts

NAMES = ("mean", "std", "min", "max", "norm", "non_finite")


class Stats(dict[str, float]):
    """For `Run.log`: statistics of a tensor, or of each in a module or in nested dicts and lists.

    `which` picks among mean, std, min, max, norm and non_finite, which counts the NaN and
    infinite values. The others are of the finite values. What is not a tensor is passed over.
    """

    def __init__(self, values: Any, which: str | Iterable[str] = NAMES) -> None:
        wanted = checked_texts(which, "which") or []
        for name in wanted:
            if name not in NAMES:
                raise InvalidError(f"there is no statistic {name!r}{suggestion(name, NAMES)}")
        if hasattr(values, "named_parameters"):
            values = dict(values.named_parameters())
        elif isinstance(values, list | tuple) and all(isinstance(v, int | float) for v in values):
            values = np.array(values)
        leaves = {"": values} if tensors.library_of(values) else array.named_leaves(values, "/")
        for path, leaf in leaves.items():
            if tensors.library_of(leaf):
                found = _of(leaf)
                self.update({f"{path}/{n}" if path else n: found[n] for n in wanted if n in found})


def _of(value: Any) -> dict[str, float]:
    if tensors.library_of(value) == "torch":  # on its device, with one transfer
        torch = tensors.import_torch()
        flat = value.detach().to_dense().flatten()
        flat = (flat.abs() if flat.is_complex() else flat).to(tensors.widest_float(flat))
        finite, stack = flat[flat.isfinite()], torch.stack
    else:
        flat = array.as_numpy(value).ravel()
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
