"""How logged values look in a notebook. None needs a script or an extension there."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

from runstore import markup
from runstore.values.media.pixels import viewable

_SMALL = 128  # pixels; a smaller picture is enlarged by a whole factor
_VIEW = 360  # pixels, of a shape
_MAX_PIECES = 200_000  # points or triangles that are drawn
_BLUE = (76, 120, 168)


def of_frames(frames: Sequence[PIL.Image.Image], caption: str | None, fps: float = 1) -> str:
    """HTML that shows one picture, or plays several."""
    first, *rest = (_enlarged(viewable(frame)) for frame in frames)
    buffer, duration = io.BytesIO(), min(max(round(1000 / fps), 10), 65_000)
    first.save(buffer, "png", save_all=bool(rest), append_images=rest, duration=duration)
    return markup.figure(markup.embedded("image/png", buffer.getvalue()), caption)


def of_histogram(counts: Sequence[int], caption: str) -> str:
    """HTML that shows the counts as bars."""
    top = max(*counts, 1)
    bars = "".join(f"M{i} 1v{-count / top:.4f}h1V1z" for i, count in enumerate(counts) if count)
    box = f'width="360" height="120" viewBox="0 0 {len(counts)} 1" preserveAspectRatio="none"'
    path = f'<path d="{bars}" fill="rgb{_BLUE}"/>'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {box}>{path}</svg>'
    return markup.figure(markup.embedded("image/svg+xml", svg.encode()), caption)


def of_shape(points: Any, faces: Any, colors: Any, caption: str) -> str:
    """HTML that shows a shape from above and to one side, with y up, far pieces first."""
    pieces = np.arange(len(points))[:, None] if faces is None else faces
    pieces = pieces[:: math.ceil(len(pieces) / _MAX_PIECES) or 1]
    pieces = pieces[np.isfinite(points[pieces]).all(axis=(1, 2))]
    picture = PIL.Image.new("RGBA", (_VIEW, _VIEW))
    if len(pieces):
        corners = _seen(points[pieces].astype(float))
        paint = np.tile(_BLUE, (len(pieces), 1)) if colors is None else colors[pieces, :3].mean(1)
        if faces is not None:
            normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
            facing = np.abs(normals[:, 2]) / np.maximum(np.linalg.norm(normals, axis=1), 1e-30)
            paint = paint * (0.4 + 0.6 * facing[:, None])
        draw, order = PIL.ImageDraw.Draw(picture), np.argsort(corners[:, :, 2].mean(1))
        flat = corners[order, :, :2].reshape(len(order), -1).tolist()
        for xy, color in zip(flat, map(tuple, paint[order].astype(int).tolist()), strict=True):
            if faces is None:
                draw.rectangle([*xy, xy[0] + 1, xy[1] + 1], color)
            else:
                draw.polygon(xy, color)
    return of_frames([picture], caption)


def _seen(corners: Any) -> Any:
    """Project points to pixels: to the right, down, and towards the viewer."""
    yaw, tilt = math.radians(35), math.radians(25)
    right = np.array([math.cos(yaw), 0, -math.sin(yaw)])
    near = np.array([math.sin(yaw), math.tan(tilt), math.cos(yaw)]) * math.cos(tilt)
    viewed = corners @ np.array([right, np.cross(right, near), near]).T
    low, high = viewed.min(axis=(0, 1)), viewed.max(axis=(0, 1))
    return (viewed - (low + high) / 2) / ((high - low)[:2].max() or 1) * (_VIEW - 8) + _VIEW / 2


def _enlarged(picture: PIL.Image.Image) -> PIL.Image.Image:
    factor = max(_SMALL // max(*picture.size, 1), 1)
    size = picture.width * factor, picture.height * factor
    return picture.resize(size, PIL.Image.Resampling.NEAREST)
