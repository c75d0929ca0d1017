"""Arrays to PIL pictures. What is ambiguous or out of range is refused or warned of."""

import io
import math
import os
import sys
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from runstore.errors import InvalidError, UnsupportedError, check_type, warn
from runstore.values.media.array import as_numpy

Range = tuple[float, float] | Literal["auto"] | None

CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.25  # floats this far outside [0, 1] were meant for it, and further ones were not
_GAP = 2  # pixels between the pictures of a grid


def is_picture(value: object) -> bool:
    """Whether it is a PIL image or a Matplotlib figure."""
    figures = sys.modules.get("matplotlib.figure")
    return isinstance(value, Image.Image) or bool(figures and isinstance(value, figures.Figure))


def finite_range(array: Any) -> tuple[Any, Any]:
    """Return the least and the most of an array's finite numbers, or zeros if it has none."""
    finite = array[np.isfinite(array)]
    return (finite.min(), finite.max()) if finite.size else (0, 0)


class Extent(NamedTuple):
    """How many pictures there are, and the greatest width and height among them."""

    pictures: int
    width: int
    height: int


def extent_of(data: Any, layout: str | None, mask: bool = False, batch: bool = False) -> Extent:
    """The size of what `pictures_of` would give, found without reading or copying a pixel."""
    if isinstance(data, Image.Image):
        return Extent(1, *data.size)
    if is_picture(data):
        dpi = sys.modules["matplotlib"].rcParams["savefig.dpi"]
        width, height = data.get_size_inches() * (data.dpi if dpi == "figure" else dpi)
        return Extent(1, int(width), int(height))
    if _is_list_of_pictures(data):
        counts, widths, heights = zip(
            Extent(0, 0, 0), *(extent_of(item, layout, mask) for item in data), strict=True
        )
        return Extent(sum(counts), max(widths), max(heights))
    shape: list[int] = []
    while isinstance(data, list | tuple) and data and len(shape) < 5:
        shape, data = [*shape, len(data)], data[0]
    if not (shape := [*shape, *map(int, getattr(data, "shape", ()))]):
        return Extent(0, 0, 0)  # no array, which `pictures_of` will say
    sizes = dict(zip(_axes_of(tuple(shape), layout, mask, batch), shape, strict=True))
    return Extent(sizes.get("N", 1), sizes["W"], sizes["H"])


def grid_size(extent: Extent, columns: int | None) -> tuple[int, int]:
    """The width and height of the picture that `grid` would make."""
    if not extent.pictures:
        return 0, 0
    columns = _columns(extent.pictures, columns)
    rows = -(-extent.pictures // columns)
    return columns * (extent.width + _GAP) - _GAP, rows * (extent.height + _GAP) - _GAP


def _columns(pictures: int, wanted: int | None) -> int:
    return min(wanted or math.ceil(math.sqrt(pictures)), pictures)


def _is_list_of_pictures(data: Any) -> bool:
    is_list = isinstance(data, list | tuple)
    return is_list and all(is_picture(item) or hasattr(item, "shape") for item in data)


def pictures_of(
    data: Any, layout: str | None, span: Range, mask: bool = False, batch: bool = False
) -> list[Image.Image]:
    """Copies of the pictures in `data`. `batch` says that an array holds several."""
    if isinstance(data, str | os.PathLike):
        raise UnsupportedError("a path is no picture: pass PIL.Image.open(path)")
    if isinstance(data, Image.Image):
        if not mask and span is None:
            return [data.copy()]
        data = _array_of(data, mask)
        layout, batch = "HWC"[: data.ndim], False
    if is_picture(data):
        data.savefig(buffer := io.BytesIO(), format="png")
        return [Image.open(buffer).copy()]
    if _is_list_of_pictures(data):
        if isinstance(span, str) and span == "auto":
            span = _span_of_all(data)
        pictures = [picture for item in data for picture in pictures_of(item, layout, span, mask)]
    else:
        array = _as_nhwc(as_numpy(data), layout, mask, batch)
        pictures = _of_labels(array) if mask else _of_levels(_levels(array, span))
    if not pictures:
        raise InvalidError("there is no picture in it")
    return pictures


def grid(pictures: list[Image.Image], columns: int | None) -> Image.Image:
    """Lay the pictures out in rows, as one."""
    if len(pictures) == 1:
        return pictures[0]
    columns = _columns(len(pictures), columns)
    pictures = alike(pictures)
    width, height = (size + _GAP for size in pictures[0].size)
    sheet = _blank(pictures[0], grid_size(Extent(len(pictures), *pictures[0].size), columns))
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet


def alike(pictures: list[Image.Image]) -> list[Image.Image]:
    """Convert the pictures to one mode, and pad them to one size."""
    differ = len({(p.mode, bytes(p.getpalette() or ())) for p in pictures}) > 1
    if differ or any("transparency" in p.info for p in pictures):  # which pasting would drop
        mode = "RGBA" if any(p.has_transparency_data for p in pictures) else "RGB"
        pictures = [picture.convert(mode) for picture in pictures]
    size = max(p.width for p in pictures), max(p.height for p in pictures)
    padded = [_blank(pictures[0], size) for _ in pictures]
    for canvas, picture in zip(padded, pictures, strict=True):
        canvas.paste(picture)
    return padded


def is_deep(picture: Image.Image) -> bool:
    """Whether its levels take more than a byte, as those of a depth map do."""
    return picture.mode == "F" or picture.mode.startswith("I")


def viewable(picture: Image.Image) -> Image.Image:
    """Convert to RGBA. Levels of more than a byte go from black at the least to white."""
    if is_deep(picture):
        levels = np.asarray(picture, np.float64)
        least, most = finite_range(levels)
        levels = np.nan_to_num(levels, nan=least, posinf=most, neginf=least)
        picture = Image.fromarray(_levels(levels, "auto"))
    return picture.convert("RGBA")


def _array_of(picture: Image.Image, mask: bool) -> Any:
    if not mask and picture.mode not in ("1", "L", "I", "I;16", "F", "RGB", "RGBA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    return np.asarray(picture)


def _span_of_all(items: Any) -> Range:
    """One scale for a whole list, as for a batch, or its pictures could not be compared."""
    arrays = [as_numpy(item) for item in items if hasattr(item, "shape")]
    arrays += [_array_of(item, False) for item in items if isinstance(item, Image.Image)]
    known = [a[np.isfinite(a)] for a in arrays if a.dtype.kind in "fiu"]
    ends = [float(end) for a in known if a.size for end in (a.min(), a.max())]
    return (min(ends), max(ends)) if len(set(ends)) > 1 else "auto"


def _blank(like: Image.Image, size: tuple[int, int]) -> Image.Image:
    canvas = Image.new(like.mode, size)
    if palette := like.getpalette():
        canvas.putpalette(palette)
    return canvas


def _axes_of(shape: tuple[int, ...], layout: str | None, mask: bool, batch: bool) -> str:
    """A letter of "NHWC" for each axis."""
    if not math.prod(shape):
        raise InvalidError(f"an array of shape {shape} has no pixels")
    if layout is None:
        layout = _guess_layout(shape, mask, batch)
    check_type(layout, str, "layout is text such as 'CHW'")
    axes = layout.upper().replace("T", "N")
    if not (len(set(axes)) == len(axes) == len(shape) and {"H", "W"} <= set(axes) <= set("NHWC")):
        raise InvalidError(f"layout {layout!r} does not name the axes of shape {shape}")
    channels = shape[axes.index("C")] if "C" in axes else 1
    if channels not in ((1,) if mask else CHANNELS):
        raise InvalidError(f"a {'mask' if mask else 'picture'} has no {channels} channels")
    return axes


def _as_nhwc(array: Any, layout: str | None, mask: bool, batch: bool) -> Any:
    axes = _axes_of(array.shape, layout, mask, batch)
    for absent in set("NC") - set(axes):
        array, axes = array[None], absent + axes
    return array.transpose([axes.index(axis) for axis in "NHWC"])


def _guess_layout(shape: tuple[int, ...], mask: bool, batch: bool) -> str:
    if len(shape) == 2:
        return "HW"
    if len(shape) == 3 and (batch or (mask and shape[-1] != 1)):
        return "NHW"
    if len(shape) not in (3, 4):
        raise InvalidError(f"an array of shape {shape} is neither a picture nor a batch of them")
    front = "N" * (len(shape) - 3)
    first, last = shape[-3] in CHANNELS, shape[-1] in CHANNELS
    if first != last:
        return front + ("CHW" if first else "HWC")
    choices = (
        f"'{front}CHW' or '{front}HWC'" if first or front else "'NHW' for a batch of grey ones"
    )
    raise InvalidError(f"shape {shape} does not show where the channels are: pass layout={choices}")


def _levels(array: Any, span: Range) -> Any:
    """Scale an array to bytes, from 0 to 255."""
    if array.dtype.kind == "b":
        return array.astype(np.uint8) * 255
    if array.dtype.kind not in "fiu":
        raise UnsupportedError(f"pixels are real numbers, not {array.dtype}")
    least, most = map(float, finite_range(array))
    if span is None:
        low, high, slack = (0, 1, _OVERSHOOT) if array.dtype.kind == "f" else (0, 255, 0)
        if least < low - slack or most > high + slack:
            raise InvalidError(
                f"its {array.dtype} values go from {least:.4g} to {most:.4g}, not from {low} to "
                f"{high}: pass range=(low, high) or range='auto'"
            )
        if array.dtype.kind != "f":
            return array.astype(np.uint8)
        span = low, high
    start, stop = (least, most) if isinstance(span, str) and span == "auto" else _checked(span)
    scaled = (array.astype(np.float64) - start) * (255 / ((stop - start) or 1))
    levels = np.rint(np.nan_to_num(scaled, nan=0, posinf=255, neginf=0))
    if not np.isfinite(array).all():
        warn("an image has NaN or infinite values, which are drawn black or white")
    if levels.min() < 0 or levels.max() > 255:
        warn(f"an image has values outside {start:.4g} to {stop:.4g}, which are clipped")
    return levels.clip(0, 255).astype(np.uint8)


def _checked(span: Any) -> tuple[float, float]:
    try:
        low, high = map(float, span)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InvalidError(f"range must be 'auto' or (low, high), not {span!r}")
    return low, high


def _of_levels(batch: Any) -> list[Image.Image]:
    return [Image.fromarray(x[..., 0] if x.shape[2] == 1 else x).copy() for x in batch]


def _of_labels(batch: Any) -> list[Image.Image]:
    """Each pixel keeps its label, and a palette gives it a colour."""
    if batch.dtype.kind not in "bfiu" or not np.isin(batch, np.arange(256)).all():
        raise InvalidError("a mask holds whole numbers from 0 to 255")
    labels = np.arange(256)[:, None]
    # Label bits 0, 1 and 2 set the top bit of red, green and blue, and so on down.
    palette = sum((labels >> (3 * n + np.arange(3)) & 1) << (7 - n) for n in range(3))
    pictures = _of_levels(batch.astype(np.uint8))
    for picture in pictures:
        picture.putpalette(np.asarray(palette, np.uint8).tobytes())
    return pictures
