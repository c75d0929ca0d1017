"""An alert, and what a look at the store has found."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec import Struct

from runstore.storage.blobs import digest_of


class Alert(Struct, frozen=True):
    """One piece of trouble. Its `id` is the same at every look. `row` is that of a `--when`."""

    id: str
    kind: str
    time: datetime
    title: str
    text: str = ""
    run_id: str | None = None
    step: int | None = None
    row: dict[str, Any] | None = None


def id_of(*facts: object) -> str:
    """Return a short id that depends on these facts alone."""
    return digest_of(json.dumps(facts, default=str).encode())[:20]


@dataclass
class Findings:
    """The alerts that one run or one `--when` rule gives now, whether told before or not."""

    alerts: list[Alert] = field(default_factory=list)
    ongoing: set[str] = field(default_factory=set)  # ids that are news, however old their time
    cleared: set[str] = field(default_factory=set)  # ids of trouble that is over, and may return
