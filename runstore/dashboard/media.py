"""The logged values that are not numbers, in forms that the page can draw."""

import math
from typing import Any

import numpy as np
import PIL.Image

from runstore.dashboard.questions import OfRun, OfRuns, Step
from runstore.query.analysis import repeats
from runstore.query.analysis.selection import where
from runstore.store import Store
from runstore.values.media.animation import Animation
from runstore.values.media.array import as_numpy
from runstore.values.media.audio import Audio
from runstore.values.media.geometry import Mesh, PointCloud
from runstore.values.media.histogram import Histogram
from runstore.values.media.table import Table
from runstore.values.state.tensors import library_of
from runstore.values.state.tree import named_leaves

MAX_ROWS = 500  # of a table
MAX_TEXT = 100_000  # characters
MAX_POINTS = 200_000  # of a point cloud, and of a mesh that is drawn with its faces
_STEPS, _BINS = 200, 64  # of a heat map


class OfKey(OfRun):
    """A request about one key of a run."""

    key: str


class AtStep(OfKey):
    """A request for a key's value at one step."""

    step: Step


def index(store: Store, asked: OfRuns) -> Any:
    """Return the steps at which each run logged each key, and its latest value's kind."""
    own, ids = where(run_id=asked.runs)
    query = f"""
        select
            key, run_id, arg_max(kind, time) as kind, max(time) as time,
            list(distinct step order by step) as steps
        from (
            select key, run_id, kind, step, time from media where {own}
            union all
            select key, run_id, 'text', step, time from texts where {own}
        )
        group by key, run_id order by key, run_id
    """
    return store.sql(query, ids * 2)


def value(store: Store, asked: AtStep) -> dict[str, Any]:
    """Return a logged value. Pictures and sound are only described: the page downloads them."""
    match logged := store.run(asked.run).load(asked.key, asked.step):
        case str() | float():
            return {"kind": "text", "text": str(logged)[:MAX_TEXT], "length": len(str(logged))}
        case PIL.Image.Image():
            suffix = ".tiff" if logged.format == "TIFF" else ".png"
            return _picture(logged.size, logged.info.get("caption")) | {"suffix": suffix}
        case Animation():
            return _picture(logged.frames[0].size, logged.caption) | {"suffix": ".gif"}
        case Audio():
            return {"kind": "audio", "caption": logged.caption, "suffix": ".wav"}
        case Table():
            table = {"columns": logged.columns, "rows": logged.rows[:MAX_ROWS]}
            return {"kind": "table", "length": len(logged.rows), "suffix": ".csv", **table}
        case Histogram():
            return {"kind": "histogram", "suffix": ".json", **vars(logged)}
        case Mesh():
            return _shape(logged.vertices, logged.faces, logged.colors, logged.caption)
        case PointCloud():
            return _shape(logged.points, None, logged.colors, logged.caption)
    text = _arrays_as_text(logged)[:MAX_TEXT]
    return {"kind": "text", "text": text, "length": len(text), "suffix": ".npz"}


def histograms(store: Store, asked: OfKey) -> dict[str, Any]:
    """Return a key's histograms on one grid of bins, each as shares of its fullest bin."""
    rows, params = "from histograms where run_id = ? and key = ?", [asked.run, asked.key]
    every = repeats.latest(store, rows, params, "{'edges': edges, 'counts': counts}").sort("step")
    shown = every.reverse().gather_every(math.ceil(len(every) / _STEPS) or 1).reverse()
    logged = shown.select("step", "value").unnest("value").rows()
    low = min((edges[0] for _, edges, _ in logged), default=0.0)
    high = max((edges[-1] for _, edges, _ in logged), default=1.0)
    share = np.linspace(0, 1, _BINS + 1)
    grid = low * (1 - share) + high * share  # high - low may overflow
    columns = []
    for _, edges, counts in logged:
        binned = np.diff(np.interp(grid, edges, np.cumsum([0, *counts])))
        columns.append((binned / (binned.max() or 1)).round(3))
    return {"steps": [step for step, _, _ in logged], "edges": grid, "shares": columns}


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
