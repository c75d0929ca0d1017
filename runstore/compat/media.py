"""Arrays and files as runstore's value types, where the real tools take what runstore refuses."""

import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

import runstore
from runstore.compat.entries import File, figure_of
from runstore.values.media import animation
from runstore.values.media.array import as_numpy
from runstore.values.media.pixels import CHANNELS, finite_range


def as_array(value: Any) -> Any:
    """Convert a tensor, or a list of numbers or tensors, to a NumPy array."""
    if not isinstance(value, list | tuple):
        return as_numpy(value)
    are_tensors = value and hasattr(value[0], "detach")
    return np.stack(list(map(as_numpy, value))) if are_tensors else np.asarray(value)


def is_path(value: object) -> bool:
    """Whether it is text or a Path."""
    return isinstance(value, str | os.PathLike)


def content_of(source: Any) -> bytes:
    """Return the bytes of a path, an open file or bytes."""
    if is_path(source):
        return Path(source).read_bytes()
    if hasattr(source, "read"):
        if getattr(source, "seekable", bool)():
            source.seek(0)
        source = source.read()
    return source.encode() if isinstance(source, str) else bytes(source)


def file_of(source: Any, form: str | None = None) -> File:
    """Read a path, an open file or bytes. `form` is the suffix if the name has none."""
    name = source if is_path(source) else getattr(source, "name", "")
    suffix = Path(str(name)).suffix or (f".{form}" if form else "")
    return File(content_of(source), suffix.lower())


def picture_of(data: Any, channels_first: bool, span: Any = None) -> PIL.Image.Image:
    """Make a picture of a file, figure or array. `channels_first` decides an unclear layout."""
    if is_path(data) or hasattr(data, "read"):
        data = PIL.Image.open(io.BytesIO(content_of(data)))
    if isinstance(data, PIL.Image.Image) or figure_of(data):
        return runstore.Image(figure_of(data) or data).picture
    array, layout = as_array(data), None
    if array.ndim > 2 and array.shape[-3] in CHANNELS and array.shape[-1] in CHANNELS:
        layout = "N" * (array.ndim - 3) + ("CHW" if channels_first else "HWC")
    return runstore.Image(array, range=span or range_of(array), layout=layout).picture


def range_of(array: Any) -> Any:
    """Guess the values of black and white."""
    least, most = finite_range(array)
    if array.dtype.kind == "f" and least >= -0.25 and most <= 1.25:
        return 0, 1
    if array.dtype.kind == "f" and least >= -1 and most <= 1:
        return -1, 1
    return (0, 255) if least >= 0 and most <= 255 else "auto"


def animation_of(clips: Any, fps: float, caption: str | None = None) -> runstore.Animation:
    """Make an animation of an NTCHW array, with the clips side by side."""
    span, columns = range_of(clips), math.ceil(math.sqrt(len(clips)))
    span = (clips.min(), clips.max()) if span == "auto" else span  # the same for all frames
    frames = [
        runstore.Image(batch, range=span, layout="NCHW", columns=columns).picture
        for batch in clips.swapaxes(0, 1)
    ]
    return runstore.Animation(frames, fps, caption)


def video_of(source: Any, form: str | None, caption: str | None = None) -> Any:
    """Make an animation of a GIF. Other formats would need a decoder, and stay files."""
    if not (file := file_of(source, form)).content.startswith(b"GIF8"):
        return file
    return animation.of_file(PIL.Image.open(io.BytesIO(file.content)), caption)


def histogram_of(counts: Any, edges: Any) -> Any:
    """Make a histogram of bins, or plain arrays if they hold densities and not counts."""
    counts, edges = as_array(counts), as_array(edges)
    try:
        return runstore.Histogram.from_bins(counts, edges)
    except ValueError:
        return runstore.Arrays({"counts": counts, "edges": edges})


def sound_of(samples: Any, rate: Any, caption: str | None = None) -> runstore.Audio:
    """Make audio of samples of any type."""
    array = np.atleast_1d(as_array(samples).squeeze())
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        array = array / max(np.abs(array).max(), 1)
    return runstore.Audio(array, int(rate), caption)


def colors_of(colors: Any) -> Any:
    """Convert colours to runstore's ranges. The real tools count to 255 in floats too."""
    colors = as_array(colors)
    if colors.dtype.kind == "f" and colors.size and colors.min() >= 0 and colors.max() <= 1:
        return colors
    return np.nan_to_num(colors).clip(0, 255).round().astype(np.uint8)
