"""A store that is kept open pays only for what is new, and answers as a new one would."""

import random

import pytest

import runstore
from runstore.history.format import parquet, rows
from runstore.history.state import reader

QUERIES = ["from all_metrics order by all", "from summary order by all", "from checkpoints"]


def test_asking_again_reads_and_converts_only_the_new_events(init, store, monkeypatch):
    with init(maximize="x") as run:
        for step in range(1, 101):
            run.log({"x": step}, step)
            if step == 50:
                run.checkpoint(step)
    run = init()
    for step in range(run.restore() + 1, 81):
        run.log({"x": -step}, step)
    assert store.sql("select count from summary").item() == 80

    sizes, counts = [], []
    read, convert = reader._read_from, rows._metrics
    monkeypatch.setattr(parquet, "read_rows", None)
    monkeypatch.setattr(rows, "_metrics", lambda b: counts.append(b.events) or convert(b))
    monkeypatch.setattr(
        reader, "_read_from", lambda *a: sizes.append(len((found := read(*a))[0])) or found
    )
    for step in range(81, 91):
        run.log({"x": -step}, step)
        assert store.sql("select count, max from summary").row(0) == (step, 50)
    assert counts == [1] * 10
    assert max(sizes) < 100


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_it_answers_as_a_new_store_does(seed, init, store):
    draw, run, beside = random.Random(seed), init(maximize="a"), init(resume="attach")
    for number in range(25):
        match draw.choice(["log"] * 6 + ["beside", "save", "restore", "rewind", "open", "compact"]):
            case "log":
                run.log({draw.choice("ab"): number}, draw.randrange(6))
            case "beside":
                beside.log({"a": number}, draw.randrange(6))
            case "save":
                run.checkpoint(draw.randrange(6))
            case "restore":
                run.restore()
            case "rewind":
                run.rewind(draw.randrange(6))
            case "open":
                run.finish()
                run = init()
            case "compact":
                store.compact()
        new = runstore.open()
        new._database._database_of = store._database._database_of  # it takes a while to start
        for query in QUERIES:
            assert store.sql(query).rows() == new.sql(query).rows()


@pytest.mark.parametrize("moment", ["before its parts are checked", "after"])
def test_a_run_that_is_purged_in_mid_query_troubles_no_other(moment, init, store, monkeypatch):
    for run_id in ("kept", "purged"):
        with init(id=run_id) as run:
            run.log({"x": 1})
    name = "gather" if moment == "after" else "_look"
    method = getattr(store._run_cache, name)

    def and_purge(*arguments):
        monkeypatch.setattr(store._run_cache, name, method)
        found, other = method(*arguments), runstore.open()
        other.delete("purged")
        other.gc()
        return found

    monkeypatch.setattr(store._run_cache, name, and_purge)
    assert store.sql("select run_id from metrics").rows() == [("kept",)]
