"""What corrections do to a run's keys, config and project. The rules are here and nowhere else.

1. Corrections apply in the order of their times, and then of their logs. So stores that have the
   same events agree.
2. A record keeps the key that it was *logged* under, and is *shown* under that key's name. This
   holds for records from before a correction and from after it.
3. Logged keys that have one name are one key, also to the resume rules.
4. A correction's keys do not count if they would join a key that an earlier correction has named.
   An edit refuses that, so it takes two edits that did not know of each other.
5. A config entry stays corrected while the scripts' own value is the one that was corrected.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from runstore import events
from runstore.events import ConfigCorrection, Corrected


class Name(NamedTuple):
    """What a logged key is called. A hidden key keeps its name, by which it can be shown again."""

    text: str
    hidden: bool = False


@dataclass(frozen=True)
class KeyNames:
    """The names of a run's keys. It is false if no key is renamed or hidden."""

    changed: tuple[tuple[str, Name], ...] = ()  # sorted, by logged key

    def __bool__(self) -> bool:
        return bool(self.changed)

    def of(self, key: str) -> Name:
        """Return the name of a logged key."""
        return self._names.get(key) or Name(key)

    def shown(self, key: str) -> str | None:
        """Return what a logged key is shown as, or None if it is hidden."""
        return None if (name := self.of(key)).hidden else name.text

    def as_shown(self) -> tuple[tuple[str, str | None], ...]:
        """List each renamed or hidden key with what it is shown as."""
        return tuple((key, self.shown(key)) for key, _ in self.changed)

    def logged_as(self, name: Name) -> list[str]:
        """List the logged keys that have this name, whether or not they have records."""
        unchanged = not name.hidden and name.text not in self._names
        return [*self._keys.get(name, ()), *[name.text] * unchanged]

    def synonyms(self, key: str) -> list[str]:
        """List the logged keys that are one with this key, itself included."""
        return self.logged_as(self.of(key))

    def representative(self, key: str) -> str:
        """Return the one logged key that stands for all synonyms of this one."""
        return self.synonyms(key)[0] if self.changed else key

    def surprises(self, keys: Iterable[str]) -> Iterator[str]:
        """Yield a warning for each of one call's keys that will not show as its script expects."""
        firsts: dict[Name, str] = {}
        for key in keys:
            name = self.of(key)
            if (first := firsts.setdefault(name, key)) != key:
                yield f"a correction has made {first!r} and {key!r} one key, so they share a curve"
            if name.hidden and (others := self._keys.get(Name(key))):
                yield f"a correction hides what is logged as {key!r}: to go on, log {others[0]!r}"

    def after(self, correction: Corrected) -> "KeyNames":
        """Return the names as they are after a correction."""
        new = names_in(correction)
        kept = {key: name for key, name in self.changed if key not in new}
        if not set(new.values()).isdisjoint(kept.values()):  # rule 4
            return self
        return KeyNames(tuple(sorted((k, n) for k, n in (kept | new).items() if n != Name(k))))

    @cached_property
    def _names(self) -> dict[str, Name]:
        return dict(self.changed)

    @cached_property
    def _keys(self) -> dict[Name, list[str]]:
        keys: dict[Name, list[str]] = {}
        for key, name in self.changed:
            keys.setdefault(name, []).append(key)
        return keys


def names_in(correction: Corrected) -> dict[str, Name]:
    """Return the names that a correction gives, by logged key."""
    hidden = set(correction.hidden)
    return {key: Name(text, key in hidden) for key, text in correction.keys.items()}


def event_of(
    time: int,
    names: Iterable[tuple[str, Name]],
    config: Iterable[ConfigCorrection],
    project: str | None = None,
) -> Corrected:
    """Make the event that gives logged keys these names."""
    by_key = dict(names)
    hidden = tuple(key for key, name in by_key.items() if name.hidden)
    return Corrected(time, project, tuple(config), {k: n.text for k, n in by_key.items()}, hidden)


def corrected_config(logged: dict[str, Any], entries: Iterable[ConfigCorrection]) -> dict[str, Any]:
    """Return the config that scripts have logged, with the corrections that still hold."""
    config = logged
    for entry in entries:
        if entry.path and entry.logged == json_at(logged, entry.path):  # rule 5
            config = _with(config, entry.path, entry)
    return config


def json_at(config: Any, path: Sequence[str]) -> str | None:
    """Return a config's entry as JSON, or None if it has no such entry."""
    for key in path:
        if not (isinstance(config, dict) and key in config):
            return None
        config = config[key]
    return events.to_json(config)


def _with(config: dict[str, Any], path: Sequence[str], entry: ConfigCorrection) -> dict[str, Any]:
    key, *below = path
    if below:
        inner = config.get(key)
        return config | {key: _with(inner, below, entry)} if isinstance(inner, dict) else config
    if entry.value is None and entry.logged is None:  # only a correction had added it
        return {other: value for other, value in config.items() if other != key}
    return config | {key: entry.value}
