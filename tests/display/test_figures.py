import math
import sys

import polars as pl
import pytest

import runstore
from runstore.display.terminal import chart


@pytest.mark.slow
def test_each_key_has_a_panel_and_each_run_one_colour_and_legend_entry(init, store):
    for run_id in "ab":
        run = init(id=run_id)
        for step in range(100):
            run.log({"loss": 9 if step == 33 else 1, "<a href=x>": step}, step=step)
    figure = store.plot(["loss", "<a href=x>"], points=10)
    assert [title.text for title in figure.layout.annotations] == ["loss", "&lt;a href=x&gt;"]
    assert [(line.name, line.yaxis, line.showlegend) for line in figure.data] == [
        ("a", "y", True),
        ("a", "y2", False),
        ("b", "y", True),
        ("b", "y2", False),
    ]
    assert len({(line.name, line.line.color) for line in figure.data}) == 2
    assert len(figure.data[0].y) <= 10
    assert max(figure.data[0].y) == 9


def test_seeds_get_a_band_and_smoothing_a_faint_original(init, store):
    for run_id, value in (("a", 1), ("b", 2), ("c", 3)):
        init(id=run_id).log({"loss": value}, step=0)
    assert [line.y[0] for line in store.plot("loss", by="project").data] == [1, 3, 2]
    assert [line.opacity for line in store.plot("loss", "a", smooth=0.5).data] == [0.2, None]
    assert not store.plot("other").data


def test_a_superseded_tail_is_dotted(run, store):
    for step in range(3):
        run.log({"loss": step}, step=step)
    run.rewind(0)
    tail, live = store.plot("loss", superseded=True).data
    assert (tail.line.dash, list(tail.x), list(live.x)) == ("dot", [1, 2], [0])


def test_a_missing_extra_says_what_to_install(store, monkeypatch):
    monkeypatch.delitem(sys.modules, "runstore.display.figures", raising=False)
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(runstore.Error, match="extra 'ui'"):
        store.plot("loss")


@pytest.mark.parametrize(
    ("values", "top", "bottom"),
    [
        ([-1.7e308, 1.7e308], "  1.7e+308┤ ⡜", " -1.7e+308┤⡜"),
        ([5.0, math.inf], "         5┤", "         5┤ ⠁"),
    ],
)
def test_a_terminal_chart_takes_any_range(values, top, bottom):
    curves = pl.DataFrame({"run_id": "r", "x": [0, 1], "value": values})
    drawn = chart(curves, 13, 2, log=False, plain=False, label=str)
    assert drawn.plain.splitlines()[:2] == [top, bottom]
