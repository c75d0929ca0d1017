"""Which of several values at a step is the latest: one answer everywhere."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runstore
from runstore.history.format import order
from runstore.interchange.exports import records


@pytest.mark.parametrize("evaluator_is_last", [False, True])
def test_every_reader_agrees_on_the_latest(init, maybe_compact, tmp_path, evaluator_is_last):
    trainer, evaluator = init(maximize="acc"), init(resume="attach")
    first, last = (trainer, evaluator) if evaluator_is_last else (evaluator, trainer)
    first.log({"acc": 0.1}, 5)
    last.log({"acc": 0.9}, 5)
    trainer.log({"loss": 1}, 5)
    trainer.checkpoint(5)
    store = maybe_compact()
    stored = store.run("r")
    stored.export(tmp_path / "out")
    logs = json.loads((tmp_path / "out/logs.json").read_text())
    exported = [r.value for r in records.live(stored._now(), ["acc"])]
    init(id="fork", fork=stored.checkpoint()).finish()
    answers = {
        "summary": store.sql("select last from summary where key = 'acc' and run_id = 'r'").item(),
        "load": stored.load("acc", 5),
        "results": stored.results("best")["acc"],
        "outputs": stored.outputs()["acc"],
        "wide": store.metrics(runs="r", wide=True)["acc"].item(),
        "score": stored.checkpoint().score,
        "at_best": store.at_best("loss", runs="r")["acc"].item(),
        "curve": store.curves("acc", "r")["value"][-1],
        "axis": store.curves("loss", "r", x="acc")["x"].item(),
        "seeds": store.curves("acc", "r", by="project")["mean"].item(),
        "history": trainer.history("acc")[-1][1],
        "folder": [entry["values"]["acc"] for entry in logs if "acc" in entry["values"]][-1],
        "export": exported[-1],
        "fork": store.run("fork").load("acc", 5),
    }
    assert answers == dict.fromkeys(answers, 0.9)


def test_a_wrong_score_in_an_old_commit_is_put_right(init, store, monkeypatch):
    trainer, evaluator = init(maximize="acc"), init(resume="attach")
    evaluator.log({"acc": 0.1}, 5)
    trainer.log({"acc": 0.9}, 5)
    trainer.checkpoint(5)
    with monkeypatch.context() as patch:  # as the first release ordered them
        patch.setattr(order, "as_logged", lambda p, by: np.lexsort([p.seq, p.attempt, *by]))
        evaluator.finish()
        trainer.finish()
    assert runstore.open().run("r").checkpoint().score == 0.9


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 5)), min_size=1))
def test_streams_keep_their_order_and_the_clock_decides_between_their_ends(logged):
    group, stream, time = np.array(logged).T
    places = order.Places(stream, stream + 1, np.arange(len(logged)), time)
    ordered = order.as_logged(places, by=[group]).tolist()
    ends = {}
    for own in {(g, s) for g, s, _ in logged}:
        indexes = [i for i in ordered if logged[i][:2] == own]
        assert indexes == sorted(indexes)
        ends.setdefault(own[0], []).append((time[indexes[-1]], own[1], indexes[-1]))
    assert order.latest(places, by=[group]).tolist() == [max(ends[g])[2] for g in sorted(ends)]
