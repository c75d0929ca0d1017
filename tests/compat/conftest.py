import os

import pytest

from runstore.compat import api_keys, log_dirs, unsupported, wandb
from runstore.compat.comet import base
from runstore.compat.wandb import current, opening
from runstore.record.capture.watcher import Watcher


@pytest.fixture
def spawn(spawn, root):
    """The other process has the test's default store, and captures nothing either."""

    def start():
        (job := spawn())(
            """
            import os, runstore.record.capture.watcher as watcher
            os.environ["RUNSTORE_DIR"] = str(root)
            watcher.Watcher.start = lambda self: None
            """
        )
        return job

    return start


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """The drop-ins start as in a new process. Capturing is slow, and left to whole scripts."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "COMET_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(Watcher, "start", lambda self: None)
    monkeypatch.setattr(unsupported, "warned", set())
    monkeypatch.setattr(api_keys, "given", set())
    monkeypatch.setattr(log_dirs, "_synced", None)
    monkeypatch.setattr(base, "_latest", None)
    monkeypatch.setattr(opening, "_opened", [])
    yield
    if wandb.run:
        wandb.run._wind_up()
    current.choose(None)
