"""The logged values that are not numbers, in forms that the page can draw."""

from typing import Annotated, Any

import numpy as np
import PIL.Image
from msgspec import Meta

from runstore import events
from runstore.dashboard.questions import OfKey, OfRuns, Step
from runstore.dashboard.store import DashboardStore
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

MAX_TEXT = 100_000  # characters
MAX_POINTS = 200_000  # of a point cloud, and of a mesh that is drawn with its faces


class AtStep(OfKey):
    """A request for a key's value at one step, or for the one with a `number` among several."""

    step: Step
    number: Annotated[int, Meta(ge=0)] | None = None
    version: int = 0  # of the step's records. It only keeps a browser from reusing an old picture.


def index(store: Store, asked: OfRuns) -> Any:
    """Return the steps at which each run logged each key, and its latest value's kind.

    Each step has a count of its records, and a version that changes whenever they do.
    """
    own, ids = where(run_id=asked.runs)
    query = f"""
        select
            key, run_id, arg_max(kind, time) as kind, list(step order by step) as steps,
            list(records order by step) as counts, list(version order by step) as versions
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


def value(store: DashboardStore, asked: AtStep) -> dict[str, Any]:
    """Return a logged value. Pictures and sound are only described: the page downloads them."""
    event, blobs, rank = store.logged(asked.run, asked.key, asked.step, asked.number)
    return _described(kinds.value_of(event, blobs)) | {"rank": rank}


def _described(logged: Any) -> dict[str, Any]:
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
            rows = [[_whole(cell) for cell in row] for row in logged.rows]
            return {"kind": "table", "suffix": ".csv", "columns": logged.columns, "rows": rows}
        case Histogram():
            return {"kind": "histogram", "suffix": ".json", **vars(logged)}
        case Mesh():
            return _shape(logged.vertices, logged.faces, logged.colors, logged.caption)
        case PointCloud():
            return _shape(logged.points, None, logged.colors, logged.caption)
    text = _arrays_as_text(logged)
    return {"kind": "array", "text": text[:MAX_TEXT], "length": len(text), "suffix": ".npz"}


def _whole(cell: Any) -> Any:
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
