"""PIL images, stored without loss."""

import io
import sys
from typing import Any

from runstore.errors import InvalidError
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.holds import Hold

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "F", "I", "I;16B", "LAB", "PA", "YCbCr")


def accepts(value: Any) -> bool:
    pil = sys.modules.get("PIL.Image")
    return pil is not None and isinstance(value, pil.Image)


def encode(value: Any, hold: Hold) -> tuple[dict[str, Any], str | None]:
    if value.mode not in _PNG_MODES + _TIFF_MODES:
        raise InvalidError(f"images of mode {value.mode} have no file format: convert it to RGB")
    if not (value.width and value.height):
        raise InvalidError("the image has no pixels")
    buffer = io.BytesIO()
    form = "png" if value.mode in _PNG_MODES else "tiff"
    value.save(buffer, form, **({"compress_level": 1} if form == "png" else {"compression": "raw"}))
    meta = {"format": form, "width": value.width, "height": value.height, "mode": value.mode}
    return meta, hold.put(buffer.getvalue(), compress=form == "tiff")


def decode(event: Media, blobs: Blobs) -> Any:
    from PIL import Image

    picture = Image.open(io.BytesIO(blobs.get(str(event.blob))), formats=("PNG", "TIFF"))
    picture.load()
    return picture
