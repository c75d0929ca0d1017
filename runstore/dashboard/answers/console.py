"""The SQL console."""

import threading
from typing import Any

from runstore.dashboard import downloads
from runstore.dashboard.questions import Question
from runstore.dashboard.store import DashboardStore
from runstore.query.sql import sandbox
from runstore.store import Store

_lock = threading.Lock()  # so that the sandbox's limit on memory holds for all queries together


class Query(Question):
    """A request to run some SQL."""

    sql: str


def ask(store: DashboardStore, query: Query) -> dict[str, Any]:
    """Run a query in the sandbox, one at a time. A cell of the `longest` size may have been cut."""
    with _lock, store.connect_for(query.sql) as connection:
        return vars(sandbox.ask(connection, query.sql)) | {"longest": sandbox.MAX_CELL}


def csv(store: DashboardStore, query: Query) -> downloads.Attachment:
    """Send every row of a query, with its cells whole."""
    with _lock, store.connect_for(query.sql) as connection:
        return downloads.csv(sandbox.whole(connection, query.sql))


def views(store: Store, _: Question) -> dict[str, Any]:
    """Return the columns of each view."""
    names = store.sql("show tables")["name"]
    return {name: store.sql(f"from {name} where run_id = ''").columns for name in names}
