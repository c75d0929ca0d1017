import math
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import runstore

DURATIONS = [
    (timedelta(seconds=90), 90),
    (pd.Timedelta(90_000_000_001, "ns"), 90.000000001),
    (np.timedelta64(90, "s"), 90),
    (np.timedelta64(90 * 10**9, "ns"), 90),
    (np.timedelta64(-5, "as"), -5e-18),
    (np.timedelta64(3, "30s"), 90),
    (np.timedelta64(2**62, "W"), 2.0**62 * 604_800),
    (np.timedelta64(12, "M"), 31_556_952),
    (np.timedelta64(1, "Y"), 31_556_952),
    (np.array(90 * 10**9, "m8[ns]"), 90),
]


def everywhere(init, store, value):
    """What log(), meters, a score, the config and a table make of it."""
    with init(config={"took": value}) as run:
        for _ in range(2):  # the second call with the same keys may take a shorter path
            run.log({"took": value, "loss": 1.0})
        meters = run.meters(1)
        for _ in meters:
            meters.add({"mean": value})
        run.checkpoint(score=value)
        run.log({"table": runstore.Table({"took": [value]})})
    stored = store.run("r")
    numbers = [*store.metrics(["took", "mean"])["value"], stored.checkpoint().score]
    return [*numbers, stored.config["took"]], stored.load("table").rows


@pytest.mark.parametrize(("value", "seconds"), DURATIONS, ids=repr)
def test_a_duration_is_its_seconds_everywhere(init, store, value, seconds):
    assert everywhere(init, store, value) == ([seconds] * 5, [[seconds]])


@pytest.mark.parametrize("value", [np.timedelta64("NaT", "ns"), pd.NaT], ids=repr)
def test_nat_is_nan_and_an_empty_cell(init, store, value):
    numbers, rows = everywhere(init, store, value)
    assert (list(map(math.isnan, numbers)), rows) == ([True] * 5, [[None]])


def test_durations_in_arrays_and_lists(init, store):
    times = np.array([10**9, 2 * 10**9], "m8[ns]")
    with init(config={"times": times}) as run:
        run.log({"one": times[:1], "list": list(times), "array": times})
        run.log(
            {"cells": runstore.Table({"all": [times]}), "frame": runstore.Table(pd.Series(times))}
        )
    stored = store.run("r")
    assert (stored.config["times"], stored.load("one")) == ([1, 2], 1)
    assert stored.load("list").tolist() == [1, 2]
    assert np.array_equal(stored.load("array"), times)
    assert (stored.load("cells").rows, stored.load("frame").rows) == ([[[1, 2]]], [[1], [2]])
    assert runstore.Histogram(times, bins=1).edges == [1, 2]


def test_a_duration_is_no_step(run):
    with pytest.raises(runstore.Error, match="step must be a whole number"):
        run.log({"x": 1}, step=np.timedelta64(1, "ns"))
