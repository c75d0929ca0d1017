"""Sound, stored as its exact samples."""

import struct
from typing import Any

import numpy as np

from runstore import markup
from runstore.errors import InvalidError, UnsupportedError, converting, warn
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.media import array
from runstore.values.media.image import caption_of
from runstore.values.scalars import as_count

_MAX_CHANNELS = 16
_PCM, _FLOAT = 1, 3


class Audio:
    """Sound for `Run.log`: floats from -1 to 1, or int16 or int32 samples.

    Of two axes, the shorter is the channels. `samples` is a NumPy array with time first.
    """

    @converting()
    def __init__(self, samples: Any, sample_rate: int, caption: str | None = None) -> None:
        self.sample_rate, self.caption = as_count(sample_rate, "sample_rate"), caption_of(caption)
        data = array.as_numpy(samples)
        if data.ndim == 2 and data.shape[0] < data.shape[1]:
            data = data.T
        if data.ndim not in (1, 2) or (data.ndim == 2 and not 0 < data.shape[1] <= _MAX_CHANNELS):
            raise InvalidError(f"an array of shape {data.shape} is not the samples of one sound")
        if data.dtype.kind != "f" and data.dtype not in (np.int16, np.int32):
            raise UnsupportedError(f"samples are floats, int16 or int32, not {data.dtype}")
        if data.dtype.kind == "f" and not (np.abs(data) <= 1).all():
            warn("a sound has samples outside -1 to 1. They are kept, and players will clip them.")
        self.samples = data.copy()

    def __repr__(self) -> str:
        return f"<Audio of {len(self.samples) / self.sample_rate:.3g} s>"

    def _repr_html_(self) -> str:
        sound = markup.embedded("audio/wav", _wave(self.samples, self.sample_rate))
        return markup.figure(sound, self.caption)


def accepts(value: Any) -> bool:
    """Whether it is `Audio`."""
    return isinstance(value, Audio)


def encode(value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
    """Store the samples as an array."""
    seconds = len(value.samples) / value.sample_rate
    meta = {"sample_rate": value.sample_rate, "seconds": seconds, "caption": value.caption}
    return meta, array.store(value.samples, blob_writer)


def decode(event: Media, blobs: Blobs) -> Any:
    """Load it as `Audio`."""
    sound = Audio.__new__(Audio)
    sound.samples = array.decode(event, blobs)
    sound.sample_rate, sound.caption = event.meta["sample_rate"], event.meta["caption"]
    return sound


def suffixes(event: Media) -> tuple[str, ...]:
    """Only .wav."""
    return (".wav",)


def export(event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
    """The samples as a WAV file."""
    return _wave(array.decode(event, blobs), event.meta["sample_rate"])


def _wave(samples: Any, rate: int) -> bytes:
    """Write a WAV file by hand, because the wave module cannot write floats."""
    is_float = samples.dtype.kind == "f"
    samples = samples.astype("<f4" if is_float else samples.dtype.newbyteorder("<"))
    channels = samples.shape[1] if samples.ndim == 2 else 1
    frame = channels * samples.itemsize
    form = _FLOAT if is_float else _PCM, channels, rate, rate * frame, frame, 8 * samples.itemsize
    header = b"WAVEfmt " + struct.pack("<IHHIIHH4sI", 16, *form, b"data", samples.nbytes)
    content: bytes = header + samples.tobytes()
    return b"RIFF" + struct.pack("<I", len(content)) + content
