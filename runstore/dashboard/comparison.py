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
    """A request to compare two runs."""

    a: str
    b: str


def config(store: Store, pair: Pair) -> dict[str, Any]:
    """Return the config entries that differ and all last values, as rows of a key, a and b."""
    query = """
        select key, any_value(last) filter (run_id = $a), any_value(last) filter (run_id = $b)
        from summary where run_id in ($a, $b) group by key order by key
    """
    results = store.sql(query, {"a": pair.a, "b": pair.b})
    return {"config": store.diff(pair.a, pair.b).rows(), "results": results.rows()}


def code(store: Store, pair: Pair) -> dict[str, Any]:
    """Return what differs in the environment and the source, and the runs `without` a source."""
    runs = store.run(pair.a), store.run(pair.b)
    a, b = map(_environment, runs)
    facts = [(name, a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)]
    old, new = map(_source, runs)
    without = [run.id for run, source in zip(runs, (old, new), strict=True) if source is None]
    files = [] if old is None or new is None else _diffs(old, new)
    return {"environment": facts if a and b else None, "files": files, "without": without}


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
