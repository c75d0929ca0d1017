import pytest

import runstore
from runstore.history.state.reader import RunReader

EVERY = "select run_id, step, title, text from alerts order by attempt, seq"


def test_an_alert_outlasts_the_resume_that_supersedes_its_step(init, maybe_compact):
    with init() as run:
        run.register(state={})
        run.checkpoint(1)
        run.log({"loss": 9.0}, step=5)
        run.alert("Spike", 'it said "9"')
    with init() as run:
        run.register(state={})
        run.restore()
        run.alert("Back")
        store = maybe_compact()
        assert store.sql(EVERY).rows() == [("r", 5, "Spike", 'it said "9"'), ("r", 1, "Back", "")]
        assert store.metrics().is_empty()


def test_a_commit_does_not_repeat_alerts(init, root, store):
    for run_id, count in (("none", 0), ("many", 200)):
        with init(id=run_id) as run:
            for _ in range(count):
                run.alert("Again")
    none, many = (RunReader(root, run_id).read().commit for run_id in ("none", "many"))
    assert len(many.control_events) == len(none.control_events)
    assert len(store.sql("from alerts")) == 200


def test_an_alert_hides_secrets_and_takes_only_text(init, store):
    run = init(secrets=["hunter2"])
    run.alert("hunter2 failed", "with hunter2")
    assert store.sql(EVERY).rows() == [("r", 0, "<hidden> failed", "with <hidden>")]
    with pytest.raises(TypeError, match="title must be text"):
        run.alert(3)
    runstore.init(disabled=True).alert("Nobody hears")
