"""A run sent to Weights & Biases through its client, which decides where to and whether online."""

import tempfile
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from runstore.errors import StorageError, needs_extra
from runstore.events import Media, Text
from runstore.history.state.snapshot import Snapshot
from runstore.interchange.exports import records

with needs_extra("wandb", "an export to W&B"):
    import wandb

_RESERVED = ("_step", "_timestamp", "_runtime")
# Left on, these would describe the exporting process as if it were the training.
_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def send(
    run: Snapshot, keys: list[str] | None, owner: str | None, project: str, left_out: Counter[str]
) -> int:
    """Upload a run, and return the number of records sent. The others are counted in `left_out`."""
    records.check_is_real(wandb)
    metadata, exit_code = run.metadata, 1
    dest = wandb.init(
        entity=owner,
        project=project,
        id=run.run_id,
        name=metadata.name or run.run_id,
        group=metadata.group,
        notes=metadata.notes,
        tags=metadata.tags,
        config=metadata.config,
        resume="never",  # so that a second export is refused, and doubles nothing
        reinit="create_new",
        settings=wandb.Settings(quiet=True, **_SETTINGS),
    )
    with tempfile.TemporaryDirectory(prefix="runstore-") as folder:
        try:
            if dest.disabled:
                raise StorageError("W&B's client is disabled")
            sent = _send_history(run, keys, dest, Path(folder), left_out)
            exit_code = int(run.status in ("failed", "crashed", "interrupted"))
        finally:
            dest.finish(exit_code)
    return sent


def _send_history(
    run: Snapshot, keys: list[str] | None, dest: Any, folder: Path, left_out: Counter[str]
) -> int:
    sent, began = 0, records.began(run)
    for step, together in groupby(records.live(run, keys), lambda record: record.step):
        every = list(together)
        if step < 0:
            left_out["negative steps"] += len(every)
            continue
        latest, row = {record.label: record for record in every}, {}
        left_out.update(["repeats at one step"] * (len(every) - len(latest)))
        for label, record in latest.items():
            with records.unless_damaged(record, left_out):
                if (value := _value_of(run, record.value, folder)) is None:
                    left_out[records.kind_of(record.value)] += 1
                else:
                    row[f"key{label}" if label in _RESERVED else label] = value
        if row:
            time = max(record.time for record in every)
            clock = {"_timestamp": time, "_runtime": max(time - began, 0)}
            dest.log(row | clock, step=step, commit=True)
            sent += len(row)
    return sent


def _value_of(run: Snapshot, value: Any, folder: Path) -> Any:
    match value:
        case float():
            return value
        case Text():
            return value.text
        case Media(kind="table", meta={"columns": columns, "rows": rows}):
            return wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
        case Media(kind="histogram", meta={"edges": edges, "counts": counts}):
            merged = -(-len(counts) // wandb.Histogram.MAX_LENGTH)  # bins that become one
            counts = np.add.reduceat(counts, range(0, len(counts), merged))
            return wandb.Histogram(np_histogram=(counts, [*edges[:-1:merged], edges[-1]]))
        case Media(kind="image" | "animation" | "audio" | "mesh" | "points"):
            suffix, content = records.file_of(run, value)
            (file := folder / f"{value.blob}{suffix}").write_bytes(content)
            kind = {".png": wandb.Image, ".gif": wandb.Video, ".wav": wandb.Audio}.get(suffix)
            return (kind or wandb.Object3D)(str(file), caption=value.meta.get("caption"))
    return None
