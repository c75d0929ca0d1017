"""What differs between two runs: config, results, packages and source."""

import difflib
from contextlib import suppress
from typing import Any

from runstore.dashboard.questions import Question
from runstore.errors import NotFoundError
from runstore.query.runs.stored_run import StoredRun
from runstore.store import Store

MAX_LINES = 2000  # of one file's diff

_FACTS = ("command", "git_commit", "git_branch", "git_dirty", "python", "platform", "host", "gpus")


class Pair(Question):
    a: str
    b: str


def config(store: Store, pair: Pair) -> dict[str, Any]:
    """Rows of a key and its two values."""
    query = """
        select key, any_value(last) filter (run_id = $a), any_value(last) filter (run_id = $b)
        from summary where run_id in ($a, $b) group by key order by key
    """
    results = store.sql(query, {"a": pair.a, "b": pair.b})
    return {"config": store.diff(pair.a, pair.b).rows(), "results": results.rows()}


def code(store: Store, pair: Pair) -> dict[str, Any]:
    runs = store.run(pair.a), store.run(pair.b)
    a, b = map(_environment, runs)
    facts = [(name, a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)]
    old, new = map(_source, runs)
    found: dict[str, Any] = {"environment": facts if a and b else None, "files": [], "without": []}
    if old is None or new is None:
        without = [run.id for run, files in zip(runs, (old, new), strict=True) if files is None]
        return found | {"without": without}
    changed = (name for name in sorted(old | new) if old.get(name) != new.get(name))
    files = [_changes(name, old.get(name), new.get(name)) for name in changed]
    return found | {"files": files}


def _environment(run: StoredRun) -> dict[str, Any]:
    with suppress(NotFoundError):
        found = run.provenance()
        packages = {f"package {name}": v for name, v in found.get("packages", {}).items()}
        return {name: found.get(name) for name in _FACTS} | packages
    return {}


def _source(run: StoredRun) -> dict[str, bytes] | None:
    with suppress(NotFoundError):
        return run.source()
    return None


def _changes(name: str, old: bytes | None, new: bytes | None) -> dict[str, Any]:
    before, after = ((each or b"").decode(errors="replace").splitlines() for each in (old, new))
    lines = list(difflib.unified_diff(before, after, lineterm=""))[2:]
    change = "added" if old is None else "removed" if new is None else "changed"
    return {"path": name, "change": change, "lines": lines[:MAX_LINES], "length": len(lines)}
