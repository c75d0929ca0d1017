"""Which tables in a folder belong together, and in which tool's layout."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from runstore.interchange.imports.report import MALFORMED, Reading
from runstore.interchange.imports.source import Shaped, Source
from runstore.interchange.imports.tables import delimited, json_logs, runs
from runstore.interchange.imports.tables.details import Details
from runstore.interchange.imports.tables.layout import Layout
from runstore.interchange.imports.tables.layouts import LAYOUTS, PLAIN
from runstore.interchange.imports.tables.table import ROWS, File, Table


@dataclass
class Group:
    """Tables that are read together. `others` repeat them, or are no logs of their own."""

    folder: Path
    layout: Layout
    files: list[File]
    others: list[File] = field(default_factory=list)


def folder_of(path: Path) -> Path:
    """The folder of the run that a file may belong to."""
    for layout in filter(lambda layout: layout.subfolder, LAYOUTS):
        own = Path(layout.subfolder or "")
        for above in path.parents:
            if above.name == own.parts[0] and (above.parent / own).is_dir():
                return above.parent
    return path.parent


def has_a_layouts_name(name: str) -> bool:
    """Whether some tool gives this name to its log."""
    return any(layout.form(name) is not None for layout in LAYOUTS)


def groups_in(folder: Path, files: list[File], reading: Reading) -> list[Group]:
    """Sort the files of a folder into groups. One that no layout recognises is a group alone."""
    left = {file.path.relative_to(folder).as_posix(): file for file in files}
    heads: dict[Path, Table] = {}

    def fits(layout: Layout, name: str, file: File) -> bool:
        if layout.form(name) is None and not layout.part(name):
            return False
        if file.path not in heads:
            heads[file.path] = _head(file, reading)
        return layout.is_in(folder) or layout.recognises(heads[file.path])

    groups = []
    for layout in LAYOUTS:
        near = left
        if not (layout.summary in left or any(fits(layout, *each) for each in left.items())):
            continue
        if not layout.only_given:
            near = _around(folder, layout, left)
        own = {name: file for name, file in near.items() if fits(layout, name, file)}
        for group in _groups_of(folder, layout, own):
            for name, file in near.items():
                if name == layout.summary or (layout.stores(name) and name in left):
                    group.others.append(file)
            taken = {file.path for file in (*group.files, *group.others)}
            if "files" in layout.labels:
                taken |= _artifacts(
                    group, [f for f in left.values() if f.path not in taken], reading
                )
            left = {name: file for name, file in left.items() if file.path not in taken}
            groups.append(group)
    # A file such as progress.txt was only found by its name, and may be prose.
    plain = [f for f in left.values() if f.named or f.is_json or f.path.suffix.lower() != ".txt"]
    return groups + [Group(file.path.parent, PLAIN, [file]) for file in plain]


def read(group: Group, reading: Reading) -> Iterator[Shaped]:
    """Read the runs of a group."""
    folder, layout, read_tables = group.folder, group.layout, []
    for file in group.files:
        with reading.trying(file.path):
            is_empty = layout.is_in(folder) and not file.path.stat().st_size  # as yet
            if is_empty or file.path.name == layout.unparsed:
                read_tables.append(Table(file, []))
            elif table := _read(file, reading, layout.is_a_tool):
                read_tables.append(table)
    if not read_tables:
        return
    details = Details(folder, layout, read_tables, reading)
    tables = runs.tables_of(folder, layout, read_tables, reading)
    if sources := runs.sources_of(folder, layout, tables, details, reading):
        yield Shaped(sources, partial(_earlier, group, read_tables, tables, reading))


def _earlier(
    group: Group, read_tables: list[Table], tables: list[Table], reading: Reading
) -> Iterator[Source]:
    """The runs that the files give if each is taken as it stands."""
    if group.layout is PLAIN and len(tables) == 1:
        with suppress(*MALFORMED):
            if runs.as_it_stands(read_tables[0], reading.step) == tables[0]:
                return
    steps = [reading.step or None]
    if not reading.step:  # which an earlier import may have been told
        steps += dict.fromkeys(table.step for table in tables if table.stream == ROWS)
    quiet, others = Reading(reading.step, reading.decimal, reading.encoding), []
    for file in group.others:
        with suppress(OSError, *MALFORMED):
            others.append(_read(file, quiet, is_log=True))
    for table in filter(None, [*read_tables, *others]):
        yield from runs.earlier_sources(table, steps, reading)


def _groups_of(folder: Path, layout: Layout, files: dict[str, File]) -> Iterator[Group]:
    """One group for each run that the paths name, or one for all downloads."""
    forms = {name: form for name in files if (form := layout.form(name)) is not None}
    counts = Counter(forms.values())  # several of one form are not one log
    logs = [files[n] for n in sorted(forms, key=forms.__getitem__) if counts[forms[n]] == 1]
    parts: dict[str, list[File]] = {"": logs[:1]}
    for name, file in sorted(files.items()):
        if part := layout.part(name):
            parts.setdefault("" if layout.are_downloads else layout.run_of(part), []).append(file)
    for own in parts.values():
        if len(own) >= layout.min_files:
            yield Group(folder, layout, own, logs[1:])


def _artifacts(group: Group, files: list[File], reading: Reading) -> set[Path]:
    """Those of the files that the run lists as its own, unless the user has named them."""
    found = {file.path for file in files if not file.named}
    if found:
        found &= {*Details(group.folder, group.layout, [], Reading()).files.values()}
    for path in sorted(found):
        reading.note(path, "it is stored as a file of its run; name it to import it as a run")
    return found


def _around(folder: Path, layout: Layout, given: dict[str, File]) -> dict[str, File]:
    """All the files that may belong to a run, of which some were given."""
    top = next(iter(given.values())).top
    return {
        path.relative_to(folder).as_posix(): File(path, top, False, path.suffix.lower() == ".json")
        for path in layout.paths_in(folder)
    } | given


def _head(file: File, reading: Reading) -> Table:
    """The start of a table, by which it is recognised. Its errors are left to the full read."""
    with suppress(OSError, *MALFORMED):
        return (json_logs.head if file.is_json else delimited.head)(file, reading)
    return Table(file, [])


def _read(file: File, reading: Reading, is_log: bool) -> Table | None:
    return (json_logs.read if file.is_json else delimited.read)(file, reading, is_log)
