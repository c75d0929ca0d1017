"""A run sent to Comet through its client, which decides where to and whether online."""

import io
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

from runstore.errors import StorageError, needs_extra
from runstore.events import Media, Text
from runstore.history.state.snapshot import Snapshot
from runstore.interchange.exports import records
from runstore.interchange.exports.records import Record
from runstore.storage.blobs import digest_of
from runstore.values.config.plain import leaves
from runstore.values.media import kinds

with needs_extra("comet", "an export to Comet"):
    import comet_ml

# Left on, these would describe the exporting process as if it were the training.
_OFF = (
    "auto_log_co2",
    "auto_metric_logging",
    "auto_output_logging",
    "auto_param_logging",
    "log_code",
    "log_env_details",
    "log_git_metadata",
    "log_git_patch",
    "log_graph",
    "parse_args",
)


def send(
    run: Snapshot, keys: list[str] | None, owner: str | None, project: str, left_out: Counter[str]
) -> int:
    """Upload a run, and return the number of records sent. The others are counted in `left_out`."""
    records.check_is_real(comet_ml)
    metadata, sent = run.metadata, 0
    # The same at each export, so that a second is refused, and doubles nothing.
    key = digest_of(f"{owner}/{project}/{run.run_id}/{records.began(run)}".encode())[:32]
    options = comet_ml.ExperimentConfig(
        name=metadata.name or run.run_id,
        tags=list(metadata.tags),
        display_summary_level=0,
        **dict.fromkeys(_OFF, False),
    )
    dest = comet_ml.start(
        workspace=owner, project_name=project, experiment_key=key, mode="create",
        experiment_config=options,
    )  # fmt: skip
    try:
        if not dest.alive:  # the client only logs why, and then ignores all calls
            raise StorageError("Comet's client started no experiment: it failed, or is disabled")
        if metadata.config:
            dest.log_parameters(dict(leaves(metadata.config)))
        about = {"id": run.run_id, "status": run.status}
        about |= {name: text for name in ("group", "notes") if (text := getattr(metadata, name))}
        dest.log_others({f"runstore_{name}": text for name, text in about.items()})
        for record in records.live(run, keys):
            with records.unless_damaged(record, left_out):
                if _send_one(run, record, dest):
                    sent += 1
                else:
                    left_out[records.kind_of(record.value)] += 1
    finally:
        dest.end()
    return sent


def _send_one(run: Snapshot, record: Record, dest: Any) -> bool:
    label, step, _, value = record
    match value:
        case float():
            dest.log_metric(label, value, step=step)
            return True
        case Text():
            return bool(dest.log_text(value.text, step, {"key": label}))
        case Media(kind="histogram", meta={"edges": edges, "counts": counts}):
            histogram = comet_ml.Histogram()  # it has bins of its own
            histogram.add([low / 2 + high / 2 for low, high in pairwise(edges)], counts)
            return bool(dest.log_histogram_3d(histogram, label, step))
        case Media() if value.kind in kinds.KINDS:
            suffix, content = records.file_of(run, value)
            caption = value.meta.get("caption")
            about = {"step": step, "metadata": {"caption": caption} if caption else None}
            if value.kind == "audio":  # which it takes only by path, and copies at once
                with tempfile.TemporaryDirectory(prefix="runstore-") as folder:
                    (path := Path(folder, "sound.wav")).write_bytes(content)
                    return bool(dest.log_audio(str(path), file_name=label + suffix, **about))
            file = io.BytesIO(content)
            if value.kind in ("image", "animation"):
                return bool(dest.log_image(file, label, image_format=suffix[1:], **about))
            return bool(dest.log_asset(file, label + suffix, **about))
    return False
