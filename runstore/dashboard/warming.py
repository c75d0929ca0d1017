"""Asking what a first visit will, so that its files are checked and cached when it comes."""

from contextlib import suppress

from runstore.dashboard import charts, listing
from runstore.dashboard.questions import OfRuns
from runstore.errors import Error
from runstore.store import Store

_CHOSEN_AT_FIRST = 10  # as in the page


def warm_up(store: Store) -> None:
    with suppress(Error):  # the page will meet it too, and show it
        first = listing.runs(store, listing.Page(limit=_CHOSEN_AT_FIRST))["runs"]
        if run_ids := [run["run_id"] for run in first]:
            outline = charts.outline(store, OfRuns(runs=run_ids))
            if keys := next(filter(None, outline["keys"].to_list()), None):
                charts.curves(store, charts.Curves(runs=run_ids, key=keys[0]["key"]))
            charts.marks(store, OfRuns(runs=run_ids))
