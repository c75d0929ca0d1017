"""Turning an edit of some runs into events. Every run is checked before any is changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runstore.errors import (
    Error,
    InvalidError,
    StateError,
    check_known,
    check_type,
    counted,
    first_few,
)
from runstore.events import ConfigCorrection, Corrected, Described, Event
from runstore.history.maintenance import editing
from runstore.history.state import corrections
from runstore.history.state.corrections import Name
from runstore.history.state.snapshot import Snapshot
from runstore.storage import root
from runstore.values.config.plain import plain_config
from runstore.values.scalars import check_key, checked_text

FORMAT = 2  # earlier versions would show the originals, and free checkpoints by their scores


@dataclass(frozen=True)
class Edit:
    """What a user wants changed. `keys` has the new name for each present one, or None to hide."""

    labels: Described
    project: str | None
    config: dict[str, Any]
    keys: dict[str, str | None]

    @classmethod
    def of(cls, labels: Described, project: object, config: object, keys: Any) -> "Edit":
        """Check the arguments of `StoredRun.edit`."""
        check_type(keys, Mapping | None, 'keys is a dict, as in {"old": "new", "junk": None}')
        return cls(
            labels,
            None if project is None else editing.check_project(project),
            {} if config is None else plain_config(config, one_event=True),
            {
                checked_text(old, "a key"): (
                    None if new is None else check_key(checked_text(new, "a key's new name"))
                )
                for old, new in (keys or {}).items()
            },
        )


def apply(edit: Edit, runs: Sequence[Snapshot]) -> list[str]:
    """Edit runs of one store, and list those that have changed. Each key must be in some run."""
    if edit.keys:
        lacks = f"run {runs[0].run_id!r} has no key" if len(runs) == 1 else "no run has the key"
        check_known(lacks, edit.keys, {name.text for run in runs for name in names_of(run)})
    planned = [(run, new) for run in runs if (new := list(_events(edit, run)))]
    done: list[str] = []
    for run, new in planned:
        try:
            _write(run, new)
        except Error as error:
            if done:
                said = (
                    f"{counted(len(done), 'run')} before it had been edited: {first_few(done, 5)}"
                )
                raise type(error)(f"{error}. {said}") from error
            raise
        done.append(run.run_id)
    return done


def names_of(run: Snapshot) -> set[Name]:
    """Return the names of a run's keys, hidden ones too."""
    names = run.metadata.key_names
    return {*map(names.of, run.records.logged_keys), *(name for _, name in names.changed)}


def _events(edit: Edit, run: Snapshot) -> Iterator[Event]:
    now, metadata = edit.labels.time, run.metadata
    if edit.labels != Described(now):
        yield edit.labels
    config = [
        ConfigCorrection(path, value, corrections.json_at(metadata.logged_config, path))
        for path, value in _entries(edit.config, metadata.config, ())
    ]
    if run.status == "queued" and any(entry.logged is not None for entry in config):
        raise StateError(
            f"run {run.run_id!r} is queued, and a correction would not change the config that its "
            "job gets: call prepare() again with its id and the new values"
        )
    project = None if edit.project == metadata.project else edit.project
    names = _new_names(edit.keys, run) if edit.keys else {}
    if (correction := corrections.event_of(now, names.items(), config, project)) != Corrected(now):
        yield correction


def _write(run: Snapshot, new: list[Event]) -> None:
    root.check_writable(run.root)
    if isinstance(correction := new[-1], Corrected):
        root.upgrade(run.root, FORMAT)
    names = editing.edit(run.root, run.run_id, new, run.files.generation).metadata.key_names
    wanted = corrections.names_in(correction) if isinstance(correction, Corrected) else {}
    if any(names.of(key) != name for key, name in wanted.items()):
        raise StateError(f"another edit has just renamed keys of run {run.run_id!r}, and counts")


def _entries(
    values: dict[str, Any], config: dict[str, Any], above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of each entry that would change. "opt.lr" reaches into "opt"."""
    for key, value in values.items():
        dicts = (name for name, inner in config.items() if isinstance(inner, dict))
        outer = next((name for name in dicts if key.startswith(f"{name}.")), None)
        if key not in config and outer is not None:
            yield from _entries({key[len(outer) + 1 :]: value}, config[outer], (*above, outer))
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            yield from _entries(value, config[key], (*above, key))
        elif value is None and key not in config:  # it would remove an entry, and there is none
            continue
        elif corrections.json_at(config, [key]) != corrections.json_at({key: value}, [key]):
            yield (*above, key), value


def _new_names(keys: dict[str, str | None], run: Snapshot) -> dict[str, Name]:
    """Return the new name of each logged key that is affected. All of `keys` apply at once."""
    names, logged, known = run.metadata.key_names, run.records.logged_keys, names_of(run)
    moves: dict[Name, Name] = {}
    for old, new in keys.items():
        source = Name(old, hidden=Name(old) not in known)
        target = Name(old, hidden=True) if new is None else Name(new)
        if source in known and source != target:
            moves[source] = target
    _check(moves, run)
    # A key that has the new name and no record joins, as does one that is logged under it later.
    result = {key: target for target in moves.values() for key in names.logged_as(target)}
    # A script that has named its objective is about to log it.
    in_use = logged | ({goal.key} if (goal := run.metadata.logged_objective) else set())
    for source, target in moves.items():
        sources = names.logged_as(source)
        is_undone = not target.hidden and target.text in logged and target.text in sources
        result |= {k: Name(k) if is_undone and k not in in_use else target for k in sources}
    result |= {t.text: t for t in moves.values() if not t.hidden and t.text not in logged}
    return result


def _check(moves: dict[Name, Name], run: Snapshot) -> None:
    """Raise if two keys would have one name, or the objective would be hidden."""
    label, objective = f"run {run.run_id!r}", run.metadata.objective
    in_use = set(map(run.metadata.key_names.of, run.records.logged_keys))
    holders = {name: name for name in in_use - moves.keys()}
    for source, target in moves.items():
        if target.hidden and objective and source == Name(objective.key):
            raise InvalidError(
                f"cannot hide {source.text!r}: it is the objective of {label}, by which its "
                "checkpoints are ranked and kept"
            )
        if (other := holders.setdefault(target, source)) == source:
            continue
        if target.hidden:
            clash = f"cannot hide {source.text!r}: {label} has a hidden key of that name"
            raise InvalidError(f"{clash}. Rename this one first.")
        why = "has a key of that name" if other == target else f"would call {other.text!r} that too"
        raise InvalidError(f"cannot rename {source.text!r} to {target.text!r}: {label} {why}")
