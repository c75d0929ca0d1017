"""Images, stored without loss."""

import io
from collections.abc import Sequence
from typing import Any

import PIL.Image

from runstore.errors import InvalidError, converting
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.media import pixels, previews
from runstore.values.scalars import as_count, checked_text

MAX_PIXELS = 1 << 27  # PIL opens none with a third more

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "F", "I", "I;16B", "LAB", "PA", "YCbCr")


class Image:
    """A picture for `Run.log`, from PIL, Matplotlib, NumPy, torch or JAX.

    Args:
        data: One picture (HW, HWC or CHW), or a batch or list of them, which becomes a grid.
        caption: Text, or one for each picture.
        range: The values of black and white, or "auto" for the least and the most. The default
            is 0 to 1 for floats and 0 to 255 for integers.
        layout: The axes, such as "CHW" or "NHW", where the shape leaves them in doubt.
        mask: The values are labels from 0 to 255. Each gets a colour, and is kept exactly.
        columns: Of the grid. The default makes it about square.
    """

    @converting()
    def __init__(
        self,
        data: Any,
        caption: str | Sequence[str] | None = None,
        *,
        range: pixels.Range = None,
        layout: str | None = None,
        mask: bool = False,
        columns: int | None = None,
    ) -> None:
        if is_list_of(data, Image):
            own = [image.caption or "" for image in data]
            caption = caption or (own if any(own) else None)
            data = [image.picture for image in data]
        self.caption = caption_of(caption)
        columns = None if columns is None else as_count(columns, "columns")
        check_pixels(*pixels.grid_size(pixels.extent_of(data, layout, mask), columns))
        self.picture = pixels.grid(pixels.pictures_of(data, layout, range, mask), columns)

    def __repr__(self) -> str:
        return f"<Image of {self.picture.width} x {self.picture.height}>"

    def _repr_html_(self) -> str:
        return previews.of_frames([self.picture], self.caption)


def caption_of(caption: object) -> str | None:
    """Check a caption, and join a list of them into lines."""
    if isinstance(caption, list | tuple):
        return "\n".join(checked_text(line, "each caption") for line in caption)
    return None if caption is None else checked_text(caption, "caption")


def accepts(value: Any) -> bool:
    """Whether it is an `Image`, a list of them, a PIL image or a Matplotlib figure."""
    return isinstance(value, Image) or pixels.is_picture(value) or is_list_of(value, Image)


def is_list_of(value: Any, kind: type) -> bool:
    """Whether the value is a list or tuple that holds only that type, and is not empty."""
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(item, kind) for item in value)


def encode(value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
    """Store the picture as a PNG, or as a TIFF if PNG lacks its mode."""
    image = value if isinstance(value, Image) else Image(value)
    picture, (form, content) = image.picture, file_of(image.picture)
    meta = {"format": form, "width": picture.width, "height": picture.height, "mode": picture.mode}
    if image.caption is not None:
        meta["caption"] = image.caption
    return meta, blob_writer.put(content, compress=form == "tiff")


def decode(event: Media, blobs: Blobs) -> Any:
    """Load it as a PIL image, with its caption in `info`."""
    picture = picture_in(blobs.get(str(event.blob)))
    picture.load()
    if "caption" in event.meta:
        picture.info["caption"] = event.meta["caption"]
    return picture


def suffixes(event: Media) -> tuple[str, ...]:
    """Only that of the stored file."""
    return (".png",) if event.meta["format"] == "png" else (".tiff",)


def export(event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
    """The stored file as it is."""
    return blobs.get(str(event.blob))


def file_of(picture: PIL.Image.Image) -> tuple[str, bytes]:
    """Encode a picture in a format that keeps its mode, and return the format and the file."""
    if picture.mode not in _PNG_MODES + _TIFF_MODES:
        raise InvalidError(f"images of mode {picture.mode} have no file format: convert it to RGB")
    if not (picture.width and picture.height):
        raise InvalidError("the image has no pixels")
    check_pixels(*picture.size)
    buffer, form = io.BytesIO(), "png" if picture.mode in _PNG_MODES else "tiff"
    options = {"compress_level": 1} if form == "png" else {"compression": "raw"}
    picture.save(buffer, form, **options)
    return form, buffer.getvalue()


def picture_in(file: bytes | memoryview) -> PIL.Image.Image:
    """Open a stored file and check its size. The pixels are decoded only by `load`."""
    picture = PIL.Image.open(io.BytesIO(file), formats=("PNG", "TIFF"))
    check_pixels(*picture.size)
    return picture


def check_pixels(width: int, height: int) -> None:
    """Refuse a size that is over the limit."""
    if width * height > MAX_PIXELS:
        size = f"{width} x {height}"
        raise InvalidError(f"an image of {size} is over the limit of {MAX_PIXELS} pixels")
