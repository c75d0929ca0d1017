"""Meshes and point clouds, from arrays or from the objects of trimesh and Open3D."""

from typing import Any, NamedTuple

import numpy as np

from runstore.errors import InvalidError, UnsupportedError, converting, type_name
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.media import array, geometry_files, previews
from runstore.values.media.image import caption_of

# Not lines or tetrahedra, which have vertices too, and would lose what joins them.
_SHAPES = {"HalfEdgeTriangleMesh", "PointCloud", "Scene", "TriangleMesh", "Trimesh"}
_GREY = 200  # for the pieces that have no colours, beside some that have


class _Piece(NamedTuple):
    """One of the shapes that are joined into a mesh or a point cloud."""

    vertices: Any
    faces: Any
    colors: Any


class Mesh:
    """Triangles for `Run.log`: arrays, a trimesh or Open3D mesh, or a list of either, as one.

    `vertices` is N x 3, and `faces` M x 3. `colors` is RGB or RGBA, one or one for each vertex,
    as floats from 0 to 1 or integers from 0 to 255. It is kept as uint8.
    """

    @converting()
    def __init__(
        self, vertices: Any, faces: Any = None, colors: Any = None, caption: str | None = None
    ) -> None:
        self.caption = caption_of(caption)
        self.vertices, self.faces, self.colors = _joined(_pieces(vertices, faces, colors), True)

    def __repr__(self) -> str:
        return f"<Mesh of {len(self.faces)} triangles>"

    def _repr_html_(self) -> str:
        caption = self.caption or repr(self)[1:-1]
        return previews.of_shape(self.vertices, self.faces, self.colors, caption)


class PointCloud:
    """Points for `Run.log`: an N x 3 array, a trimesh or Open3D object, or a list of either.

    `colors` is as for `Mesh`. An N x 6 array has them in its last columns.
    """

    @converting()
    def __init__(self, points: Any, colors: Any = None, caption: str | None = None) -> None:
        self.caption = caption_of(caption)
        self.points, _, self.colors = _joined(_pieces(points, None, colors), False)

    def __repr__(self) -> str:
        return f"<PointCloud of {len(self.points)} points>"

    def _repr_html_(self) -> str:
        return previews.of_shape(self.points, None, self.colors, self.caption or repr(self)[1:-1])


def _is_foreign(value: object) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    names = {kind.__name__ for kind in type(value).__mro__}
    return bool(packages & {"trimesh", "open3d"} and names & _SHAPES)


def _pieces(source: Any, faces: Any, colors: Any) -> list[_Piece]:
    if _is_foreign(source):
        own = _of_foreign(source)
        return own if colors is None else [piece._replace(colors=colors) for piece in own]
    if _is_several(source):
        each = [given if _is_several(given) else [given] * len(source) for given in (faces, colors)]
        if any(len(given) != len(source) for given in each):
            raise InvalidError(f"{len(source)} sets of vertices need as many of faces and colors")
        return [piece for one in zip(source, *each, strict=True) for piece in _pieces(*one)]
    return [_Piece(source, faces, colors)]


def _is_several(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return _is_foreign(value[0]) or array.as_numpy(value[0]).ndim == 2
    return getattr(value, "ndim", 0) == 3


def _of_foreign(shape: Any) -> list[_Piece]:
    if not _is_foreign(shape):
        raise UnsupportedError(f"a {type_name(shape)} is neither a mesh nor a point cloud")
    if hasattr(shape, "dump"):  # a trimesh scene
        return [piece for inner in shape.dump() for piece in _of_foreign(inner)]
    if hasattr(shape, "to_legacy"):
        shape = shape.to_legacy()
    vertices = shape.vertices if hasattr(shape, "vertices") else shape.points
    if visual := getattr(shape, "visual", None):
        visual = visual.to_color() if visual.kind == "texture" else visual
        faces, colors = getattr(shape, "faces", None), visual.vertex_colors if visual.kind else ()
    else:
        faces = getattr(shape, "triangles", None)
        colors = getattr(shape, "vertex_colors", getattr(shape, "colors", ()))
    return [_Piece(vertices, faces, colors if len(colors) else None)]


def _joined(pieces: list[_Piece], with_faces: bool) -> _Piece:
    if any(piece.faces is not None for piece in pieces):  # points among meshes are loose vertices
        none = np.empty((0, 3), np.int64)
        pieces = [p._replace(faces=none) if p.faces is None else p for p in pieces]
    checked = [_checked(piece, with_faces) for piece in pieces]
    if not checked:
        raise InvalidError("there is no shape in it")
    starts = np.cumsum([0, *(len(piece.vertices) for piece in checked)])
    faces = colors = None
    if with_faces:
        faces = np.concatenate([p.faces + start for p, start in zip(checked, starts, strict=False)])
    if widths := [piece.colors.shape[1] for piece in checked if piece.colors is not None]:
        colors = np.full((starts[-1], 4), (_GREY, _GREY, _GREY, 255), np.uint8)[:, : max(widths)]
        for piece, start in zip(checked, starts, strict=False):
            if piece.colors is not None:
                colors[start : start + len(piece.colors), : piece.colors.shape[1]] = piece.colors
    return _Piece(np.concatenate([piece.vertices for piece in checked]), faces, colors)


def _checked(piece: _Piece, with_faces: bool) -> _Piece:
    vertices, faces, colors = array.as_numpy(piece.vertices), None, piece.colors
    if vertices.ndim == 2 and vertices.shape[1] == 6 and colors is None and not with_faces:
        vertices, colors = vertices[:, :3], vertices[:, 3:]
    if vertices.ndim != 2 or vertices.shape[1] != 3 or vertices.dtype.kind not in "fiu":
        raise InvalidError(f"points are N x 3 numbers, not {vertices.dtype} {vertices.shape}")
    if with_faces:
        if piece.faces is None:
            raise UnsupportedError(f"a mesh from a {type_name(piece.vertices)} needs faces")
        faces = array.as_numpy(piece.faces)
        if faces.ndim != 2 or faces.shape[1] != 3 or faces.dtype.kind not in "iu":
            raise InvalidError(f"faces are M x 3 integers, not {faces.dtype} {faces.shape}")
        if faces.size and not 0 <= faces.min() <= faces.max() < len(vertices):
            raise InvalidError(f"faces must index the {len(vertices)} vertices, from 0")
        faces = faces.astype(np.int64)
    return _Piece(vertices, faces, None if colors is None else _as_bytes(colors, len(vertices)))


def _as_bytes(colors: Any, count: int) -> Any:
    colors = array.as_numpy(colors)
    if colors.shape not in ((3,), (4,), (count, 3), (count, 4)):
        raise InvalidError(f"colors of shape {colors.shape} are not RGB for {count} points")
    # Integers arrive as floats in an N x 6 array, and from Open3D's tensor meshes.
    are_levels = colors.dtype.kind != "f" or (
        (colors > 1).any() and (colors == colors.round()).all()
    )
    levels = colors if are_levels else np.rint(colors * 255.0)
    if not ((levels >= 0) & (levels <= 255)).all():
        raise InvalidError("colors are floats from 0 to 1, or integers from 0 to 255")
    return np.broadcast_to(levels.astype(np.uint8), (count, colors.shape[-1]))


def _wrapped(value: Any) -> Mesh | PointCloud:
    if isinstance(value, Mesh | PointCloud):
        return value
    has_faces = any(piece.faces is not None for piece in _pieces(value, None, None))
    return Mesh(value) if has_faces else PointCloud(value)


class Kind:
    """The kind of meshes or of point clouds, which differ only in their faces."""

    def __init__(self, kind: type[Mesh | PointCloud]) -> None:
        self._kind = kind

    def accepts(self, value: Any) -> bool:
        """Whether it is of this class, or is a trimesh or Open3D shape that becomes one."""
        first = value[0] if isinstance(value, list | tuple) and value else value
        return isinstance(_wrapped(value) if _is_foreign(first) else value, self._kind)

    def encode(self, value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
        """Store its arrays as a tree."""
        shape = _wrapped(value)
        if isinstance(shape, Mesh):
            arrays = {"vertices": shape.vertices, "faces": shape.faces, "colors": shape.colors}
            counts = {"vertices": len(shape.vertices), "faces": len(shape.faces)}
        else:
            arrays = {"points": shape.points, "colors": shape.colors}
            counts = {"vertices": len(shape.points)}
        return {**counts, "caption": shape.caption}, array.store(arrays, blob_writer)

    def decode(self, event: Media, blobs: Blobs) -> Any:
        """Load it as a `Mesh` or a `PointCloud`."""
        return self._kind(**array.decode(event, blobs), caption=event.meta["caption"])

    def suffixes(self, event: Media) -> tuple[str, ...]:
        """PLY and binary glTF."""
        return ".ply", ".glb"

    def export(self, event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
        """The shape as a file that 3D viewers open."""
        arrays = array.decode(event, blobs)
        vertices = arrays.get("vertices", arrays.get("points"))
        write = geometry_files.ply if suffix == ".ply" else geometry_files.glb
        return write(vertices, arrays.get("faces"), arrays["colors"])
