"""The SQL console."""

import threading
from typing import Any

from runstore.dashboard.questions import Question
from runstore.query.sql import sandbox
from runstore.query.sql.database import Database
from runstore.store import Store, run_cache_of

_turn = threading.Lock()  # so that the sandbox's limit on memory holds for all queries together


class Query(Question):
    sql: str


def ask(store: Store, query: Query) -> sandbox.Answer:
    with _turn, Database(run_cache_of(store)).connect_for(query.sql) as connection:
        return sandbox.ask(connection, query.sql)


def views(store: Store, _: Question) -> dict[str, Any]:
    """The columns of each view."""
    names = store.sql("show tables")["name"]
    return {name: store.sql(f"from {name} where run_id = ''").columns for name in names}
