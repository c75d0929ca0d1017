import time
from contextlib import contextmanager

import pytest

from runstore.record.logging import logger
from runstore.watch.destinations import DeliveryError
from runstore.watch.rules import Settings
from runstore.watch.watcher import Watcher


class Inbox:
    """A destination that keeps its alerts, and refuses those that `refuses` is true of."""

    def __init__(self, id="inbox"):
        self.id = self.label = id
        self.alerts, self.tries, self.refuses = [], 0, lambda alert: False

    def deliver(self, alert):
        self.tries += 1
        if self.refuses(alert):
            raise DeliveryError("it is full")
        self.alerts.append(alert)


@pytest.fixture
def inbox():
    return Inbox


@pytest.fixture
def look(store):
    """Look once with a new watcher, as cron does, and return the alerts."""

    def look(*queries, projects=(), **settings):
        Watcher(store, [inbox := Inbox()], Settings(**settings), queries, projects).look()
        return inbox.alerts

    return look


@pytest.fixture
def ago(monkeypatch):
    """Within it, events get a time so many hours back."""

    @contextmanager
    def ago(hours):
        real = time.time_ns
        with monkeypatch.context() as patch:
            for module in (time, logger):
                patch.setattr(module, "time_ns", lambda: real() - int(hours * 3600e9))
            yield

    return ago
