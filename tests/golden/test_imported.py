"""A store that the first release imported into gets nothing twice, whatever the shape is now."""

import re
import shutil
from pathlib import Path

import pytest

import runstore
from tests.interchange.imports.files import write
from tests.interchange.imports.logs import LOGS, write_logs

RESHAPED = {*LOGS} - {"timm", "spinningup"}


@pytest.fixture
def released():
    write_logs()
    return runstore.open(shutil.copytree(Path(__file__).with_name("imported"), "released"))


def records(store):
    views = (f"select run_id, key, step, seq from {v}" for v in ("metrics", "texts", "media"))
    query = " union all ".join(views) + " order by all"
    return store.sql(query).rows(), sorted(store.runs()["run_id"])


def to_remove(report):
    """The runs that the notes say to remove, by the name of the log."""
    pattern = r"logs/(\w+).*another shape.*`runstore rm (.*)`"
    return {found[1]: found[2].split() for n in report.notes if (found := re.search(pattern, n))}


@pytest.mark.slow
def test_importing_again_doubles_nothing_and_tells_how_to_get_the_new_shape(released, store):
    (before, runs) = records(released)
    report = released.import_("logs")
    after, runs_after = records(released)
    # The release found no step in these files.
    assert [row for row in after if not row[1].startswith("monitor/")] == before
    assert (runs_after, report.failures, len(runs)) == (runs, [], 26)
    assert {*to_remove(report)} == RESHAPED - {"sb3"}
    for run_id in (run_id for ids in to_remove(report).values() for run_id in ids):
        released.delete(run_id)
    assert not to_remove(released.import_("logs"))
    store.import_("logs")
    points = "select list((key, step, value) order by key, seq) from metrics group by run_id"
    assert released.sql(f"{points} order by all").equals(store.sql(f"{points} order by all"))


@pytest.mark.parametrize(
    ("path", "row"),
    [
        ("dvclive/plots/metrics/train/loss.tsv", "2\t0.5\n"),
        ("seeds/metrics.csv", "1,2,3\n"),
        ("dates/metrics.csv", "2,,1.5\n"),
    ],
)
def test_a_log_that_has_grown_goes_on_in_the_shape_that_it_has(released, path, row):
    name, inner = path.split("/", 1)
    write(f"logs/{path}", LOGS[name][inner] + row)
    runs = records(released)[1]
    report = released.import_(f"logs/{name}")
    added = released.sql("select count(*) from metrics where run_id = ? and step = 2", report.runs)
    assert (added.item(), records(released)[1]) == (report.points, runs)
    assert report.points
