import json
import random
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import runstore
from runstore.cli.commands import app
from runstore.compat import wandb
from runstore.query.cache import packs
from runstore.storage.root import format_of
from tests.support import curve, ours


def keys(store, run_id="r"):
    return store.sql("select key, last from summary where run_id = ? order by key", [run_id]).rows()


def command(*words):
    return CliRunner().invoke(app, ["edit", *words])


@pytest.fixture
def abc(init, store):
    with init(config={"lr": 0.1, "opt": {"name": "sgd", "eps": 1}}, maximize="c") as run:
        run.log({"a": 1, "b": 2, "c": 3}, step=1)
    return store.run("r")


def test_a_correction_shows_everywhere_but_in_events(init, store, maybe_compact):
    run = init(minimize="old")
    run.log({"old": 1, "junk": 2, "pic": Image.new("L", (1, 1)), "said": "hi", "noise": "x"}, 1)
    run.checkpoint()
    run.log({"junk": 2}, step=1000)
    before = store.sql("from events order by all")
    renames = {"old": "it's\0new", "pic": "image", "said": "text", "junk": None, "noise": None}
    (stored := store.run("r")).edit(keys=renames)
    maybe_compact()
    new = renames["old"]
    assert stored.corrected_keys == renames
    plain = duckdb.connect()
    plain.execute(store.write_views("views").read_text())
    for ask in (
        lambda q: store.sql(q).rows(),
        *(lambda q, c=c: c.sql(q).fetchall() for c in (store.duckdb(), plain)),
    ):
        for view, key in {
            "metrics": new,
            "all_metrics": new,
            "summary": new,
            "texts": "text",
            "media": "image",
        }.items():
            assert ask(f"select key from {view}") == [(key,)]
        assert ask("select step from runs") == [(1,)]
        assert ask("select count(*) from events where contains(payload, 'junk')") == [(3,)]
    assert store.sql("from events where attempt = 1 order by all").equals(before)
    for frame in (store.metrics(), stored.metrics(new), store.scan_metrics().collect()):
        assert frame.select("key", "value").rows() == [(new, 1)]
    assert store.curves(new)["key"].to_list() == [new]
    assert (stored.objective, stored.checkpoint("best").score) == ((new, "min"), 1)
    assert set(stored.results()) == set(stored.results("best")) == {new, "image", "text"}
    assert (stored.load(new), stored.load("text"), stored.load("image").size) == (1, "hi", (1, 1))
    for gone in renames:
        with pytest.raises(KeyError):
            stored.load(gone)
    stored.export("folder")
    logged = json.loads(Path("folder/logs.json").read_text())
    assert [set(entry["values"]) for entry in logged] == [{new, "image", "text"}]
    assert Path("folder/media/image/1.png").exists()
    store.export("table.jsonl")
    assert json.loads(Path("table.jsonl").read_text())["key"] == new
    assert store.verify() == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stays its last")
@pytest.mark.parametrize("seed", range(10))
def test_a_renamed_run_reads_like_one_that_always_had_the_right_names(init, store, seed):
    """Both do the same random things. After the rename, one picks either name for each call."""
    draw, spellings = random.Random(seed), {"z": ["a"], "b": ["b"]}

    def opened():
        named = {"right": "z", "r": draw.choice(spellings["z"])}
        return [init(id=run_id, maximize=key) for run_id, key in named.items()]

    def spelt(run, key):
        return key if run.id == "right" else draw.choice(spellings[key])

    runs = opened()
    for turn in range(24):
        act = draw.choice(["checkpoint", "open", "restore", "rewind", "compact", "checkpoint"])
        step, value, key = draw.randrange(4), draw.random(), draw.choice("zzb")
        for run in runs:
            run.log({spelt(run, "z"): value, "b": -value}, step)
            if (turn, run.id) == (3, "r"):
                store.run("r").edit(keys={"a": "z"})
                spellings["z"].append("z")
            if act == "checkpoint":
                run.checkpoint(step)
            elif act == "rewind":
                run.rewind(step - 1, [spelt(run, key)])
            elif act != "compact":
                run.finish()
        if act == "compact":
            store.compact()
        elif act in ("open", "restore"):
            runs = opened()
            for run in runs * (act == "restore"):
                run.restore()
        seen = [(r.history(spelt(r, key)), r.last(spelt(r, key)), r.step) for r in runs]
        assert seen[0] == seen[1]
    for rows in (
        "key, step, value, attempt, live from all_metrics",
        "* exclude (run_id) from summary",
        "step, score, is_best from checkpoints",
    ):
        right, renamed = (
            store.sql(f"select {rows} where run_id = ? order by all", [r.id]) for r in runs
        )
        assert renamed.rows() == right.rows() != []


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_resume_under_either_name_is_checked_and_scored(init, store, checking, name, recwarn):
    with init(minimize="old") as run:
        run.log({"old": 3, "junk": 1}, step=1)
        run.checkpoint()
        run.log({"old": 2, "junk": 1}, step=2)
    store.run("r").edit(keys={"old": "new", "junk": None}, config={"lr": 1})
    with init(minimize=name) as run:
        run.restore()
        assert (run.last("old"), run.last("new"), run.last("junk")) == (3, 3, None)
        run.log({name: 2.5, "junk": 2}, step=2)
        run.checkpoint(3)  # scored by the call just before
        assert (run.last("old"), run.last("new")) == (2.5, 2.5)
    (warning,) = ours(recwarn)
    assert "not exact: 'new' at step 2 was 2, and is now 2.5" in warning
    assert store.sql("select verdict, key from resumes").rows() == [("differs", "new")]
    assert (curve("new"), store.run("r").checkpoint("best").step) == ([(1, 3), (2, 2.5)], 3)


def test_a_hidden_key_still_counts_for_the_scripts_next_step(abc, init):
    with init() as run:
        run.log({"a": 0}, step=9)
    abc.edit(keys={"a": None})
    assert init().step == 9


def test_a_renamed_timing_raises_no_false_alarm(init, store, checking):
    for seconds in (1, 2):
        with init() as run:
            run.restore() or run.checkpoint(1)
            run.log({"step_time": seconds, "loss": 1}, step=2)
        if seconds == 1:
            store.run("r").edit(keys={"step_time": "cost"})
    assert store.sql("select verdict from resumes").item() == "identical"


@pytest.mark.parametrize(
    ("change", "undo", "expected"),
    [
        ({"a": "x"}, {"x": "a"}, [("b", 2), ("c", 3), ("x", 1)]),
        ({"a": None}, {"a": "a"}, [("b", 2), ("c", 3)]),
        ({"a": "b", "b": "a"}, {"a": "b", "b": "a"}, [("a", 2), ("b", 1), ("c", 3)]),
        ({"a": "b", "b": "x"}, {"b": "a", "x": "b"}, [("b", 1), ("c", 3), ("x", 2)]),
        ({"a": "b", "b": None}, {"b": "a"}, [("b", 1), ("c", 3)]),
    ],
)
def test_swaps_and_chains_apply_at_once_and_can_be_undone(abc, init, store, change, undo, expected):
    abc.edit(keys=change)
    assert keys(store) == expected
    abc.edit(keys=undo)
    abc.edit(keys={"b": "b"})
    with init() as run:
        run.log({"x": 4})  # which is a key of its own again
    assert keys(store) == [("a", 1), ("b", 2), ("c", 3), ("x", 4)]


def test_every_name_that_a_key_has_had_continues_it(abc, init, store):
    for change in ({"a": "x"}, {"x": "y"}, {"y": None}, {"y": "z"}):
        abc.edit(keys=change)
    with init() as run:
        for key in "axyz":
            run.log({key: 0})
    abc.edit(keys={"z": "a"})
    assert [step for step, _ in curve("a")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keys": {"a": "b"}}, "has a key of that name"),
        ({"keys": {"a": "b", "b": "b"}}, "has a key of that name"),
        ({"keys": {"a": "b", "b": "c"}}, "'b' to 'c'.*has a key of that name"),
        ({"keys": {"a": "x", "b": "x"}}, "would call 'a' that too"),
        ({"keys": {"aa": "x"}}, "has no key 'aa'; did you mean 'a'"),
        ({"keys": {"c": None}}, "objective"),
        ({"keys": {"a": ""}}, "1 to 1024"),
        ({"keys": {"a": 1}}, "must be text"),
        ({"keys": ["a"]}, "keys is a dict"),
        ({"project": ""}, "empty"),
    ],
)
def test_a_refused_edit_changes_nothing(abc, store, root, arguments, message):
    with pytest.raises(runstore.Error, match=message):
        abc.edit(name="other", config={"lr": 1}, **arguments)
    assert (abc.name, abc.config["lr"], format_of(root)) == ("r", 0.1, 1)


def test_only_a_correction_raises_the_format_and_the_past_lacks_it(abc, store, root):
    abc.edit(name="other", project="default", config={"lr": 0.1, "no": None}, keys={"a": "a"})
    assert format_of(root) == 1
    then = datetime.now(UTC)
    abc.edit(keys={"a": "x"})
    assert (format_of(root), store.run("r", at=then).load("a")) == (2, 1)


def test_a_corrected_config_outlasts_resumes_and_changes_no_training(abc, init, store):
    given = {"lr": 0.1, "opt": {"name": "sgd", "eps": 1}}
    abc.edit(project="moved", config={"lr": 0.2, "opt.name": "adam", "data": {"v": 2}})
    corrected = {"lr": 0.2, "opt": {"name": "adam", "eps": 1}, "data": {"v": 2}}
    for project in ("default", "moved"):
        with init(project=project, config=given) as run:
            assert run.config == given
            run.config.update({"opt": {"name": "sgd"}})
        assert (abc.project, abc.config) == ("moved", corrected)
    assert store.runs(project="moved", config={"lr": 0.2})["opt.name"].to_list() == ["adam"]
    with pytest.raises(ValueError, match="belongs to project 'moved'"):
        init(project="third")
    with pytest.warns(runstore.RunstoreWarning, match="has changed: lr"):
        init(config=given | {"lr": 0.3}).finish()
    abc.edit(config={"opt": {"name": "sgd"}, "data": None})
    assert abc.config == given | {"lr": 0.3}


def test_a_queued_run_is_never_shown_with_values_that_its_job_will_not_get(init, store):
    runstore.prepare(id="r", config={"lr": 1})
    with pytest.raises(runstore.Error, match="call prepare"):
        store.run("r").edit(config={"lr": 2})
    store.run("r").edit(config={"owner": "me"})
    runstore.prepare(id="r", config={"lr": 2})
    assert (store.run("r").config, init().config) == ({"lr": 2, "owner": "me"}, {"lr": 2})


def test_a_resume_tells_of_corrections_and_warns_of_a_hidden_objective(abc, init, capsys):
    abc.edit(keys={"a": "x", "b": None}, config={"lr": 1})
    init(quiet=False).finish()
    said = "'a' is shown as 'x', 'b' is hidden, run.config keeps the script's own 'lr'"
    assert said in capsys.readouterr().err
    with pytest.warns(runstore.RunstoreWarning, match="objective 'b' .* is a hidden key"):
        init(maximize="b")


def test_mending_a_misspelt_objective_scores_the_checkpoints(init, store, maybe_compact, recwarn):
    with init(maximize="acc") as run:
        for step, acc in enumerate((1, 3, 2)):
            run.log({"ac": acc}, step)
            run.checkpoint(step)
    store.run("r").edit(keys={"ac": "acc"})
    assert maybe_compact().sql("select step from checkpoints where is_best").item() == 1


def test_the_objective_follows_an_undo_though_nothing_was_logged_under_its_name(abc, init):
    abc.edit(keys={"c": "x"})
    init(maximize="x").finish()
    abc.edit(keys={"x": "c"})
    assert (abc.objective, abc.results().score) == (("c", "max"), 3)


def test_a_fork_inherits_corrections_and_can_undo_them(init, store):
    with init(config={"lr": 1}, maximize="old") as run:
        run.register(model={"w": np.ones(2)})
        run.log({"old": 1, "junk": "text"}, step=1)
        run.checkpoint()
    store.run("r").edit(keys={"old": "new", "junk": None}, config={"lr": 2})
    with init(id="fork", config={"lr": 1}, fork=store.run("r").checkpoint()) as run:
        run.log({"old": 2}, step=2)
    fork = store.run("fork")
    assert (fork.results(), fork.config, fork.objective) == ({"new": 2}, {"lr": 2}, ("new", "max"))
    assert (curve("new", "fork"), fork.checkpoint().score) == ([(1, 1), (2, 2)], 1)
    fork.edit(keys={"new": "old", "junk": "junk"})
    assert fork.results() == {"old": 2, "junk": "text"}


def test_merged_stores_agree_even_on_edits_that_clash(abc, store, tmp_path):
    store.push(tmp_path / "other")
    other = runstore.open(tmp_path / "other")
    abc.edit(keys={"a": "x"}, project="first", config={"lr": 1})
    other.run("r").edit(keys={"b": "x"}, project="second", config={"seed": 2})
    other.run("r").edit(keys={"c": "y"})
    store.push(other.path)
    store.pull(other.path)
    for each in (store, other):
        run = each.run("r")
        assert keys(each) == [("b", 2), ("x", 1), ("y", 3)]
        assert (run.project, run.config["lr"], run.config["seed"]) == ("second", 1, 2)


def test_packs_and_the_index_serve_corrected_runs_and_others_get_no_join(init, store, monkeypatch):
    monkeypatch.setattr(packs, "MIN_PARTS", 2)
    monkeypatch.setattr("runstore.query.cache.run_cache.MIN_INDEXED", 2)
    for run_id in "pqrs":
        with init(id=run_id) as run:
            run.log({"a": 1})

    def sql_for(run_id):
        with store._database.connect_for(f"from metrics where run_id = '{run_id}'") as connection:
            return connection.sql(query).fetchall()

    query = "select sql from duckdb_views() where not internal order by all"
    before = sql_for("p"), sql_for("r")
    assert command("p", "q", "--key", "a=b").exit_code == 0
    assert (sql_for("p") == before[0], sql_for("r") == before[1]) == (False, True)
    store.compact()
    fresh, expected = runstore.open(store.path), [("p", "b"), ("q", "b"), ("r", "a"), ("s", "a")]
    assert ".pack" in "".join(fresh.sql(query)["sql"])
    for frame in (fresh.metrics(), fresh.scan_metrics().collect().sort("run_id")):
        assert frame.select("run_id", "key").rows() == expected


def test_the_command_edits_all_runs_or_none(init, store):
    for run_id, values in {"p": {"k=1": 1}, "q": {"other": 2}, "r": {"k=1": 3, "x": 4}}.items():
        with init(id=run_id) as run:
            run.log(values)
    for words in (
        ["p", "r", "--key", "k=1=x"],
        ["p", "absent", "--project", "new"],
        ["p", "q", "--hide", "x"],
        ["--hide", "x"],
        ["r", "--key", "x=y", "--hide", "x"],
        ["--where", "false", "--hide", "x"],
    ):
        assert command(*words).exit_code != 0
    assert store.sql("select count(*) from events where type = 'corrected'").item() == 0
    result = command("--where", "run_id < 'r'", "--key", "k=1=x")
    assert result.stdout == "Edited 1 run, and left 1 with nothing to change.\n"
    assert keys(store, "p") == [("x", 1)]
    command("p", "--config", "lr=1e-3", "--config", "id=007", "--config", "sizes=[1, 2]")
    assert store.run("p").config == {"lr": 0.001, "id": "007", "sizes": [1, 2]}


def test_a_wandb_script_goes_on_in_a_corrected_run(store):
    def script(epochs):
        with wandb.init(id="r", project="first", resume="allow") as run:
            run.define_metric("loss", step_metric="epoch")
            last = run.summary.get("loss")
            for epoch in epochs:
                run.log({"epoch": epoch, "loss": 10 * epochs[0] + epoch})
            return last, run.log_artifact(__file__, "code").version

    script([1, 2])
    store.run("r").edit(project="second", keys={"loss": "train/loss"})
    assert script([2, 3]) == (12, "v1")
    assert [value for _, value in curve("train/loss")] == [11, 22, 23]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old": "new", "new": None}, "hides what is logged as 'new': to go on, log 'old'"),
        ({"old": "more"}, "has made 'old' and 'more' one key"),
    ],
)
def test_logging_what_a_correction_would_hide_or_merge_gets_a_warning(init, store, change, message):
    with init() as run:
        run.log({"old": 1, "new": 2})
    store.run("r").edit(keys=change)
    with init() as run, pytest.warns(runstore.RunstoreWarning, match=message):
        run.log({"old": 1, "new": 2, "more": 3})
