"""What `runstore watch` takes for trouble."""

import math
from contextlib import suppress
from datetime import timedelta

import pytest

import runstore
from runstore.compat import wandb
from runstore.errors import QueryError
from runstore.storage import host
from runstore.storage.log import lease
from runstore.watch import watcher, when


def titles(alerts):
    return [alert.title for alert in alerts]


def fail(run):
    with suppress(ZeroDivisionError), run:
        raise ZeroDivisionError("on purpose")


def test_runs_that_finish_wait_or_are_interrupted_are_no_trouble(init, look, ago):
    with init(id="done") as run:
        run.log({"loss": 1e308}, 1)
    with suppress(KeyboardInterrupt), init(id="interrupted"):
        raise KeyboardInterrupt
    with ago(20):
        runstore.prepare(id="queued")
    init(id="running").log({"loss": 1}, 1)
    assert look() == []


def test_each_attempt_that_fails_is_told_once_even_if_it_was_resumed_meanwhile(init, look):
    fail(init(name="Big"))
    init().finish()
    (alert,) = look()
    assert (alert.kind, alert.run_id, alert.title) == ("failed", "r", "Run r (Big): failed")
    assert alert.text.endswith("ended with ZeroDivisionError: on purpose")
    fail(init())
    fail(init(resume="attach"))
    assert titles(look()) == ["Run r (Big): failed", "Run r (Big): an attached attempt has failed"]
    assert look() == []


@pytest.mark.slow
def test_the_ranks_of_a_job_that_is_killed_are_one_alert(spawn, look, store):
    ranks = [spawn(rank=rank, world_size=2, id="r") for rank in range(2)]
    assert look() == []
    ranks[1].kill()
    (alert,) = look()
    assert (alert.kind, alert.text.split(" on ")[0]) == ("crashed", "Attempt 1 of rank 1")
    ranks[0].kill()
    assert look() == []
    store.compact()
    assert look() == []


@pytest.mark.slow
def test_a_job_that_was_only_suspended_is_told_of_again_when_it_dies(run, look, monkeypatch):
    monkeypatch.setattr(host, "scope", lambda: "another host")
    for seconds, kinds in [(0, ["crashed"]), (0, []), (600, []), (0, ["crashed"])]:
        monkeypatch.setattr(lease, "LEASE", seconds)
        assert [alert.kind for alert in look()] == kinds


def test_a_nan_is_told_once_for_an_attempt_even_if_a_resume_has_superseded_it(init, look, store):
    with init() as run:
        run.register(state={})
        run.checkpoint(1)
        run.log({"loss": math.nan, "acc": 0.5}, 2)
        run.log({"loss": math.nan, "acc": -math.inf}, 3)
    (run := init()).register(state={})
    run.restore()
    (alert,) = look()
    assert (alert.title, alert.step) == ("Run r: loss is NaN at step 2", 2)
    assert alert.text == "Also not finite: acc."
    run.log({"loss": math.inf}, 4)
    assert titles(look()) == ["Run r: loss is infinite at step 4"]
    run.log({"loss": math.nan, "other": math.nan}, 5)
    run.checkpoint(5)
    init(id="fork", fork=store.run("r").checkpoint(5)).finish()
    run.finish()
    assert look() == []


@pytest.mark.slow
def test_an_overflow_that_has_passed_does_not_hide_a_later_nan(run, look):
    run.log({"best_loss": math.inf, "summary/lowest": math.inf}, 0)
    run.log({"grad_norm": math.inf, "loss": 1}, 1)
    assert titles(look()) == ["Run r: grad_norm is infinite at step 1"]
    run.log({"grad_norm": 1, "loss": 1}, 2)
    run.log({"grad_norm": math.nan, "loss": math.nan, "ppl": math.nan}, 3)
    run.log({"val/loss": math.nan}, 4)
    assert titles(look()) == ["Run r: loss is NaN at step 3"]


def test_a_key_that_is_ignored_does_not_hide_a_later_nan(run, look):
    run.log({"train/grad_norm": math.inf}, 1)
    assert len(look()) == 1
    assert look(ignored=["*grad_norm"]) == []
    run.log({"loss": math.nan}, 2)
    assert titles(look(ignored=["*grad_norm"])) == ["Run r: loss is NaN at step 2"]


def test_what_all_ranks_do_is_told_once_however_they_count_their_attempts(init, look):
    init().finish()
    for run in [init(rank=rank, world_size=2) for rank in range(2)]:
        run.log({"loss": math.nan}, 1)
        run.alert("Spike", "of 9")
        run.alert("Spike", "of 9")
        fail(run)
    assert [alert.kind for alert in look()] == ["nan", "alert", "alert", "failed"]


def test_the_drop_ins_alert_is_told(look):
    wandb.init(id="r").alert("Low", "acc fell", level=wandb.AlertLevel.WARN)
    wandb.finish()
    assert [(alert.title, alert.text) for alert in look()] == [("Run r: WARN: Low", "acc fell")]


@pytest.mark.slow
def test_only_a_resume_that_differs_is_told(init, look):
    for loss, told in [(1, []), (1, []), (2, ["Run r: the resume from step 1 is not exact"])]:
        with init() as run:
            run.register(state={})
            if not run.restore():
                run.checkpoint(1)
            run.log({"loss": loss}, 2)
        assert titles(alerts := look()) == told
    assert alerts[0].text == "At step 2, loss was 1.0 before, and is 2.0 now."


@pytest.mark.slow
def test_a_stall_is_judged_by_the_runs_own_pace(init, look, ago):
    hours = {
        "quick": (2.3, 2.2, 2.1, 2),
        "quick-so-far": (0.9, 0.8, 0.7, 0.6),
        "slow": (11, 9, 7, 5),
        "slow-and-hung": (13, 11, 9, 7),
        "in-its-first-epoch": (5.1, 5),
        "hung-at-the-start": (7,),
    }
    for id, (start, *steps) in hours.items():
        with ago(start):
            run = init(id=id)
        for step, then in enumerate(steps):
            with ago(then):
                run.log({"loss": 1}, step)
    assert look(stall=timedelta(0)) == []
    assert {alert.run_id for alert in look()} == {"quick", "slow-and-hung", "hung-at-the-start"}
    assert {a.run_id for a in look(stall=timedelta(hours=4))} == {"slow", "in-its-first-epoch"}


@pytest.mark.slow
def test_each_stall_is_told_once_and_an_evaluator_does_not_hide_it(init, look, ago):
    with ago(3):
        run = init()
    init(resume="attach").log({"val/acc": 1}, 1)
    for hours, told in [(2.5, 1), (2, 1), (0, 0)]:
        with ago(hours):
            run.log({"sample": "text"}, 1)
        assert len(look(stall=timedelta(hours=1))) == told
    assert look(stall=timedelta(hours=1)) == []


@pytest.mark.slow
def test_each_new_row_of_a_rule_is_an_alert(init, look):
    rule = "select run_id, step, value, 'Spike' as title from metrics where value > 5; -- high"
    (run := init()).log({"loss": 9}, 1)
    (alert,) = look(rule)
    assert (alert.title, alert.text, alert.step) == ("Run r: Spike", "step 1, value 9.0", 1)
    run.log({"loss": 8}, 2)
    run.finish()
    assert [alert.row["value"] for alert in look(rule)] == [8]
    init(resume="overwrite").log({"loss": 9}, 1)  # the same row, but of another run
    assert [len(look(rule)), len(look(rule))] == [1, 0]


def test_a_rule_may_give_any_type(look):
    rule = (
        "select 'nan'::double, 1.5, 'a'::blob, {'a': [date '2020-01-01']}, 3 as run_id, 1 as time"
    )
    assert [len(look(rule)), len(look(rule))] == [1, 0]


@pytest.mark.parametrize("rule", ["selec 1", "select nope from runs", "create table t (a int)", ""])
def test_a_rule_that_cannot_run_is_refused_at_once(look, rule):
    with pytest.raises(QueryError, match="--when takes one SELECT"):
        look(rule)


@pytest.mark.slow
def test_a_rule_that_breaks_is_told_and_stops_no_other(run, look):
    rule = "select text::int from texts"
    run.log({"note": "no number", "loss": math.nan}, 1)
    for kinds in (["nan", "error"], []):
        with pytest.warns(runstore.RunstoreWarning, match="A --when rule has failed"):
            assert [alert.kind for alert in look(rule)] == kinds


@pytest.mark.slow
def test_too_many_rows_are_one_alert(look, monkeypatch):
    monkeypatch.setattr(watcher, "MAX_NEW_ROWS", 3)
    monkeypatch.setattr(when, "MAX_ROWS", 4)
    assert [len(look(f"from range({rows})")) for rows in (3, 4, 4)] == [3, 1, 0]
    with pytest.warns(runstore.RunstoreWarning, match="5 rows, and the limit is 4"):
        assert [alert.kind for alert in look("from range(5)")] == ["error"]


@pytest.mark.slow
def test_other_projects_are_left_out(init, look):
    for name in "ab":
        fail(init(id=name, project=name))
    for name in "ab":
        assert [a.run_id for a in look("select run_id from runs", projects=[name])] == [name] * 2
    with pytest.warns(runstore.RunstoreWarning, match="no run has the project 'c'"):
        look(projects=["c"])
