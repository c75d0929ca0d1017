"""Finding where a table's rows lie: in parts, in packs and in the logs."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from runstore.errors import StorageError
from runstore.history.format.commit import Part, Table
from runstore.history.format.parts import PartChecker
from runstore.query.cache import packs
from runstore.query.cache.active import ActiveRun
from runstore.query.cache.sources import Sources
from runstore.query.cache.summary_index import IdleRun
from runstore.storage import workers

Idle = Mapping[str, IdleRun]
Active = Mapping[str, ActiveRun]


@dataclass(frozen=True)
class Locator:
    """Turns runs into the `Sources` of a table, and tells `warn` of each damaged part."""

    prefix: str  # of the runs' folders
    checker: PartChecker
    packs: packs.Packs
    warn: Callable[[str], None]
    leaving_out: Callable[[str], AbstractContextManager[None]]  # a run that cannot be read

    def sources(self, table: Table, idle: Idle, active: Active, packed: bool) -> Sources:
        """Locate the rows of these runs. With `packed`, packs stand in for small parts."""
        renamed = {run_id: run.renamed for run_id, run in idle.items() if run.renamed}
        for run_id, run in active.items():
            if own := run.snapshot.metadata.key_names.as_shown():
                renamed[run_id] = own
        if table == "events" or not renamed:
            return self._as_logged(table, idle, active, packed)
        sources, corrected = (
            self._as_logged(
                table,
                {run_id: run for run_id, run in idle.items() if (run_id in renamed) == which},
                {run_id: run for run_id, run in active.items() if (run_id in renamed) == which},
                packed,
            )
            for which in (False, True)
        )
        sources.corrected, sources.renamed = corrected, renamed
        return sources

    def path(self, run_id: str, part: Part) -> str:
        """Return the path of a run's part."""
        return f"{self.prefix}{run_id}{os.sep}{part.name}"

    def _as_logged(self, table: Table, idle: Idle, active: Active, packed: bool) -> Sources:
        sources = Sources(table)
        parts = {
            part.digest: (run_id, part)
            for run_id in sorted(idle)
            for part in idle[run_id].parts
            if part.table == table
        }
        if packed and table == "metrics" and len(parts) >= packs.MIN_PARTS:
            for pack, members in self.packs.current().items():
                if taken := {d for d in members if parts.pop(d, None)}:
                    sources.packs[str(pack)] = [members[d] for d in members.keys() - taken]
        sources.files = self._valid_paths(parts.values())
        for run_id, run in active.items():
            with self.leaving_out(run_id):
                records = run.snapshot.records
                deletion_vectors, fresh = records.deletion_vectors, run.fresh(table)
                for path in self._valid_paths((run_id, part) for part in records.parts(table)):
                    if vector := deletion_vectors.get(os.path.basename(path)):
                        sources.with_deletions[path] = vector.superseded
                    else:
                        sources.files.append(path)
                sources.fresh += fresh
        return sources

    def _valid_paths(self, parts: Iterable[tuple[str, Part]]) -> list[str]:
        """Return the paths of the parts that match their hashes, and warn of the rest."""
        by_path = {self.path(run_id, part): part for run_id, part in parts}

        def check(path: str) -> None:
            try:
                if damage := self.checker.error_in(path, by_path[path]):
                    raise damage
            except StorageError as error:
                self.warn(str(error))
                del by_path[path]

        unknown = [p for p, part in by_path.items() if not self.checker.knows(p, part.digest)]
        workers.each(check, unknown, alone=len(unknown) < 4)
        return list(by_path)
