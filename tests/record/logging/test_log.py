import math
import threading
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image

import runstore
from tests.support import curve, ours, python

ONE_AND_A_HALF = [
    1.5,
    Decimal("1.5"),
    np.float64(1.5),
    np.float16(1.5),
    np.array(1.5),
    np.array([[1.5]]),
    torch.tensor(1.5, dtype=torch.bfloat16),
    torch.tensor([1.5], requires_grad=True),
    jnp.array(1.5, jnp.bfloat16),
    jnp.array([1.5]),
]


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("value", "number"),
    [*((v, 1.5) for v in ONE_AND_A_HALF), (True, 1), (np.True_, 1), (np.int8(2), 2)],
)
def test_any_kind_of_number_is_a_metric_at_every_entry_point(run, store, value, number):
    for _ in range(2):  # the second call with the same keys takes a shorter path
        run.log({"x": value})
    run.log({"nested": {"x": value}})
    run.checkpoint(score=value)
    assert store.metrics()["value"].to_list() == [number] * 3
    assert store.run("r").checkpoint().score == run.last("x") == number
    assert type(run.last("x")) is float


def test_a_masked_number_is_nan_and_not_zero(run):
    run.log({"x": np.ma.masked_invalid([math.nan]).mean()})
    assert math.isnan(run.last("x"))


def test_numbers_are_exact(run, maybe_compact):
    values = [67128463, 0.1 + 1e-12, 2**53, 5e-324, -0.0, math.inf, -math.inf, math.nan]
    for value in values:
        run.log({"x": value})
    assert repr(maybe_compact().metrics()["value"].to_list()) == repr([float(v) for v in values])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("prefix", ["", "val/"])
@pytest.mark.parametrize("kind", [int, np.int64, np.array, torch.tensor])
def test_an_integer_that_is_rounded_warns_once_for_its_key(run, kind, prefix, sign):
    for exact in (1, 2**53, 2**60):  # after the first call, the key takes a shorter path
        run.log({"x": 0.5, "n": kind(sign * exact)}, prefix=prefix)
    with pytest.warns(runstore.RunstoreWarning) as caught:
        run.log({"x": 0.5, "n": kind(sign * (2**53 + 1))}, prefix=prefix)
    (message,) = ours(caught)
    assert f"'{prefix}n' is stored as {sign * 2**53}, not {sign * (2**53 + 1)}" in message
    run.log({"x": 0.5, "n": kind(sign * (2**53 + 3))}, prefix=prefix)
    assert curve(prefix + "n")[3:] == [(3, sign * 2**53), (4, sign * (2**53 + 4))]


def test_unsigned_integers_are_checked_too(run):
    for _ in range(2):
        run.log({"n": np.uint64(1)})
    with pytest.warns(runstore.RunstoreWarning, match=f"not {2**64 - 1}"):
        run.log({"n": np.uint64(2**64 - 1)})


@pytest.mark.parametrize(
    "step", [4096, 4096.0, np.int32(4096), torch.tensor(4096), jnp.array(4096)]
)
def test_any_whole_number_is_a_step(run, step):
    run.log({"x": 1}, step=step)
    assert curve("x") == [(4096, 1)]


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        *((step, ValueError) for step in (0.5, math.nan, math.inf, 2**63, -(2**63))),
        *((step, TypeError) for step in ("1", True, [1], np.arange(2))),
    ],
)
def test_a_bad_step_is_refused_and_the_run_goes_on(run, step, kind):
    run.log({"x": 0})
    with pytest.raises(kind, match="step") as raised:
        run.log({"x": 1}, step=step)
    assert isinstance(raised.value, runstore.Error)
    run.log({"x": 2})
    assert curve("x") == [(0, 0), (1, 2)]


def test_steps_may_repeat_go_back_and_reach_the_ends_of_int64(run, maybe_compact):
    steps = [5, 5, 2, -(2**63) + 1, 2**63 - 1]
    for value, step in enumerate(steps):
        run.log({"x": value}, step=step)
    assert maybe_compact().sql("select step from metrics order by value")["step"].to_list() == steps


def test_the_default_step_is_one_past_the_highest(run):
    run.log({"x": 0})
    run.log({"t": "text"}, step=10)
    run.log({"x": 1}, step=3)
    run.log({"nothing": None})
    run.log({"x": 2})
    assert (curve("x"), run.step) == ([(0, 0), (3, 1), (11, 2)], 11)


def test_odd_keys_coexist_and_stay_text(run, maybe_compact):
    keys = [
        "loss",
        "loss/train",
        "a//b",
        "AR@100",
        "it's",
        "损失",
        "../x",
        "*",
        "^x$",
        "step",
        "007",
    ]
    values = {key: float(n) for n, key in enumerate(keys)}
    run.log(values)
    store = maybe_compact()
    assert store.run("r").results() == values
    assert [curve(key) for key in keys] == [[(0, value)] for value in values.values()]
    wide = store.metrics(keys, wide=True)
    assert wide.columns == ["run_id", "step", *(k if k != "step" else "metric.step" for k in keys)]
    assert wide.row(0) == ("r", 0, *values.values())


def test_nested_dicts_flatten_between_prefix_and_suffix(run, store):
    run.log({"acc": {0: 0.9, np.int64(1): {"top": 1}}, "none": None}, prefix="val/", suffix="_ema")
    assert store.run("r").results() == {"val/acc/0_ema": 0.9, "val/acc/1/top_ema": 1}


def test_two_entries_with_one_key_are_both_kept(run):
    with pytest.warns(runstore.RunstoreWarning, match="'a/b' twice"):
        run.log({"a": {"b": 1}, "a/b": 2})
    assert curve("a/b") == [(0, 1), (0, 2)]


def cyclic():
    values = {}
    values["again"] = values
    return values


@pytest.mark.parametrize(
    ("value", "kind", "cause"),
    [
        (object(), TypeError, r"'bad' \(object\)"),
        (1j, TypeError, r"'bad' \(complex\)"),
        (b"bytes", TypeError, r"'bad' \(bytes\)"),
        (np.datetime64(1, "ns"), TypeError, r"'bad' \(numpy.datetime64\)"),
        (["a"], TypeError, r"'bad' \(list\): a list must hold numbers"),
        ([Image.new("L", (2, 2)), 1], TypeError, "a list must hold numbers, not PIL"),
        ([[1], [1, 2]], ValueError, "rows differ"),
        (torch.ones(1, device="meta"), TypeError, r"'bad' \(torch.Tensor\)"),
        (10**400, ValueError, r"'bad' \(int\): it is too large"),
        ({(1, 2): 3}, TypeError, r"'bad/\(1, 2\)'.*not tuple"),
        ({"k" * 2000: 1}, ValueError, "1 to 1024 characters"),
        (cyclic(), ValueError, "holds itself"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_value_is_named_after_the_others_were_logged(run, store, value, kind, cause):
    run.log({"before": 0, "bad": 0, "after": 0})
    with pytest.raises(kind, match=cause) as raised:
        run.log({"before": 1, "bad": value, "after": 2})
    assert isinstance(raised.value, runstore.Error)
    assert store.run("r").results() == {"before": 1, "bad": 0, "after": 2}


def test_log_takes_only_a_dict(run):
    with pytest.raises(TypeError, match="takes a dict"):
        run.log("loss", 0.5)


def test_threads_get_a_step_each_and_lose_nothing(run, store):
    def work(key):
        for n in range(500):
            run.log({key: n})

    threads = [threading.Thread(target=work, args=(key,)) for key in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(store.metrics()["step"]) == list(range(2000))
    assert [value for _, value in curve("c")] == list(range(500))


def test_a_signal_handler_may_log_and_flush_in_the_middle_of_a_log(store):
    result = python("""
        import runstore, signal
        run, calls = runstore.init(id="r"), []
        def handler(*_):
            calls.append(1)
            run.log({"signal": len(calls)}, step=0)
            if len(calls) % 50 == 0:
                run.flush()
            signal.setitimer(signal.ITIMER_REAL, 0.0002 * (len(calls) < 500))
        signal.signal(signal.SIGALRM, handler)
        handler()
        step = 0
        while len(calls) < 500:
            run.log({"x": step}, step=(step := step + 1))
        print(step)
    """)
    counts = dict(store.sql("select key, count from summary").rows())
    assert counts == {"signal": 500, "x": int(result.stdout)}


@pytest.mark.slow
def test_a_signal_handler_and_another_thread_do_not_deadlock(store):
    result = python("""
        import runstore, signal, threading
        run, calls = runstore.init(id="r"), []
        def handler(*_):
            calls.append(1)
            run.log({"signal": 1})
            signal.setitimer(signal.ITIMER_REAL, 0.0003 * (len(calls) < 300))
        def churn():
            while len(calls) < 300:
                run.log({"thread": 1})
        signal.signal(signal.SIGALRM, handler)
        thread = threading.Thread(target=churn)
        thread.start()
        handler()
        while len(calls) < 300:
            run.config.n = 1
        thread.join()
    """)
    assert len(curve("signal")) == 300, result.stderr


def test_opening_resuming_and_logging_numbers_load_nothing_heavy(init):
    with init() as run:
        run.log({"x": 1}, step=4)
    result = python("""
        import os, sys, runstore
        def loaded():
            heavy = "numpy torch duckdb polars pyarrow PIL typer".split()
            print(*(name for name in heavy if name in sys.modules), flush=True)
        runstore.init(config={"a": 1}).log({"a": {"x": 1}})
        loaded()
        run = runstore.init(id="r")
        run.log({"y": run.last("x")})
        loaded()
        os._exit(run.step)
    """)
    assert (result.stdout, result.returncode) == ("\nnumpy\n", 5)


@pytest.mark.slow
def test_nothing_draws_from_the_scripts_generators(store):
    result = python("""
        import random, numpy.random, torch
        def states():
            _, keys, position, *_ = numpy.random.get_state()
            return random.getstate(), keys.tolist(), position, torch.get_rng_state().tolist()
        random.seed(0)
        before = states()
        import runstore
        for _ in range(2):
            with runstore.init() as run:
                run.log({"x": 1, "array": [1, 2]})
                run.checkpoint()
            runstore.open().runs()
        assert states() == before
    """)
    assert result.returncode == 0, result.stderr
    assert len(store.runs()) == 2


def test_a_disabled_run_has_the_interface_and_writes_nothing(init, root):
    with init(disabled=True, config={"lr": 1}) as run:
        run.register(state={})
        assert run.restore() == 0
        run.log({"x": 1, "array": [1, 2]}, step=3)
        run.checkpoint()
        run.config.more = 2
        run.save(".")
        run.flush()
        assert (run.last("x"), run.step, run.config) == (1, 3, {"lr": 1, "more": 2})
    assert not list(root.iterdir())
