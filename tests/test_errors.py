"""Warnings, and the messages for mistakes that come from the habits of other tools."""

import threading
import warnings
from pathlib import Path

import pytest

from runstore import errors
from tests.support import ours, python


def test_a_warning_points_at_the_scripts_line_and_shows_once_for_it():
    Path("train.py").write_text(
        "import runstore, warnings\n"
        "run = runstore.init(quiet=True)\n"
        "for _ in range(3):\n"
        "    run.log({'a/b': 1, 'a': {'b': 2}})\n"
        "    with warnings.catch_warnings(): pass  # Python forgets what it has shown\n"
    )
    result = python("import runpy; runpy.run_path('train.py')")
    assert result.stderr.splitlines() == [
        "train.py:4: RunstoreWarning: runstore: one log() call gives the key 'a/b' twice; "
        "both values are kept",
        "  run.log({'a/b': 1, 'a': {'b': 2}})",
    ]


def test_a_warning_is_given_on_a_thread_that_has_no_line_of_the_script():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (thread := threading.Thread(target=errors.warn, args=["the disk is full"])).start()
        thread.join()
    assert ours(caught) == ["runstore: the disk is full"]


@pytest.mark.parametrize(
    "ask",
    [
        lambda store: store.run("baseline"),
        lambda store: store.metrics(runs="baseline"),
        lambda store: store.diff("a", "baseline"),
        lambda store: store.delete("baseline"),
    ],
)
def test_a_name_in_place_of_an_id_gets_the_ids_that_have_it(init, store, ask):
    init(id="b", name="baseline").finish()
    init(id="a", name="baseline")
    init(id="c", name="other").finish()
    with pytest.raises(KeyError, match=r"that is a name, so give the id: a, b$"):
        ask(store)


@pytest.mark.parametrize("label", ["name", "tags", "group", "notes"])
def test_a_label_that_is_assigned_is_not_lost_in_silence(run, label):
    with pytest.raises(AttributeError, match=rf"run\.edit\({label}=\.\.\.\)"):
        setattr(run, label, "x")


@pytest.mark.parametrize("where", ["me@cluster:/data/runs", "cluster:runs", "s3:/lab/runs"])
def test_an_address_as_for_scp_is_not_taken_for_a_local_folder(init, store, where):
    init().finish()
    for copy in (store.push, store.pull, lambda remote: init(remote=remote)):
        with pytest.raises(ValueError, match="not HOST:PATH"):
            copy(where)
    assert not Path(where).exists()
    assert store.push(f"./{where}").runs == ("r",)
