import pytest

from runstore.integrations.opening import LazyRun
from tests.support import curve


def lazy(**arguments):
    return LazyRun(None, {"id": "r", "quiet": True, "capture": False, **arguments})


def test_nothing_is_written_before_first_use_or_by_other_processes(store):
    lazy().get(is_main=False).log({"x": 1})
    assert store.runs().is_empty()


def test_a_run_that_began_by_overwriting_goes_on_when_it_is_opened_again(store):
    run = lazy(resume="overwrite")
    run.log({"x": 1}, 0)
    run.end(ValueError("on purpose"))
    assert store.run("r").status == "failed"
    run.log({"x": 2}, 1)
    assert curve("x") == [(0, 1), (1, 2)]


def test_a_second_adapter_takes_over_unless_it_only_attaches(store):
    (first := lazy()).log({"x": 1}, 0)
    lazy(resume="attach").log({"y": 1}, 0)
    assert first.current is not None
    lazy().log({"x": 2}, 1)
    assert first.current is None
    assert store.runs()["attempts"].to_list() == [2]


def test_a_run_that_the_script_gave_is_left_open(run, store):
    LazyRun(run, {}).end()
    assert store.run("r").status == "running"


def test_a_value_that_cannot_be_stored_does_not_stop_training():
    with pytest.warns(match="odd"):
        lazy().log({"odd": object(), "x": 1}, 0)
    assert curve("x") == [(0, 1)]
