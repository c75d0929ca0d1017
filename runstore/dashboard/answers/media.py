"""The logged values that are not numbers, in forms that the page can draw."""

from typing import Any

import numpy as np
import PIL.Image
import polars as pl

from runstore import events
from runstore.dashboard import downloads
from runstore.dashboard.questions import AtStep, OfRuns
from runstore.dashboard.store import DashboardStore
from runstore.errors import InvalidError, NotFoundError
from runstore.query.analysis.selection import where
from runstore.store import Store
from runstore.values.media import kinds
from runstore.values.media.animation import Animation
from runstore.values.media.array import as_numpy
from runstore.values.media.audio import Audio
from runstore.values.media.geometry import Mesh, PointCloud
from runstore.values.media.histogram import Histogram
from runstore.values.media.pixels import finite_range, is_deep
from runstore.values.media.table import Table
from runstore.values.state.tensors import library_of
from runstore.values.state.tree import named_leaves

MAX_ROWS = 500  # of a table, unless all are asked for
MAX_TEXT = 100_000  # characters
MAX_POINTS = 200_000  # of a point cloud, and of a mesh that is drawn with its faces


class Wanted(AtStep):
    """A request for a value. A `whole` table has all its rows, and every digit of its cells."""

    whole: bool = False


def index(store: Store, asked: OfRuns) -> Any:
    """Return the steps at which each run logged each key, and its latest value's kind.

    Each step has a count of its records, and a version that changes whenever they do.
    """
    own, ids = where(run_id=asked.runs)
    query = f"""
        select
            key, run_id, arg_max(kind, time) as kind, max(time) as time,
            list(step order by step) as steps, list(records order by step) as counts,
            list(version order by step) as versions
        from (
            select
                key, run_id, step, arg_max(kind, time) as kind, max(time) as time,
                count(*) as records, bit_xor(hash(rank, attempt, seq, time)) % 1000000 as version
            from (
                select key, run_id, kind, step, time, rank, attempt, seq from media where {own}
                union all
                select key, run_id, 'text', step, time, rank, attempt, seq from texts where {own}
            )
            group by key, run_id, step
        )
        group by key, run_id order by key, run_id
    """
    return store.sql(query, ids * 2)


def value(store: DashboardStore, asked: Wanted) -> dict[str, Any]:
    """Return a logged value. Pictures and sound are only described: the page downloads them."""
    try:
        event, blobs, rank = store.logged(asked.run, asked.key, asked.step, asked.number)
    except NotFoundError:
        if asked.number is not None:
            raise
        return _described(str(store.run(asked.run).load(asked.key, asked.step)))  # a number
    return _described(kinds.value_of(event, blobs), asked.whole) | {"rank": rank}


def points_csv(store: DashboardStore, asked: AtStep) -> downloads.Attachment:
    """Send every point of a point cloud, or every vertex of a mesh, as CSV."""
    event, blobs, _ = store.logged(asked.run, asked.key, asked.step, asked.number)
    if not isinstance(shape := kinds.value_of(event, blobs), Mesh | PointCloud):
        raise InvalidError(f"{asked.key!r} is not a mesh or a point cloud")
    points = shape.vertices if isinstance(shape, Mesh) else shape.points
    columns = dict(zip("xyz", points.T, strict=True))
    if shape.colors is not None:
        columns |= zip(("red", "green", "blue", "alpha"), shape.colors.T, strict=False)
    return downloads.csv([pl.DataFrame(columns)])


def _described(logged: Any, whole: bool = False) -> dict[str, Any]:
    match logged:
        case str():
            return {"kind": "text", "text": logged[:MAX_TEXT], "length": len(logged)}
        case PIL.Image.Image():
            suffix = ".tiff" if logged.format == "TIFF" else ".png"
            ends = finite_range(np.asarray(logged)) if is_deep(logged) else None
            more = {"suffix": suffix, "levels": ends and [float(end) for end in ends]}
            return _picture(logged.size, logged.info.get("caption")) | more
        case Animation():
            return _picture(logged.frames[0].size, logged.caption) | {"suffix": ".gif"}
        case Audio():
            return {"kind": "audio", "caption": logged.caption, "suffix": ".wav"}
        case Table():
            rows = [[*map(_exact, row)] for row in logged.rows] if whole else logged.rows[:MAX_ROWS]
            table = {"columns": logged.columns, "rows": rows, "length": len(logged.rows)}
            return {"kind": "table", "suffix": ".csv", **table}
        case Histogram():
            return {"kind": "histogram", "suffix": ".json", **vars(logged)}
        case Mesh():
            return _shape(logged.vertices, logged.faces, logged.colors, logged.caption)
        case PointCloud():
            return _shape(logged.points, None, logged.colors, logged.caption)
    return _described(_arrays_as_text(logged)) | {"suffix": ".npz"}


def _exact(cell: Any) -> Any:
    """A cell in a form that loses no digit in JavaScript, whose numbers are all floats."""
    is_long = isinstance(cell, int) and abs(cell) >= 2**53
    return events.to_json(cell) if is_long or isinstance(cell, list | dict) else cell


def _picture(size: tuple[int, int], caption: str | None) -> dict[str, Any]:
    return {"kind": "picture", "width": size[0], "height": size[1], "caption": caption}


def _shape(points: Any, faces: Any, colors: Any, caption: str | None) -> dict[str, Any]:
    stride = -(-len(points) // MAX_POINTS) or 1
    return {
        "kind": "shape",
        "points": points[::stride].astype(np.float64).T,
        "faces": faces.T if faces is not None and stride == 1 else None,
        "colors": None if colors is None else colors[::stride, :3],
        "length": len(points),
        "caption": caption,
        "suffix": ".ply",
    }


def _arrays_as_text(tree: Any) -> str:
    pieces = []
    for name, leaf in named_leaves(tree, "/").items():
        if library_of(leaf):
            array = as_numpy(leaf)
            shown = np.array2string(array, precision=4, threshold=200)
            pieces.append(f"{name}: {leaf.dtype} {list(array.shape)}\n{shown}")
        else:
            pieces.append(f"{name}: {leaf!r}")
    return "\n\n".join(pieces)
