import pytest

from tests.interchange.imports.files import event_file, picture, scalar, write
from tests.interchange.imports.logs import lines, shape, write_logs

LOSS = [(0, 0.1), (1, 0.2)]
EVENTS = [scalar(1, 0, 0.1), scalar(2, 1, 0.2)]


def test_a_table_that_the_event_files_have_all_of_is_passed_over(store):
    write_logs("twice")
    (note,) = store.import_("logs").notes
    assert "metrics.csv: passed over: all of it is in the event files" in note
    assert shape(store) == {"twice": {"loss": LOSS, "hp_metric": [(0, -1)]}}


def test_of_three_copies_the_fullest_is_the_run(store):
    event_file("logs", 0, EVENTS)
    write("logs/a.csv", "step,loss\n0,0.1\n1,0.2\n")
    write("logs/b.jsonl", lines(*({"step": n, "loss": v} for n, v in [*LOSS, (2, 0.3)])))
    assert len(store.import_("logs").notes) == 2
    assert shape(store) == {"b": {"loss": [*LOSS, (2, 0.3)]}}


def test_the_copy_that_was_imported_first_stays_the_run(store):
    event_file("logs", 0, EVENTS)
    runs = store.import_("logs").runs
    write("logs/a.csv", "step,loss\n0,0.1\n1,0.2\n2,0.3\n")
    report = store.import_("logs")
    assert (report.runs, report.unchanged, "runstore rm" in report.notes[-1]) == ([], runs, True)


@pytest.mark.parametrize(
    ("table", "note"),
    [
        ("step,loss\n0,0.1\n1,0.2001\n", None),
        ("step,acc\n0,0.1\n1,0.2\n", None),
        (
            "step,loss\n0,0.1\n1,0.2\n2,0.3\n",
            "repeats the event files there, but has more of 'loss'",
        ),
    ],
)
def test_logs_that_each_have_something_of_their_own_are_both_kept(store, table, note):
    event_file("logs", 0, [*EVENTS, picture(2, 1)])
    write("logs/a.csv", table)
    report = store.import_("logs", dry_run=True)
    assert (len(report.runs), [note in n for n in report.notes]) == (2, [True] * bool(note))
