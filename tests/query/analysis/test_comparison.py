import math

import pytest

import runstore


@pytest.fixture
def sweep(init, store):
    for run_id, project, tags, config, accs, exit_code in (
        ("a", "p", ["x", "y"], {"lr": "1e-3", "opt": {"name": "adam"}}, [0.2, 0.6, 0.4], 0),
        ("b", "p", ["x"], {"lr": 0.001, "opt": {"name": "sgd"}, "id": "007"}, [0.8, 0.6], 0),
        ("c", "q", [], {"lr": 0.1, "dims": [1, 2], "id": 7, "drop": None}, [math.nan, 0.3], 0),
        ("d", "q", ["y"], {"lr": 0.1, "mean": True}, [0.1], 1),
    ):
        run = init(id=run_id, project=project, tags=tags, config=config)
        for step, acc in enumerate(accs):
            run.log({"acc": acc, "loss": 10 - step}, step=step)
        run.finish(exit_code)
    return store


def test_runs_are_filtered(sweep):
    for filters, expected in (
        ({"project": "p"}, "ab"),
        ({"project": ["p", "q"], "status": "finished"}, "abc"),
        ({"tag": "y"}, "ad"),
        ({"tag": ["x", "y"]}, "a"),
        ({"config": {"lr": 1e-3}}, "ab"),
        ({"config": {"lr": [0.1, 0.001], "opt": {"name": "sgd"}}}, "b"),
        ({"config": {"opt.name": ["adam", "sgd"]}, "tag": "y"}, "a"),
        ({"config": {"dims": [1, 2]}}, "c"),
        ({"config": {"id": "007"}}, "b"),
        ({"config": {"drop": None}}, "c"),
        ({"config": {"mean": True}}, "d"),
        ({"config": {"nowhere": 1}}, ""),
        ({"config": {}}, "abcd"),
    ):
        assert "".join(sweep.runs(**filters)["run_id"]) == expected, filters
    with pytest.raises(ValueError, match="did you mean 'finished'"):
        sweep.runs(status="finish")
    with pytest.warns(runstore.RunstoreWarning, match="did you mean 'opt.name'"):
        sweep.runs(config={"opt.nam": "sgd"})


def test_a_frame_of_runs_serves_as_runs(sweep):
    chosen = sweep.runs(project="q")
    assert sweep.best("acc", runs=chosen)["run_id"].to_list() == ["c", "d"]
    for frame in (chosen.to_pandas(), chosen.lazy()):
        assert set(sweep.metrics("acc", frame)["run_id"]) == {"c", "d"}
    with pytest.raises(KeyError, match="no run 'e'"):
        sweep.best("acc", runs="e")


def test_seeds_leave_out_a_run_that_died_unless_asked(sweep):
    assert sweep.seeds("acc", "lr").rows() == [
        (0.001, 0.5, pytest.approx(math.sqrt(0.02)), 2),
        (0.1, 0.3, None, 1),
    ]
    asked = sweep.seeds("acc", ["project", "mean"], stat="max", runs=["c", "d"], crashed=True)
    assert asked.columns == ["project", "config.mean", "mean", "std", "count"]
    assert asked.rows() == [("q", True, 0.1, None, 1), ("q", None, 0.3, None, 1)]
    with pytest.raises(ValueError, match="stat must be"):
        sweep.seeds("acc", "lr", stat="count")


def test_all_metrics_at_the_best_step(sweep, init):
    with init(id="a", project="p") as run:
        run.log({"step": 5}, step=1)
    with init(id="e") as run:
        for acc in (0.9, 0.0):
            run.log({"acc": acc}, step=0)
    found = sweep.at_best("acc")
    assert found.columns == ["run_id", "step", "acc", "loss", "metric.step"]
    assert found.rows() == [
        ("e", 0, 0.9, None, None),
        ("b", 0, 0.8, 10, None),
        ("a", 1, 0.6, 9, 5),
        ("c", 1, 0.3, 9, None),
        ("d", 0, 0.1, 10, None),
    ]
    assert sweep.at_best("loss", "min", runs=["b", "a"])["run_id"].to_list() == ["a", "b"]
    assert sweep.at_best("nothing").columns == ["run_id", "step", "nothing"]


def test_diff_shows_only_what_differs(sweep):
    assert sweep.diff("d", "c").to_dict(as_series=False) == {
        "key": ["dims", "drop", "id", "mean"],
        "d": [None, None, None, "true"],
        "c": ["[1,2]", "null", "7", None],
    }
    assert sweep.diff(sweep.runs(project="q"), "a").columns == ["key", "c", "d", "a"]
    with pytest.raises(ValueError, match="two different runs"):
        sweep.diff("a", "a")


def test_diff_tells_text_from_other_values(init, store):
    init(id="a", config={"amp": "false", "bs": "32", "ckpt": "null", "opt": "sgd", "x": math.nan})
    init(id="b", config={"amp": False, "bs": 32, "ckpt": None, "opt": "adam", "x": math.nan})
    assert store.diff("a", "b").rows() == [
        ("amp", '"false"', "false"),
        ("bs", '"32"', "32"),
        ("ckpt", '"null"', "null"),
        ("opt", "sgd", "adam"),
    ]


@pytest.mark.parametrize("method", ["best", "at_best"])
def test_ranking_a_minimized_key_by_default_warns(init, store, method):
    for run_id, value in (("low", 1), ("high", 2)):
        with init(id=run_id, minimize="loss") as run:
            run.log({"loss": value, "acc": value})
    rank = getattr(store, method)
    with pytest.warns(runstore.RunstoreWarning, match="pass mode='min'"):
        assert rank("loss")["run_id"][0] == "high"
    firsts = [rank(*asked)["run_id"][0] for asked in (["loss", "max"], ["loss", "min"], ["acc"])]
    assert firsts == ["high", "low", "high"]


@pytest.mark.parametrize("method", ["best", "at_best"])
def test_the_direction_is_checked_against_the_ranked_runs_each_time(init, store, method):
    rank = getattr(store, method)
    with init(id="plain") as run:
        run.log({"loss": 2})
    assert rank("loss")["run_id"].to_list() == ["plain"]
    with init(id="low", minimize="loss") as run:
        run.log({"loss": 1})
    assert rank("loss", runs="plain")["run_id"].to_list() == ["plain"]
    with pytest.warns(runstore.RunstoreWarning, match="pass mode='min'"):
        assert rank("loss")["run_id"].to_list() == ["plain", "low"]


def test_seeds_take_several_keys_each_with_its_own_stat(sweep):
    table = sweep.seeds(["loss", "acc:max"], "lr", stat="min").drop("std")
    assert table.columns == ["lr", "key", "mean", "count"]
    assert table.rows() == [
        (0.001, "loss", 8.5, 2),
        (0.001, "acc:max", 0.7, 2),
        (0.1, "loss", 9, 1),
        (0.1, "acc:max", 0.3, 1),
    ]
    with pytest.warns(runstore.RunstoreWarning, match="did you mean 'loss'"):
        assert set(sweep.seeds(["acc", "los:min"], "lr")["key"]) == {"acc"}
    assert sweep.seeds(["acc"], "lr", runs=[]).is_empty()
    with pytest.raises(ValueError, match="needs a key"):
        sweep.seeds([], "lr")


def test_a_metric_whose_name_ends_like_a_stat_is_itself(init, store):
    with init() as run:
        run.log({"a": 5, "a:max": 1}, step=1)
    assert store.seeds("a:max", "project")["mean"].item() == 1
