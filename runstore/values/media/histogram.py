"""Histograms. They are small, so they live in the event and need no blob."""

from typing import Any

import msgspec
import numpy as np

from runstore import events
from runstore.errors import InvalidError, UnsupportedError, converting, type_name
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.live import modules
from runstore.values.media.array import as_numpy
from runstore.values.scalars import as_step, in_seconds

MAX_BINS = 4096


class Histogram:
    """The distribution of an array, a tensor or a list of numbers, for `Run.log`.

    `counts[i]` values lie between `edges[i]` and `edges[i + 1]`. NaN and the infinities are in
    no bin, and `non_finite` says how many there were.
    """

    edges: list[float]
    counts: list[int]
    non_finite: int

    @converting()
    def __init__(self, values: Any, bins: int = 64) -> None:
        bins = as_step(bins, "bins")
        if not 1 <= bins <= MAX_BINS:
            raise InvalidError(f"bins must be between 1 and {MAX_BINS}, not {bins}")
        data = _float64(values)
        finite = data[np.isfinite(data)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        # Keep each bin wider than the spacing of floats, however large or alike the values.
        least = max(abs(low), abs(high), 1e-280) * 1e-12 * bins
        if high - low < least:
            largest, pad = float(np.finfo(np.float64).max), max(least, 0.5 * (low == high))
            low, high = max(low - pad, -largest), min(high + pad, largest)
        share = np.linspace(0, 1, bins + 1)
        edges = low * (1 - share) + high * share  # high - low may overflow
        self.edges = edges.tolist()
        self.counts = np.histogram(finite, edges)[0].tolist()
        self.non_finite = int(data.size - finite.size)

    @classmethod
    @converting()
    def from_bins(cls, counts: Any, edges: Any) -> "Histogram":
        """From bins that are counted already, as in `from_bins(*np.histogram(values))`."""
        counts, edges = _float64(counts), _float64(edges)
        if not 1 <= len(counts) == len(edges) - 1 <= MAX_BINS:
            raise InvalidError(
                f"a histogram has 1 to {MAX_BINS} counts and one edge more, not {len(counts)} "
                f"and {len(edges)}"
            )
        if not (np.isfinite(edges).all() and (edges[1:] >= edges[:-1]).all()):
            raise InvalidError("the edges of a histogram are finite, and do not decrease")
        if not ((counts >= 0) & (counts < 2**63) & (counts == np.floor(counts))).all():
            raise InvalidError("the counts of a histogram are whole numbers from 0")
        histogram = cls.__new__(cls)
        histogram.edges, histogram.counts = edges.tolist(), counts.astype(np.int64).tolist()
        histogram.non_finite = 0
        return histogram

    @classmethod
    @converting()
    def of_module(cls, module: Any, bins: int = 64) -> dict[str, "Histogram"]:
        """For a torch module, `parameters/NAME` and `gradients/NAME`, where there are gradients."""
        if not hasattr(module, "named_parameters"):
            raise UnsupportedError(f"of_module() takes a torch module, not {type_name(module)}")
        by_key = {}
        for name, parameter in modules.unwrapped(module).named_parameters():
            by_key[f"parameters/{name}"] = cls(parameter, bins)
            if parameter.grad is not None:
                by_key[f"gradients/{name}"] = cls(parameter.grad, bins)
        return by_key

    def __repr__(self) -> str:
        span = f"{self.edges[0]:.4g} to {self.edges[-1]:.4g}"
        return f"<Histogram of {sum(self.counts)} values from {span}>"

    def _repr_html_(self) -> str:
        from runstore.values.media import previews  # loads PIL

        return previews.of_histogram(self.counts, repr(self)[1:-1])


def accepts(value: Any) -> bool:
    """Whether it is a `Histogram`."""
    return isinstance(value, Histogram)


def encode(value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
    """Put the bins into the event's `meta`."""
    return {"edges": value.edges, "counts": value.counts, "non_finite": value.non_finite}, None


def decode(event: Media, blobs: Blobs) -> Any:
    """Load it as a `Histogram`."""
    histogram = Histogram.__new__(Histogram)
    histogram.edges, histogram.counts = event.meta["edges"], event.meta["counts"]
    msgspec.convert([histogram.edges, histogram.counts], tuple[list[float], list[float]])  # a check
    histogram.non_finite = event.meta["non_finite"]
    return histogram


def suffixes(event: Media) -> tuple[str, ...]:
    """Only .json."""
    return (".json",)


def export(event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
    """The bins as a JSON object."""
    return events.to_json(event.meta).encode()


def _float64(values: Any) -> Any:
    array = as_numpy(values)
    if array.dtype.kind == "m":
        array = np.asarray(in_seconds(array))
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise UnsupportedError(f"a histogram needs real numbers, not {type_name(values)}")
    return array.astype(np.float64, copy=False).ravel()
