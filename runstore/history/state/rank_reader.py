"""Reading a run as one of its ranks does: its own records, and the others' control events."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from runstore.history.format.segments import Batch
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage.blobs import Fetch


class RankReader(RunReader):
    """Takes snapshots with one rank's records, which read the objective's rank only for scores."""

    def __init__(self, root: Path, run_id: str, rank: int, fetch: Fetch | None = None) -> None:
        super().__init__(root, run_id, rank=rank, fetch=fetch)
        # Whoever uses one of these takes it out, since another thread may ask meanwhile.
        self._others: dict[tuple[int, int | None], RunReader] = {}  # by generation and rank
        self._searches: dict[tuple[int, frozenset[str]], _Search] = {}  # by generation and keys

    def read(self, limit: int | None = None) -> Snapshot | None:
        """Return a snapshot that can find its scores."""
        if run := super().read(limit):
            run.find_scores = self._find_scores
        return run

    def _find_scores(self, run: Snapshot) -> Snapshot | None:
        """Read the lowest rank that has live values of the objective, unless that is `run`'s.

        If that rank may have handed the objective over to another, read all.
        """
        candidates = self._candidates(run)
        for rank in candidates:
            other = run if rank == run.rank else self._read_rank(run, rank)
            if other and other.has_objective(rank):
                if run.metadata.may_hand_over(rank) and any(candidates):
                    return self._read_rank(run, None)
                return None if other is run else other
        return None

    def _candidates(self, run: Snapshot) -> Iterator[int]:
        """Yield the ranks that may have logged the objective. As a rule, the first has."""
        if not (objective := run.metadata.logged_objective):
            return
        yield (lowest := run.metadata.ranks[0])
        name = run.files.generation, frozenset(run.metadata.key_names.synonyms(objective.key))
        search = self._searches.pop(name, None) or _Search(run, name[1])
        ranks = search.ranks()
        self._searches = {name: search}
        yield from sorted(ranks - {lowest})

    def _read_rank(self, run: Snapshot, rank: int | None) -> Snapshot | None:
        name = run.files.generation, rank
        reader = self._others.pop(name, None) or RunReader(
            run.root, run.run_id, name[0], rank=rank, checker=run.checker
        )
        other = reader.read()
        self._others[name] = reader
        return other


class _Search:
    """Finds the ranks that have logged any of some keys. It goes through every log, once."""

    def __init__(self, run: Snapshot, keys: frozenset[str]) -> None:
        self._keys, self._ranks = keys, set[int]()
        self._reader = RunReader(
            run.root,
            run.run_id,
            run.files.generation,
            control_only=True,
            thorough=True,
            on_batch=self._look_at,
        )

    def ranks(self) -> set[int]:
        """Return the ranks that have them in a log or in the archive. They may be superseded."""
        run = self._reader.read()
        archived = chain(*run.records.summaries.live("metrics", {})) if run else ()
        return self._ranks | {summary.rank for summary in archived if summary.key in self._keys}

    def _look_at(self, batch: Batch) -> None:
        if not all(map(self._keys.isdisjoint, batch.shapes)):
            self._ranks.add(batch.log.rank)
