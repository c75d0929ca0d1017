"""Looking at a store, and telling each destination what is new to it.

An alert is saved as pending before it is delivered, and removed after. So a kill loses none, and
repeats at most the one that was under way.
"""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from runstore.errors import Error, RunstoreWarning, StorageError, counted, warn, warn_once
from runstore.printing import inert, notify
from runstore.storage import host, root
from runstore.store import Store
from runstore.watch import rules, when
from runstore.watch.alert import Alert, Findings, id_of
from runstore.watch.destinations import DeliveryError, Destination
from runstore.watch.runs import Outline, outlines
from runstore.watch.state import Pending, State, StateFile, folder_for

LOOK_BACK = timedelta(hours=24)  # at the first start
GIVE_UP = timedelta(days=7)
MAX_NEW_ROWS = 1000  # of one `--when` rule at one look; more are told as one alert

_MAX_FAILURES = 3  # in a row, after which a destination is left until the next look
_MAX_BACKOFF = 32  # looks


@dataclass
class _Look:
    """What one look at the store has found."""

    now: datetime
    runs: dict[str, Outline] | None = None  # None if the store cannot be read
    by_run: dict[str, Findings] = field(default_factory=dict)
    by_rule: dict[str, Findings] = field(default_factory=dict)
    errors: Findings = field(default_factory=Findings)
    is_whole: bool = True  # False if a file could not be read, which may pass


class Watcher:
    """Tells destinations of the trouble in a store. It writes nothing there that it needs."""

    def __init__(
        self,
        store: Store,
        destinations: Sequence[Destination],
        settings: rules.Settings,
        queries: Sequence[str] = (),
        projects: Sequence[str] = (),
    ) -> None:
        for query in queries:
            when.check(store, query)
        self._store, self._settings, self._projects = store, settings, projects
        self._queries = {id_of("when", query): query for query in queries}
        folder = folder_for(store.path)
        self._destinations = {each.id: each for each in destinations}
        self._files = {id: StateFile(folder / f"{id}.json") for id in self._destinations}
        self._looks = 0
        self._retries: dict[tuple[str, str], tuple[int, int]] = {}  # at which look, and the wait
        self._said: set[str] = set()

    def forever(self, every: float) -> NoReturn:
        """Look again and again, with a pause of so many seconds."""
        while True:
            self.look()
            time.sleep(every)

    def look(self) -> bool:
        """Look once, and deliver what is due. Returns whether all went well and nothing is left."""
        self._looks += 1
        with host.advisory_lock(folder_for(self._store.path)):
            now = datetime.now(UTC)
            states = {id: f.load() or self._first_state(id, now) for id, f in self._files.items()}
            look = self._examine(list(states.values()), now)
            for id, state in states.items():
                self._take(look, state)
                self._save(id, state)
            delivered = [self._deliver(id, state, now) for id, state in states.items()]
        return all(delivered) and not look.errors.alerts

    def _first_state(self, id: str, now: datetime) -> State:
        notify(
            f"the first look at this store for {self._destinations[id].label}: it is told of the "
            f"last {LOOK_BACK // timedelta(hours=1)} hours and of what is still going on"
        )
        return State(now - LOOK_BACK)

    def _examine(self, states: list[State], now: datetime) -> _Look:
        look = _Look(now)
        # The rules come first, so that every run that their rows name has an outline.
        rows_by_rule = {}
        for id, query in self._queries.items():
            with self._reporting(look, id, "A --when rule has failed", f"\nThe rule: {query}"):
                rows_by_rule[id] = when.rows_of(self._store, query)
        with self._reporting(look, "store", f"The store {self._store.path} cannot be watched"):
            root.check(self._store.path)
            runs = outlines(self._store)
            for id, rows in rows_by_rule.items():
                look.by_rule[id] = when.findings_of(id, rows, runs, self._projects, now)
            for project in sorted({*self._projects} - {run.project for run in runs.values()}):
                warn_once(self._said, f"no run has the project {project!r} so far")
            watched = (run for run in runs.values() if run.is_in(self._projects))
            due = [run for run in watched if any(_is_due(run, state) for state in states)]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RunstoreWarning)
                look.by_run = rules.findings_of(self._store, due, self._settings, now)
            for warning in caught:
                warn(str(warning.message).removeprefix("runstore: "))
            look.runs, look.is_whole = runs, not caught
        return look

    @contextmanager
    def _reporting(self, look: _Look, what: str, title: str, more: str = "") -> Iterator[None]:
        """Turn an error into an alert, since silence would be taken for good news."""
        id = id_of("error", what)
        try:
            yield
        except Error as error:
            look.errors.alerts.append(Alert(id, "error", look.now, title, f"{error}{more}"))
            warn_once(self._said, f"{title}: {error}")
        else:
            look.errors.cleared.add(id)

    def _take(self, look: _Look, state: State) -> None:
        """Add what is new to a destination's pending alerts."""
        new = _new_in(look.errors, state, None)
        for run_id, findings in look.by_run.items():
            new += _new_in(findings, state, None if run_id in state.examined else state.since)
        for id, findings in look.by_rule.items():
            since = None if id in state.examined else look.now - LOOK_BACK
            unseen = len({alert.id for alert in findings.alerts} - state.seen)
            if old := unseen - len(rows := _new_in(findings, state, since)):
                notify(f"a new --when rule starts with {counted(old, 'old row')}, not to be told")
            if len(rows) > MAX_NEW_ROWS:
                title = f"A --when rule has {len(rows):,} new rows, too many to tell one by one"
                rows = [Alert(id_of(rows[0].id), "when", look.now, title, self._queries[id])]
            new += rows
        state.examined.update(look.by_run, look.by_rule)
        if look.runs is not None and look.is_whole:
            state.versions = {id: was for id, was in state.versions.items() if id in look.runs}
            state.versions |= {id: look.runs[id].version for id in look.by_run}
        # Before those that have failed, which may fail again.
        state.pending[:0] = [Pending(a, look.now) for a in sorted(new, key=lambda a: a.time)]

    def _deliver(self, id: str, state: State, now: datetime) -> bool:
        """Try the pending alerts that are due, and return whether all have been delivered."""
        destination, failures, left = self._destinations[id], 0, len(state.pending)
        for pending in list(state.pending):
            alert = pending.alert
            due, wait = self._retries.get((id, alert.id), (0, 1))
            if failures == _MAX_FAILURES or self._looks < due:
                continue
            state.pending.remove(pending)
            try:
                destination.deliver(alert)
                self._retries.pop((id, alert.id), None)
                failures, left = 0, left - 1
            except DeliveryError as error:
                failures += 1
                if is_kept := now - pending.found_at < GIVE_UP:
                    state.pending.append(pending)
                    self._retries[id, alert.id] = self._looks + wait, min(2 * wait, _MAX_BACKOFF)
                then = "It will be tried again" if is_kept else "After a week, it is dropped"
                notify(inert(f"{destination.label} did not take {alert.title!r}: {error}. {then}."))
            self._save(id, state)
        return not left

    def _save(self, id: str, state: State) -> None:
        try:
            self._files[id].save(state)
        except StorageError as error:
            if self._looks == 1:  # or each job of cron would tell everything again
                raise
            warn_once(self._said, f"{error}. After a restart, alerts may be told again", id)


def _is_due(run: Outline, state: State) -> bool:
    """Whether a run may have something new for a destination."""
    if run.id not in state.examined:
        return not run.was_over_by(state.since)
    return run.is_running or state.versions.get(run.id) != run.version


def _new_in(findings: Findings, state: State, since: datetime | None) -> list[Alert]:
    """Note the alerts as seen, and return those that were not, but none from before `since`."""
    state.seen -= findings.cleared
    new = []
    for alert in findings.alerts:
        if alert.id not in state.seen:
            state.seen.add(alert.id)
            if since is None or alert.time >= since or alert.id in findings.ongoing:
                new.append(alert)
    return new
