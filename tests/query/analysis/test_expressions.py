import math

import pytest

from runstore.errors import InvalidError


def test_an_expression_has_a_point_at_each_step_with_all_its_metrics(run, store):
    for step in range(1, 5):
        run.log({"a/x": step} | ({"b": 0} if step % 2 == 0 else {}), step=step)
    run.log({"b": 8}, step=4)
    texts = ['"a/x" / b', '-sqrt(max("a/x", 9)) * step ** 2']
    assert store.curves([], expressions=texts).drop("run_id").rows() == [
        (texts[0], 2, math.inf),
        (texts[0], 4, 0.5),
        *((texts[1], step, -3 * step**2) for step in range(1, 5)),
    ]


@pytest.mark.parametrize(
    "text", ["", "a +", "1 + 2", "a.real", "open(a)", "a[0]", "log(a, 2)", "(" * 400, "a+" * 300]
)
def test_anything_but_arithmetic_on_metrics_is_refused(store, text):
    with pytest.raises(InvalidError):
        store.curves([], expressions=text)


def test_a_metric_that_is_named_as_an_axis_can_be_the_axis(run, store):
    for step in range(2):
        run.log({"time": 10 + step, "loss": 1})
    assert store.curves("loss", x="metric.time")["x"].to_list() == [10, 11]
