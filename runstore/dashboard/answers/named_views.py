"""Named views: addresses of the page, kept in the store log. Nothing else here writes."""

from typing import Annotated, Any

from msgspec import Meta

from runstore import events
from runstore.dashboard.questions import Question
from runstore.dashboard.store import DashboardStore
from runstore.errors import InvalidError, not_found
from runstore.history.format import store_log
from runstore.history.format.store_events import ViewSaved


class Named(Question):
    """A request about one named view."""

    name: Annotated[str, Meta(max_length=200)]


class Saving(Named):
    """A request to give an address a name. One that is taken is refused, unless to `replace` it."""

    address: Annotated[str, Meta(max_length=200_000)]
    replace: bool = False


def every(store: DashboardStore, _: Question) -> dict[str, Any]:
    """Return the `views` by name, and a report on each that is `damaged`."""
    log = store.store_log
    lasts = [log.last_of(files) for files in log.subjects(ViewSaved).values()]
    views = [
        {"name": name, "address": saved.address, "time": saved.time / 1000}
        for name, saved in sorted(log.current(ViewSaved).items())
        if saved.address is not None
    ]
    return {"views": views, "damaged": [log.report(e) for e in lasts if e.fault and not e.is_lost]}


def find(store: DashboardStore, asked: Named) -> str:
    """Return a view's address. If its last event is damaged, no earlier one will do."""
    saved = store.store_log.last(ViewSaved, asked.name)
    if saved is None or saved.address is None:
        raise not_found(f"there is no view {asked.name!r}", asked.name, _names(store))
    return saved.address


def save(store: DashboardStore, asked: Saving) -> None:
    """Add a view, or replace one."""
    if not asked.name.strip():
        raise InvalidError("a view needs a name")
    if not asked.replace and asked.name in _names(store):
        raise InvalidError(f"there is a view {asked.name!r} already")
    store_log.append(store.path, ViewSaved(events.now(), asked.name, asked.address))


def remove(store: DashboardStore, asked: Named) -> None:
    """Remove a view."""
    find(store, asked)
    store_log.append(store.path, ViewSaved(events.now(), asked.name))


def _names(store: DashboardStore) -> list[str]:
    return [view["name"] for view in every(store, Question())["views"]]
