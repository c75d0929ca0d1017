"""Searching by words. Each must match, as it is written or as a regular expression.

`static/core/search.js` does the same for what the page holds.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from runstore.errors import QueryError
from runstore.store import Store

_SPECIAL = re.compile(r"[|*+?^$[({\\]")  # with any of these, a word may be a regular expression

Words = Annotated[str, Meta(max_length=1000)]


def test(store: Store, column: str, word: str, bind: Callable[[str], str]) -> str:
    """Return the SQL that tests a column for one word. `bind` gives a value's placeholder."""
    literal = f"contains(lower({column}), lower({bind(word)}))"
    if _SPECIAL.search(word):
        pattern = re.sub(r"^\*", ".*", word)
        with suppress(QueryError):
            store.sql("select regexp_matches('', ?)", [pattern])
            return f"({literal} or regexp_matches({column}, {bind(pattern)}, 'i'))"
    return literal
