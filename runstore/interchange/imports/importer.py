"""An import from start to end."""

import codecs
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from runstore import progress
from runstore.errors import InvalidError, NoFileError
from runstore.history.maintenance.editing import check_project
from runstore.interchange.imports import finding, placing, writing
from runstore.interchange.imports.report import Dates, Reading, Report, Restarts
from runstore.interchange.imports.source import Shaped
from runstore.query.cache.run_cache import RunCache
from runstore.storage.root import check_writable
from runstore.values.scalars import as_path, checked_text

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def import_into(root: Path, paths: Paths, project: str | None, reading: Reading) -> Report:
    """Import all that is at `paths`. The store is made when there is a run to put in it."""
    if not reading.report.dry_run:
        check_writable(root)
    project = None if project is None else check_project(project)
    given = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    # Without links, so that a file is the same by whichever way it is reached.
    places = [_resolved(as_path(path)) for path in given]
    if missing := [path for path in places if not path.exists()]:
        raise NoFileError(f"cannot import {missing[0]}: there is no such file or folder")
    report = reading.report
    for job in progress.each("Importing", finding.jobs_at(places, reading), shown=True):
        with reading.trying(job.path):
            for each in job.read(reading):
                shaped = each if isinstance(each, Shaped) else Shaped([each])
                with reading.trying(shaped.sources[0].path):
                    for source in placing.sources_for(root, shaped, reading):
                        with reading.trying(source.path):
                            writing.write(root, source, project, reading)
    if report.runs and not report.dry_run:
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


def reading_of(
    step: str | None,
    decimal: str | None,
    encoding: str | None,
    dates: Any,
    run_columns: str | Iterable[str],
    config_columns: str | Iterable[str],
    restarts: Any,
    dry_run: bool,
) -> Reading:
    """Check an import's options."""
    for name, value, choices in (("dates", dates, Dates), ("restarts", restarts, Restarts)):
        if value not in (None, *get_args(choices)):
            raise InvalidError(f"{name} is one of {', '.join(get_args(choices))}, not {value!r}")
    if decimal not in (None, ".", ","):
        raise InvalidError(f"decimal is '.' or ',', not {decimal!r}")
    if encoding is not None:
        try:
            codecs.encode("", checked_text(encoding, "encoding")).decode(encoding)
        except (LookupError, TypeError, AttributeError):
            raise InvalidError(f"there is no encoding {encoding!r}") from None
    step = None if step is None else checked_text(step, "step")
    columns = _columns(run_columns, "run_columns"), _columns(config_columns, "config_columns")
    return Reading(step, decimal, encoding, dates, *columns, restarts, Report(dry_run=dry_run))


def _columns(given: str | Iterable[str], what: str) -> tuple[str, ...]:
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(checked_text(name, what) for name in names)
