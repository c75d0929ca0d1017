"""Each alert is told once: across restarts, failed deliveries, kills and watchers that overlap."""

import errno
import math
import shutil
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import runstore
from runstore.storage import fs
from runstore.watch import rules, state, watcher
from runstore.watch.rules import Settings
from runstore.watch.watcher import Watcher
from tests.support import HANG, wait_until

WATCH = [sys.executable, "-m", "runstore", "watch"]


def texts(alerts):
    return [alert.text for alert in alerts]


@pytest.mark.slow
def test_the_first_start_tells_of_the_last_day_and_of_what_goes_on(init, look, ago, capsys):
    with ago(30):
        with init(id="old") as run:
            run.alert("Hm", "old")
            run.log({"loss": math.nan}, 1)
        (long := init(id="long")).alert("Hm", "old")
        long.log({"loss": math.nan}, 1)
    with ago(20), init(id="recent") as run:
        run.alert("Hm", "recent")
    told = [(alert.run_id, alert.kind) for alert in look()]
    assert told == [("long", "nan"), ("recent", "alert"), ("long", "stalled")]
    assert "it is told of the last 24 hours" in capsys.readouterr().err
    with ago(40), init(id="imported-later") as run:
        run.alert("Hm", "old")
    init(id="old").alert("Hm", "new")
    with ago(50):
        long.alert("Hm", "from a slow clock")
    assert texts(look()) == ["from a slow clock", "new"]
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_a_new_rule_passes_over_old_runs_and_says_so(init, look, ago, capsys):
    for hours in (30, 20):
        with ago(hours):
            init(id=f"r{hours}").finish()
    assert [alert.run_id for alert in look("select run_id from runs")] == ["r20"]
    assert "starts with 1 old row" in capsys.readouterr().err


@pytest.mark.slow
def test_only_runs_that_are_running_or_have_changed_are_read(init, look, monkeypatch):
    examined, real = [], rules.findings_of

    def spy(store, runs, *rest):
        examined.append({run.id for run in runs})
        return real(store, runs, *rest)

    monkeypatch.setattr(rules, "findings_of", spy)
    monkeypatch.setattr(rules, "_AT_ONCE", 2)
    for id in "abc":
        (run := init(id=id)).alert("Hm", id)
        if id != "c":
            run.finish()
    assert (texts(look()), look()) == (["a", "b", "c"], [])
    init(id="a", resume="attach").finish()
    look()
    assert examined == [{"a", "b", "c"}, {"c"}, {"a", "c"}]


@pytest.mark.slow
def test_a_run_that_could_not_be_read_is_read_again(init, look, root):
    with init() as run:
        run.log({"loss": math.nan}, 1)
    (part,) = root.glob("runs/r/*.metrics.parquet")
    part.rename("away")
    with pytest.warns(runstore.RunstoreWarning, match=part.name):
        assert look() == []
    Path("away").rename(part)
    assert [alert.kind for alert in look()] == ["nan"]


@pytest.mark.slow
def test_a_new_store_at_the_same_path_is_not_taken_for_the_old(init, look, root):
    for _ in range(2):
        shutil.rmtree(root)
        with init() as run:
            run.alert("Hm")
        assert len(look()) == 1


def test_a_failed_delivery_is_tried_again_and_no_other(init, store, inbox, capsys):
    good, bad = inbox("good"), inbox("bad")
    with init() as run:
        for text in "12345":
            run.alert("Hm", text)
    bad.refuses = lambda alert: True
    assert not Watcher(store, [bad, good], Settings()).look()
    assert (texts(good.alerts), bad.tries) == ([*"12345"], 3)
    assert "bad did not take 'Run r: Hm': it is full. It will be tried" in capsys.readouterr().err
    store.delete("r")
    bad.refuses = lambda alert: alert.text in "123"  # which must not hold up the others
    assert not Watcher(store, [bad, good], Settings()).look()
    bad.refuses = lambda alert: False
    assert Watcher(store, [bad, good], Settings()).look()
    assert (texts(good.alerts), texts(bad.alerts)) == ([*"12345"], [*"45123"])


def test_the_tries_get_rarer_and_end_aloud(init, store, inbox, monkeypatch, capsys):
    with init() as run:
        run.alert("Hm")
    (bad := inbox()).refuses = lambda alert: True
    watching = Watcher(store, [bad], Settings())
    assert [watching.look() or bad.tries for _ in range(7)] == [1, 2, 2, 3, 3, 3, 3]
    monkeypatch.setattr(watcher, "GIVE_UP", timedelta(0))
    assert not watching.look()
    assert "it is dropped" in capsys.readouterr().err
    assert watching.look()


@pytest.mark.slow
def test_a_store_that_goes_away_is_an_alert_each_time(init, store, root, inbox):
    init().finish()
    watching = Watcher(store, [told := inbox()], Settings())
    with pytest.warns(runstore.RunstoreWarning, match="cannot be watched"):  # noqa: PT031
        for outages in (1, 2):
            root.rename("away")
            assert [watching.look(), watching.look()] == [False, False]
            Path("away").rename(root)
            assert watching.look()
            assert [alert.kind for alert in told.alerts] == ["error"] * outages


@pytest.mark.slow
def test_a_damaged_state_is_reported_and_costs_no_alert(run, look, root):
    run.alert("Hm")
    look()
    (state.folder_for(root) / "inbox.json").write_bytes(b"\xff")
    with pytest.warns(
        runstore.RunstoreWarning, match="damaged, so recent alerts may be told again"
    ):
        assert len(look()) == 1
    assert look() == []


@pytest.mark.slow
def test_a_full_home_folder_fails_a_start_and_does_not_end_a_watcher(
    run, store, inbox, monkeypatch
):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    (watching := Watcher(store, [told := inbox()], Settings())).look()
    run.alert("Hm")
    monkeypatch.setattr(fs, "publish", full)
    with pytest.raises(OSError, match="quota"):
        Watcher(store, [told], Settings()).look()
    with pytest.warns(runstore.RunstoreWarning, match="quota"):
        assert [watching.look(), watching.look()] == [True, True]
    assert len(told.alerts) == 1


@pytest.mark.slow
def test_watchers_that_overlap_or_are_killed_repeat_only_the_alert_under_way(run):
    for text in "123456":
        run.alert("Hm", text)
    line = """
        echo $RUNSTORE_ALERT_TEXT >> told; sleep 0.2
        if [ $RUNSTORE_ALERT_TEXT = 3 ] && mkdir killed; then kill -9 $PPID; fi
    """
    jobs = [subprocess.Popen([*WATCH, "--once", "--exec", line]) for _ in range(3)]
    assert sorted(job.wait(HANG) for job in jobs) == [-signal.SIGKILL, 0, 0]
    assert Path("told").read_text().split() == [*"1233456"]


@pytest.mark.slow
def test_a_watcher_goes_on_until_ctrl_c(spawn):
    (training := spawn(id="r"))("run.alert('Begun')")
    with Path("told").open("w") as told:
        job = subprocess.Popen([*WATCH, "--every", "0.1"], stdout=told, stderr=subprocess.PIPE)
    try:
        wait_until(lambda: "Run r: Begun" in Path("told").read_text())
        training.kill()
        wait_until(lambda: "Run r: crashed" in Path("told").read_text())
    finally:
        job.send_signal(signal.SIGINT)
        assert b"Traceback" not in job.communicate(timeout=HANG)[1]
    assert len(Path("told").read_text().splitlines()) == 2
