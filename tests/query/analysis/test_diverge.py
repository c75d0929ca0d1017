import math

import pytest

import runstore


def test_each_key_has_its_first_difference_and_the_earliest_comes_first(init, maybe_compact):
    for run_id, off, steps in (("a", 0, 9), ("b", 1, 6)):
        with init(id=run_id) as run:
            for step in range(steps):
                run.log({"same": math.nan, "acc": off * (step > 3), run_id: 1}, step=step)
                for repeat in range(2):
                    run.log({"loss": repeat + off * repeat * (step > 1)}, step=step)
    store = maybe_compact()
    assert store.diverge("a", "b").to_dicts() == [
        {"key": "loss", "step": 2, "value": 1, "other": 2},
        {"key": "acc", "step": 4, "value": 0, "other": 1},
    ]
    assert store.diverge("a", "a").is_empty()


def test_runs_with_nothing_in_common_do_not_pass_for_equal(init, store):
    init(id="a").log({"x": 1})
    init(id="b").log({"y": 1})
    with pytest.warns(runstore.RunstoreWarning, match="no key at the same step"):
        store.diverge("a", "b")
    with pytest.raises(KeyError, match="no run 'c'"):
        store.diverge("a", "c")


def test_times_and_speeds_come_after_what_was_trained(init, store):
    for run_id, value in ("a", 1), ("b", 2):
        with init(id=run_id) as run:
            run.log({"step_time": value}, step=1)
            run.log({"loss": value}, step=9)
    assert store.diverge("a", "b")["key"].to_list() == ["loss", "step_time"]
