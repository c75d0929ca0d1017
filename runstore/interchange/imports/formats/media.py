"""Other tools' pictures, sounds and histograms as runstore's values."""

import io
import math
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from runstore.errors import InvalidError
from runstore.events import Media
from runstore.interchange.imports.report import refuse_pointer
from runstore.interchange.imports.source import Stored
from runstore.storage.pins import BlobWriter
from runstore.values.media import animation, kinds
from runstore.values.media.audio import Audio
from runstore.values.media.image import Image, check_pixels

_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")


def store(value: Any, blob_writer: BlobWriter) -> Stored:
    """Store a value as `log` would, and return what its event needs."""
    return kinds.store(kinds.kind_of(value), value, blob_writer)


def store_pictures(files: Sequence[bytes], caption: str | None, blob_writer: BlobWriter) -> Stored:
    """Store picture files, several as a grid. A PNG is kept as it is, and a GIF may move."""
    pictures = list(map(_opened, files))
    if len(pictures) != 1:
        return store(Image(pictures, caption), blob_writer)
    (picture,) = pictures
    if getattr(picture, "is_animated", False):
        return store(animation.of_file(picture, caption), blob_writer)
    if picture.format != "PNG":
        return store(Image(picture, caption), blob_writer)
    meta = {"format": "png", "width": picture.width, "height": picture.height, "mode": picture.mode}
    check_pixels(*picture.size)
    picture.verify()
    return "image", meta | ({"caption": caption} if caption else {}), blob_writer.stage(files[0])


def store_sound(file: bytes, caption: str | None, blob_writer: BlobWriter) -> Stored:
    """Store a WAV file as `Audio`."""
    refuse_pointer(file)
    try:
        with wave.open(io.BytesIO(file)) as sound:
            form, content = sound.getparams(), sound.readframes(sound.getnframes())
    except (wave.Error, EOFError, RuntimeError):
        raise InvalidError("it is not a WAV file of whole-number samples") from None
    if form.sampwidth not in (2, 4):
        raise InvalidError(f"its samples have {8 * form.sampwidth} bits, not 16 or 32")
    samples = np.frombuffer(content, f"<i{form.sampwidth}")
    samples = samples.reshape(-1, form.nchannels) if form.nchannels > 1 else samples
    return store(Audio(samples, form.framerate, caption), blob_writer)


def histogram(
    time: int, step: int, key: str, edges: Sequence[float], counts: Sequence[float]
) -> Media:
    """The event for bins that another tool has counted."""
    are_counts = all(0 <= count < 2**63 for count in counts)
    if not (are_counts and len(edges) == len(counts) + 1 and all(map(math.isfinite, edges))):
        raise InvalidError(f"the histogram {key!r} has impossible edges or counts")
    if edges[0] == edges[-1]:  # all values are alike, and a bin must have width
        pad = max(0.5, abs(edges[0]) * 1e-9)
        edges, counts = [edges[0] - pad, edges[0] + pad], [sum(counts)]
    meta = {"edges": list(map(float, edges)), "counts": list(map(round, counts)), "non_finite": 0}
    return Media(time, step, key, "histogram", meta)


def _opened(file: bytes) -> PIL.Image.Image:
    refuse_pointer(file)
    try:
        return PIL.Image.open(io.BytesIO(file), formats=_FORMATS)
    except (PIL.UnidentifiedImageError, PIL.Image.DecompressionBombError):
        raise InvalidError("it is no picture, or is too large") from None
