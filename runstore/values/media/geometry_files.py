"""Binary PLY and glTF files of one mesh or point cloud. `faces` and `colors` may be None."""

import json
import struct
from typing import Any

import numpy as np

from runstore.errors import InvalidError

_FLOAT, _UNSIGNED_BYTE, _UNSIGNED_INT = 5126, 5121, 5125
_POINTS, _TRIANGLES = 0, 4


def ply(vertices: Any, faces: Any, colors: Any) -> bytes:
    """The shape as a binary PLY file."""
    number, dtype = ("float", "<f4") if vertices.dtype == np.float32 else ("double", "<f8")
    channels = ("red", "green", "blue", "alpha")[: 0 if colors is None else colors.shape[1]]
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    lines += [f"property {number} {axis}" for axis in "xyz"]
    lines += [f"property uchar {channel}" for channel in channels]
    points = np.empty(len(vertices), [("at", dtype, (3,)), ("color", "u1", (len(channels),))])
    points["at"] = vertices
    if channels:
        points["color"] = colors
    body = points.tobytes()
    if faces is not None:
        lines += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        triangles = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", (3,))])
        triangles["count"], triangles["corners"] = 3, faces
        body += triangles.tobytes()
    return "\n".join([*lines, "end_header", ""]).encode() + body


def glb(vertices: Any, faces: Any, colors: Any) -> bytes:
    """The shape as a binary glTF file, whose points are float32."""
    positions = vertices.astype("<f4")
    is_empty = not len(positions) or (faces is not None and not len(faces))
    if is_empty or not np.isfinite(positions).all():
        raise InvalidError("glTF cannot hold an empty shape or non-finite points: use .ply")
    data, views, accessors = bytearray(), list[Any](), list[Any]()

    def add(array: Any, component: int, kind: str, **more: Any) -> int:
        views.append({"buffer": 0, "byteOffset": len(data), "byteLength": array.nbytes})
        data.extend(array.tobytes())
        form = {"componentType": component, "count": len(array), "type": kind}
        accessors.append({"bufferView": len(views) - 1, **form, **more})
        return len(accessors) - 1

    bounds = {"min": positions.min(0).tolist(), "max": positions.max(0).tolist()}
    attributes = {"POSITION": add(positions, _FLOAT, "VEC3", **bounds)}
    primitive = {"attributes": attributes, "mode": _POINTS if faces is None else _TRIANGLES}
    if colors is not None:
        rgba = np.full((len(colors), 4), 255, np.uint8)  # each must start at a multiple of four
        rgba[:, : colors.shape[1]] = colors
        attributes["COLOR_0"] = add(rgba, _UNSIGNED_BYTE, "VEC4", normalized=True)
    if faces is not None:
        primitive["indices"] = add(faces.astype("<u4").ravel(), _UNSIGNED_INT, "SCALAR")
    scene = {"scene": 0, "scenes": [{"nodes": [0]}], "nodes": [{"mesh": 0}]}
    layout = {"accessors": accessors, "bufferViews": views, "buffers": [{"byteLength": len(data)}]}
    document = {"asset": {"version": "2.0"}, "meshes": [{"primitives": [primitive]}]}
    text = json.dumps(document | scene | layout).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text
    chunks += struct.pack("<I4s", len(data), b"BIN") + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks
