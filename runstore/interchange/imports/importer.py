"""An import from start to end."""

import codecs
import os
from collections.abc import Iterable
from pathlib import Path

from runstore import progress
from runstore.errors import InvalidError, NoFileError
from runstore.history.maintenance.editing import check_project
from runstore.interchange.imports import finding, writing
from runstore.interchange.imports.report import Reading, Report
from runstore.query.cache.run_cache import RunCache
from runstore.storage.root import check_writable
from runstore.values.scalars import as_path, checked_text

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def import_into(
    root: Path,
    paths: Paths,
    project: str | None,
    step: str | None,
    decimal: str | None,
    encoding: str | None,
) -> Report:
    """Import all that is at `paths`. The store is made when there is a run to put in it."""
    check_writable(root)
    project = None if project is None else check_project(project)
    reading = _reading(step, decimal, encoding)
    given = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    # Without links, so that a file is the same by whichever way it is reached.
    places = [_resolved(as_path(path)) for path in given]
    if missing := [path for path in places if not path.exists()]:
        raise NoFileError(f"cannot import {missing[0]}: there is no such file or folder")
    report = reading.report
    for job in progress.each("Importing", finding.jobs_at(places, reading), shown=True):
        with reading.trying(job.path):
            for source in job.read(reading):
                with reading.trying(source.path):
                    writing.write(root, source, project, reading)
    if report.runs:
        RunCache(root).reindex()
    report.failures = list(dict.fromkeys(report.failures))  # several runs may share a config
    report.runs = list(dict.fromkeys(report.runs))
    report.unchanged = sorted(set(report.unchanged) - set(report.runs))
    if not (report.runs or report.unchanged or report.failures):
        for path in places:
            reading.fail(path, "nothing that runstore imports was found there")
    return report


def _resolved(path: Path) -> Path:
    """A link to a file keeps its own name, which tells its format."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _reading(step: str | None, decimal: str | None, encoding: str | None) -> Reading:
    if decimal not in (None, ".", ","):
        raise InvalidError(f"decimal is '.' or ',', not {decimal!r}")
    if encoding is not None:
        try:
            codecs.encode("", checked_text(encoding, "encoding")).decode(encoding)
        except (LookupError, TypeError, AttributeError):
            raise InvalidError(f"there is no encoding {encoding!r}") from None
    return Reading(None if step is None else checked_text(step, "step"), decimal, encoding)
