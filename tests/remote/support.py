"""Runs to copy, and ways to compare stores."""

import itertools
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from PIL import Image

import runstore
from runstore.remote.backends import address, endpoints
from runstore.storage import fs
from tests.durability.disk import Killed
from tests.support import weights


def opened(store, id="r", **arguments):
    return runstore.init(id=id, store=store, quiet=True, capture=False, **arguments)


def train(run, last, every=2):
    """Go on from the last checkpoint. The weights at a step are `weights(step)`."""
    state = {"w": weights(0)}
    run.register(state=state)
    for step in range(run.restore() + 1, last + 1):
        state["w"] = weights(step)
        run.log({"loss": 1 / step, "odd": float("nan")}, step=step)
        if step % every == 0:
            run.log(
                {"picture": Image.new("L", (2, 2), step), "row": np.arange(step + 1)}, step=step
            )
            run.checkpoint(step)
    return run


def trained(store, last=4, id="r", **arguments):
    train(opened(store, id, **arguments), last).finish()


def new_store(path):
    path.mkdir()
    return runstore.open(path)


def history(where):
    """All that the views say, in a form that compares NaN too."""
    store = runstore.open(where)
    views = ("events", "runs", "metrics", "checkpoints")
    return {view: sorted(map(repr, store.sql(f"from {view}").rows())) for view in views}


def has_weights(where, step, id="r"):
    state = runstore.open(where).run(id).checkpoint(step).load()
    return np.array_equal(state["state"]["w"], weights(step))


def backend_of(where):
    return endpoints.backend_at(address.locate(where))


def files(where, folder="runs/r"):
    return sorted(backend_of(where).list(folder))


@contextmanager
def dying(after):
    """Stop what runs inside as SIGKILL would, once it has changed that many names on disk."""
    left = itertools.count(after, -1)

    def mortal(real):
        def call(*arguments):
            if next(left) <= 0:
                raise Killed
            return real(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("rename", "link", "unlink"):
            patch.setattr(fs, name, mortal(getattr(fs, name)))
        yield
