"""What the page's requests have in common."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_RUNS = 200  # that can be charted at once

Step = Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)]
RunIds = Annotated[list[str], Meta(min_length=1, max_length=MAX_RUNS)]


class Question(Struct, forbid_unknown_fields=True, kw_only=True):
    """The body of a request."""


class OfRun(Question):
    run: str


class OfRuns(Question):
    runs: RunIds
