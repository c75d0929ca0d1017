"""Stored files, values and checkpoints, sent as attachments that no browser will run."""

import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath

import msgspec
import PIL.Image
import polars as pl
from starlette.responses import FileResponse
from starlette.types import Receive, Scope, Send

from runstore.dashboard.questions import AtStep, OfRun, Step
from runstore.dashboard.store import DashboardStore
from runstore.errors import InvalidError, NotFoundError, storage_errors
from runstore.events import Text
from runstore.store import Store
from runstore.values import output_files, spreadsheet
from runstore.values.media import kinds
from runstore.values.media.pixels import viewable

# Only for files that runstore encoded itself. All others are plain bytes.
_TYPES = {".png": "image/png", ".gif": "image/gif", ".wav": "audio/wav"}


class File(OfRun):
    """A request for a file that `Run.save` stored."""

    path: str


class Value(AtStep, kw_only=True):
    """A request for a logged value, as the kind of file that `suffix` says."""

    suffix: str


class State(OfRun):
    """A request for a checkpoint."""

    step: Step
    suffix: str
    name: str | None = None


class Attachment(FileResponse):
    """A file that is written for one answer, and removed however that ends."""

    def __init__(self, name: str, write: Callable[[Path], None], kind: str | None = None) -> None:
        name = re.sub(r'[\x00-\x1f\x7f"\\/:*?<>|]', "_", name)
        with storage_errors("make a temporary folder"):
            self._folder = tempfile.TemporaryDirectory(prefix="runstore-")
        path = Path(self._folder.name, "download" + PurePosixPath(name).suffix[:16])
        try:
            write(path)
        except BaseException:
            self._folder.cleanup()
            raise
        headers = {"content-security-policy": "default-src 'none'; sandbox"}
        super().__init__(path, 200, headers, kind or "application/octet-stream", filename=name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._folder:
            await super().__call__(scope, receive, send)


def file(store: Store, query: Mapping[str, str]) -> Attachment:
    """Send a stored file."""
    asked = msgspec.convert(query, File)
    run = store.run(asked.run)
    return Attachment(PurePosixPath(asked.path).name, lambda to: run.export_file(asked.path, to))


def value(store: DashboardStore, query: Mapping[str, str]) -> Attachment:
    """Send a logged value as a file."""
    asked = msgspec.convert(query, Value, strict=False)
    event, blobs, _ = store.logged(asked.run, asked.key, asked.step, asked.number)
    _, content = kinds.file_of(event, blobs, asked.suffix)
    # Text is exported under any suffix, so that alone does not make a file a picture.
    kind = None if isinstance(event, Text) else _TYPES.get(asked.suffix)
    name = f"{asked.run}-{asked.key}-{asked.step}{asked.suffix}"
    return Attachment(name, lambda to: output_files.write(to, [content]), kind)


def preview(store: DashboardStore, query: Mapping[str, str]) -> Attachment:
    """Send an image as a PNG of bytes. Browsers show no TIFF, and most 16-bit images as black."""
    asked = msgspec.convert(query, AtStep, strict=False)
    event, blobs, _ = store.logged(asked.run, asked.key, asked.step, asked.number)
    if not isinstance(picture := kinds.value_of(event, blobs), PIL.Image.Image):
        raise InvalidError(f"{asked.key!r} is not an image")
    return Attachment("preview.png", viewable(picture).save, _TYPES[".png"])


def checkpoint(store: DashboardStore, query: Mapping[str, str]) -> Attachment:
    """Send a checkpoint as the kind of file that the request's suffix says."""
    asked = msgspec.convert(query, State, strict=False)
    label = f"{asked.step}-{asked.name}" if asked.name else str(asked.step)
    # One step may have several, so neither the step nor the name alone says which.
    for saved in reversed(store.checkpoints(asked.run)):
        if (saved.step, saved.name) == (asked.step, asked.name):
            return Attachment(f"{asked.run}-{label}{asked.suffix}", saved.export)
    raise NotFoundError(f"run {asked.run!r} has no checkpoint {label}: it may have been freed")


def csv(frames: Iterable[pl.DataFrame]) -> Attachment:
    """Send frames as one CSV file, with no text that a spreadsheet would run."""

    def write(path: Path) -> None:
        with storage_errors("write a temporary file"), path.open("wb") as target:
            for number, frame in enumerate(frames):
                safe = pl.DataFrame([_guarded(column) for column in frame.iter_columns()])
                safe.write_csv(target, include_header=not number, quote_style="non_numeric")

    return Attachment("data.csv", write)


def _guarded(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        texts = column.unique().drop_nulls()
        changed = {text: safe for text in texts if (safe := spreadsheet.guarded(text)) != text}
        column = column.replace(changed) if changed else column
    return column.alias(spreadsheet.guarded(column.name))
