"""Animations. Each frame is stored as an image is, so none is merged or loses colours."""

import io
from typing import Any

import msgspec
import PIL.Image
import PIL.ImageSequence

from runstore.errors import InvalidError, converting
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.media import image, pixels, previews
from runstore.values.scalars import as_positive

MAX_PIXELS = 1 << 30  # of all frames, at the size of the largest


class Animation:
    """Frames for `Run.log`: a list of what `Image` takes, or a TCHW, THWC or THW array.

    `range`, `layout` and `mask` are as for `Image`. `frames` is a list of PIL images.
    """

    @converting()
    def __init__(
        self,
        frames: Any,
        fps: float = 10,
        caption: str | None = None,
        *,
        range: pixels.Range = None,
        layout: str | None = None,
        mask: bool = False,
    ) -> None:
        self.fps, self.caption = as_positive(fps, "fps"), image.caption_of(caption)
        _check_size(pixels.extent_of(frames, layout, mask, batch=True))
        self.frames = pixels.pictures_of(frames, layout, range, mask, batch=True)

    def __repr__(self) -> str:
        return f"<Animation of {len(self.frames)} frames>"

    def _repr_html_(self) -> str:
        return previews.of_frames(pixels.alike(self.frames), self.caption, self.fps)


def of_file(picture: PIL.Image.Image, caption: str | None) -> Animation:
    """Make an animation of a GIF or the like that PIL has opened."""
    _check_size(pixels.Extent(getattr(picture, "n_frames", 1), *picture.size))
    fps = 1000 / (picture.info.get("duration") or 100)
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    frames = [frame.convert(mode) for frame in PIL.ImageSequence.Iterator(picture)]
    return Animation(frames, fps, caption)


def accepts(value: Any) -> bool:
    """Whether it is an `Animation` or a list of PIL images."""
    return isinstance(value, Animation) or image.is_list_of(value, PIL.Image.Image)


def encode(value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
    """Store the frames' files in one blob."""
    clip = value if isinstance(value, Animation) else Animation(value)
    _check_size(pixels.extent_of(clip.frames, None))  # its frames may have been added to
    files = [image.file_of(frame)[1] for frame in clip.frames]
    meta = {"frames": len(files), "fps": clip.fps, "caption": clip.caption}
    meta |= {"width": clip.frames[0].width, "height": clip.frames[0].height}
    return meta, blob_writer.put(msgspec.msgpack.encode(files))


def decode(event: Media, blobs: Blobs) -> Any:
    """Load it as an `Animation`."""
    files = msgspec.msgpack.decode(blobs.get(str(event.blob)), type=list[bytes])
    frames = [image.picture_in(file) for file in files]
    _check_size(pixels.extent_of(frames, None))
    for frame in frames:
        frame.load()
    return Animation(frames, event.meta["fps"], event.meta["caption"])


def _check_size(extent: pixels.Extent) -> None:
    count, width, height = extent
    image.check_pixels(width, height)
    if count * width * height > MAX_PIXELS:
        size = f"{count} frames of {width} x {height}"
        raise InvalidError(f"an animation of {size} is over the limit of {MAX_PIXELS} pixels")


def suffixes(event: Media) -> tuple[str, ...]:
    """GIF, which plays anywhere, and PNG, which keeps all colours."""
    return ".gif", ".png"


def export(event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
    """The frames as a file that plays in a loop."""
    clip, buffer = decode(event, blobs), io.BytesIO()
    first, *rest = (frame.convert("RGBA") for frame in pixels.alike(clip.frames))
    duration = max(round(1000 / clip.fps), 10)
    first.save(buffer, suffix[1:], save_all=True, append_images=rest, duration=duration, loop=0)
    return buffer.getvalue()
