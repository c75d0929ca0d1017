"""Keeping the script's hyperparameters through a restore, or saying that they were not kept.

The settings in a live optimizer drift as schedulers work, so they cannot tell whether the script
has changed. Each checkpoint therefore records the settings as they were built. A restore compares
the script's with that record, and touches only what differs: an unchanged script resumes exactly.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from runstore.errors import MismatchError, warn
from runstore.record.checkpoints import optimizers
from runstore.record.checkpoints.optimizers import SCHEDULED, Optimization, copied, text_of

_SHOWN = 3  # changes in a message
# These are settings in every optimizer. Some keep their progress in the groups too.
_USUAL = {"lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "alpha"}
_OF_RATE = {"lr", "initial_lr", "max_lr", "min_lr"}
_OF_CYCLE = {"momentum", "betas", "base_momentum", "max_momentum"}

_Changes = dict[tuple[str, str], tuple[str, str]]  # by path and name: the old and the new text


class Hyperparameters:
    """Follows the settings of one attempt's registered optimizers and schedulers."""

    def __init__(self) -> None:
        self._built: dict[str, _Built] = {}
        self._record: dict[str, str] = {}
        self._in_use = False  # the objects have been saved or loaded, so are no longer as built

    def note(self, objects: Mapping[str, Any], *, untrained: bool = False) -> None:
        """Copy the settings of new objects, or of all if they are `untrained` and were not used."""
        known, self._built = self._built, {}
        for live in optimizers.find(objects):
            built = known.get(live.path)
            if not (built and built.is_of(live)) or (untrained and not self._in_use):
                built = _Built(live)
                self._record = self._record | built.record()
            self._built[live.path] = built

    def to_save(self) -> dict[str, str]:
        """Return the record for a checkpoint: the settings that its training was given."""
        self._in_use = True
        return self._record

    def note_changes_by_hand(self) -> None:
        """Count what the script has set in an optimizer since the last load as built that way."""
        for built in self._built.values():
            built.note_changes_by_hand()

    def loaded(self, record: dict[str, str]) -> None:
        """Take note that the objects now have the state of a checkpoint with this record."""
        self._record, self._in_use = record, True
        for built in self._built.values():
            built.note_load()

    def warn_if_replaced(self, label: str) -> None:
        """Warn if the load has undone a change that was made to the script."""
        changes = {
            key: texts
            for built in self._built.values()
            for key, texts in built.changes(self._record).items()
            # Without a record, any other difference may be the work of the training.
            if ".".join(key) in self._record or all(text.endswith(SCHEDULED) for text in texts)
        }
        if changes:
            warn(
                f"the script has changed {_worded(changes)}, but the restore of {label} has put "
                "the old settings back. To use the script's, call restore(new_hyperparameters=True)"
            )

    def put_back(self) -> str | None:
        """Give the loaded objects the script's settings. Describes the changes, if any."""
        if not self._built:
            warn(
                "new_hyperparameters=True has no effect: no torch optimizer is registered, so all "
                "that is registered comes from the checkpoint"
            )
        changes: _Changes = {}
        for built in self._built.values():
            own = built.changes(self._record) | built.changed_functions()
            built.put_back(own)
            changes |= own
            self._record = self._record | built.record()
        return _worded(changes) if changes else None


class _Built:
    """One optimizer and its schedulers, and a copy of them as the script built them."""

    def __init__(self, live: Optimization) -> None:
        self._live, self._copy = live, copied(live.holders())
        self._steps = [optimizers.steps_of(vars(scheduler)) for scheduler in live.schedulers]
        self.note_load()

    def is_of(self, live: Optimization) -> bool:
        """Whether these are the very objects that were copied."""
        own, other = ([id(o.optimizer), *map(id, o.schedulers)] for o in (self._live, live))
        return own == other

    def record(self) -> dict[str, str]:
        """Return the script's settings by their full paths."""
        return {".".join(key): text for key, text in self._live.settings(self._copy).items()}

    def note_load(self) -> None:
        """Copy the groups, so that a later change can be told from what was loaded."""
        self._loaded = copied(self._live.groups())

    def note_changes_by_hand(self) -> None:
        """Take over the settings that have changed since the load, unless a scheduler sets them."""
        groups, schedulers = self._live.groups(), self._live.schedulers
        for path in groups.keys() & self._copy.keys() & self._loaded.keys():
            group = groups[path]
            driven = _driven(group) if schedulers or "initial_lr" in group else set()
            for name in (_USUAL - driven) & group.keys():
                if text_of(group[name]) != text_of(self._loaded[path].get(name)):
                    self._copy[path][name] = copied(group[name])
        given = [text_of(vars(s)["_last_lr"]) for s in schedulers if "_last_lr" in vars(s)]
        loaded, now = (text_of([g.get("lr") for g in e.values()]) for e in (self._loaded, groups))
        if given and now not in (loaded, *given):
            warn(
                f"the learning rate of {self._live.path} was set by hand, but its scheduler sets "
                "it: build both anew, and register them before restore(new_hyperparameters=True)"
            )

    def changes(self, record: Mapping[str, str]) -> _Changes:
        """Return the script's settings that differ both from the record and from those loaded."""
        loaded, changes = self._live.settings(self._live.holders()), {}
        for (path, name), new in self._live.settings(self._copy).items():
            now = loaded.get((path, name), new)
            is_setting = name in _USUAL or path in self._live.parts
            old = record.get(f"{path}.{name}", now if is_setting else new)
            if new != old and (new != now or name == "class"):
                changes[path, name] = old, new
        return changes

    def changed_functions(self) -> _Changes:
        """Find the functions of a `LambdaLR`, which no state holds, that now give another rate."""
        changes = {}
        for path, part in self._live.parts.items():
            if any(c.__name__ == "LambdaLR" for c in type(part).__mro__) and part.last_epoch >= 0:
                with warnings.catch_warnings(action="ignore"):  # it expects a call from step()
                    old, new = str(text_of(part.get_last_lr())), str(text_of(part.get_lr()))
                if old != new:
                    changes[path, "get_lr()"] = old, new
        return changes

    def put_back(self, changes: _Changes) -> None:
        """Make these changes in the loaded objects, and bring the learning rate into line."""
        holders, groups = self._live.holders(), self._live.groups()
        stepped = [s for s in self._live.schedulers if optimizers.follows_steps(s)]
        others = [s for s in self._live.schedulers if s not in stepped]
        of_others = [path for path, part in self._live.parts.items() if part in others]
        replays = bool(stepped) and any(
            name in _driven(groups[path]) if path in groups else path not in of_others
            for path, name in changes
        )
        for path, name in changes:
            holder, built = holders[path], self._copy[path]
            if path in groups and name == "lr":
                _set_rate(holder, built)
            elif name in built:
                holder[name] = copied(built[name])
            if name == "mode" and "best" in built:  # the best loss is no best accuracy
                holder["best"] = built["best"]
        if replays:
            self._replay(stepped, skipped=of_others)
        for scheduler in others if changes else ():
            if "_last_lr" in vars(scheduler):
                scheduler._last_lr = [copied(group["lr"]) for group in groups.values()]
        self.note_load()

    def _replay(self, schedulers: list[Any], skipped: list[str]) -> None:
        """Start the schedulers again as they were built, and step them to where they stood.

        Most of torch's work out each rate from the one before, so there is no shorter way.
        """
        from runstore.values.live import generators

        first = dict(zip(map(id, self._live.schedulers), self._steps, strict=True))
        counts = [optimizers.steps_of(vars(s)) - first[id(s)] for s in schedulers]
        for path, holder in self._live.holders().items():
            built = copied(self._copy.get(path, {}))
            if path not in self._live.parts:
                holder.update({name: built[name] for name in _driven(built) & built.keys()})
            elif path not in skipped:
                holder.clear()
                holder.update(built)
        # With equal counts they have stepped together, and otherwise one after the other.
        phases = [(schedulers, counts[0])]
        if len(set(counts)) > 1:
            phases = [([s], count) for s, count in zip(schedulers, counts, strict=True)]
        random_state = generators.global_state(devices=False)
        try:
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for together, count in phases:
                    for _ in range(count):
                        for scheduler in together:
                            scheduler.step()
        except Exception as error:
            raise MismatchError(
                f"the script's schedule for {self._live.path} does not reach the checkpoint, which "
                f"is {max(counts)} of its steps in: {error}"
            ) from error
        finally:
            generators.set_global_state(random_state)


def _driven(group: Mapping[str, Any]) -> set[str]:
    """The names in a group that a scheduler reads or writes."""
    return _OF_RATE | _OF_CYCLE if "max_momentum" in group else _OF_RATE


def _set_rate(group: dict[str, Any], built: Mapping[str, Any]) -> None:
    """Give a group the script's rate. Under a schedule, it keeps its share of the base rate."""
    base = built.get("initial_lr", built["lr"])
    is_scheduled = "initial_lr" in built and group.get("initial_lr")
    group["lr"] = base * (group["lr"] / group["initial_lr"]) if is_scheduled else copied(base)
    if "initial_lr" in group or "initial_lr" in built:
        group["initial_lr"] = copied(base)


def _worded(changes: _Changes) -> str:
    shown: list[str] = []
    for (path, name), (old, new) in changes.items():
        if old.endswith(SCHEDULED) and new.endswith(SCHEDULED):
            old, new = old.removesuffix(SCHEDULED), new.removesuffix(SCHEDULED)
        if name != "base_lrs" or not shown:  # they repeat the groups' rates
            shown.append(f"{path}.{name} from {old} to {new}")
    more = f" and {len(shown) - _SHOWN} more" if len(shown) > _SHOWN else ""
    return ", ".join(shown[:_SHOWN]) + more
