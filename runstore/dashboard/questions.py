"""The types of the page's requests, on which each route's own type is built."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_RUNS = 200  # that can be charted at once

Step = Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)]
RunIds = Annotated[list[str], Meta(min_length=1, max_length=MAX_RUNS)]


class Question(Struct, forbid_unknown_fields=True, kw_only=True):
    """The body of a request."""


class OfRun(Question):
    """A request about one run."""

    run: str


class OfKey(OfRun):
    """A request about one key of a run."""

    key: str


class AtStep(OfKey):
    """A request for a key's value at one step, or for the one with a `number` among several."""

    step: Step
    number: Annotated[int, Meta(ge=0)] | None = None
    version: int = 0  # of the step's records. It only keeps a browser from reusing an old picture.


class OfRuns(Question):
    """A request about the runs that are ticked."""

    runs: RunIds
