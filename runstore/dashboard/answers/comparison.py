"""What differs between some runs and a baseline: config, results, curves, packages and source."""

import difflib
import json
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from runstore.dashboard.answers import details
from runstore.dashboard.questions import Question, RunIds
from runstore.dashboard.store import DashboardStore
from runstore.errors import NotFoundError
from runstore.history.checkpoints.results import LatestValue
from runstore.query.analysis.comparison import first_differences
from runstore.query.runs.stored_run import StoredRun
from runstore.storage.blobs import digest_of
from runstore.store import Store
from runstore.values.media import kinds

MAX_LINES = 2000  # of one file's diff
MAX_TEXT = 2000  # characters of a logged text

_FACTS = ("command", "git_commit", "git_branch", "git_dirty", "python", "platform", "host", "gpus")


class Pair(Question):
    """A request to compare two runs."""

    a: str
    b: str


class Against(Question):
    """A request to compare some runs, `b`, with the baseline `a`."""

    a: str
    b: RunIds
    offset: Annotated[int, Meta(ge=0)] = 0  # among the last values that differ
    limit: Annotated[int, Meta(ge=1)] = 100

    @property
    def run_ids(self) -> list[str]:
        """The baseline, and then the others."""
        return [self.a, *self.b]


def config(store: Store, pair: Pair) -> dict[str, Any]:
    """Return the config entries that differ, and each metric with its last value in both runs."""
    query = """
        select key, any_value(last) filter (run_id = $a), any_value(last) filter (run_id = $b)
        from summary where run_id in ($a, $b) group by key order by key
    """
    results = store.sql(query, {"a": pair.a, "b": pair.b})
    return {"config": store.diff(pair.a, pair.b).rows(), "results": results.rows()}


def differences(store: DashboardStore, asked: Against) -> dict[str, Any]:
    """Return the config entries and last values that differ, as a key and a cell for each run.

    It also gives the numbers of the keys that are `differing` and the `same`.
    """
    entries = store.diff(asked.run_ids).rows()
    lasts = [store.last_values(run_id) for run_id in asked.run_ids]
    keys, results = sorted({key for own in lasts for key in own}), []
    for key in keys:
        cells = [_result(own[key]) if key in own else None for own in lasts]
        if len({cell and cell.pop("identity") for cell in cells}) > 1:
            results.append([key, *cells])
    counts = {"differing": len(results), "same": len(keys) - len(results)}
    return {"config": entries, "results": results[asked.offset :][: asked.limit], **counts}


def parting(store: Store, pair: Pair) -> dict[str, Any]:
    """Return the `first` point at which two runs' curves differ, and of how many `keys` they do."""
    rows, overlap = first_differences(store, pair.a, pair.b)
    return {"first": next(rows.iter_rows(named=True), None), "keys": len(rows), "overlap": overlap}


def environment(store: Store, asked: Against) -> dict[str, Any]:
    """Return the facts that differ among the `runs` that have a provenance."""
    known = {run_id: own for run_id in asked.run_ids if (own := _environment(store.run(run_id)))}
    pastable = [own | {"command": details.command_line(own)} for own in known.values()]
    return {"runs": list(known), "rows": _differing(pastable)}


def code(store: Store, pair: Pair) -> dict[str, Any]:
    """Return the source files and the environment that differ, and the runs `without` a source."""
    runs = store.run(pair.a), store.run(pair.b)
    old, new = map(_source, runs)
    without = [run.id for run, source in zip(runs, (old, new), strict=True) if source is None]
    environments = list(map(_environment, runs))
    return {
        "environment": _differing(environments) if all(environments) else None,
        "files": [] if old is None or new is None else _diffs(old, new),
        "without": without,
    }


def _result(last: LatestValue) -> dict[str, Any]:
    """A number, a text or the kind of another value, with its step and what makes it equal."""
    cell = {"step": last.stats.last_step}
    if not last.payload:
        return cell | {"value": last.stats.last, "identity": repr(last.stats.last)}
    event = json.loads(last.payload.json)
    content = [event.get(name) for name in ("text", "kind", "meta", "blob")]
    identity, text = digest_of(json.dumps(content).encode()), content[0]
    if text is None:
        return cell | {"kind": kinds.shown(content[1]), "hash": identity[:6], "identity": identity}
    return cell | {"text": text[:MAX_TEXT], "length": len(text), "identity": identity}


def _differing(environments: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    """The name and the values of each fact that is not the same in all."""
    names = dict.fromkeys(name for own in environments for name in own)
    rows = [(name, *(own.get(name) for own in environments)) for name in names]
    return [row for row in rows if any(cell != row[1] for cell in row[2:])]


def _environment(run: StoredRun) -> dict[str, Any]:
    with suppress(NotFoundError):
        facts = run.provenance()
        packages = {f"package {name}": v for name, v in facts.get("packages", {}).items()}
        return {name: facts.get(name) for name in _FACTS} | packages
    return {}


def _source(run: StoredRun) -> dict[str, bytes] | None:
    with suppress(NotFoundError):
        return run.source()
    return None


def _diffs(old: dict[str, bytes], new: dict[str, bytes]) -> list[dict[str, Any]]:
    changed = (name for name in sorted(old | new) if old.get(name) != new.get(name))
    return [_diff(name, old.get(name), new.get(name)) for name in changed]


def _diff(name: str, old: bytes | None, new: bytes | None) -> dict[str, Any]:
    before, after = ((each or b"").decode(errors="replace").splitlines() for each in (old, new))
    lines = list(difflib.unified_diff(before, after, lineterm=""))[2:]
    change = "added" if old is None else "removed" if new is None else "changed"
    return {"path": name, "change": change, "lines": lines[:MAX_LINES], "length": len(lines)}
