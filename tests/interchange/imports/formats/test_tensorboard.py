import math
import random
import shutil
import struct
from datetime import UTC, datetime

import pytest

from tests.interchange.imports.files import (
    SAMPLES,
    T0,
    event,
    event_file,
    field,
    needs_samples,
    picture,
    purge,
    scalar,
    summary,
    write,
)
from tests.support import curve, flip


def steps(first, stop, value=None, second=0, tag="loss"):
    return [scalar(second + n, n, n if value is None else value, tag) for n in range(first, stop)]


def tensor(dtype, content):
    return field(8, field(1, dtype) + field(2, b"") + content)


def test_scalars_keep_their_steps_values_and_times(store):
    points = [(0, 0.0), (-3, 1.5), (2**40, math.inf), (300, -2.25), (300, 0.0)]
    event_file("logs/a", 0, [scalar(n + 0.25, *point) for n, point in enumerate(points)])
    report = store.import_("logs", project="old")
    assert (report.points, report.notes, report.failures) == (5, [], [])
    found = store.sql("select step, value, time from metrics order by time").rows()
    times = [datetime.fromtimestamp(T0 + n + 0.25, UTC) for n in range(5)]
    assert found == [(*point, time) for point, time in zip(points, times, strict=True)]
    run = store.sql("select project, name, status, started_at, ended_at from runs").row(0)
    assert run == ("old", "a", "finished", datetime.fromtimestamp(T0, UTC), times[-1])


def test_thousands_of_scalars_read_the_same_in_bulk_and_as_the_file_grows(store):
    draw, events, expected = random.Random(0), [], []
    for n in range(6000):
        step = draw.choice([n, n, n, 0, 200, 2**14, 2**28 - 1, 2**28, 2**32, -1])
        tag = draw.choice(["a", "b", "val/loss", "x" * 200])
        value = draw.choice([0.0, math.inf, *[draw.randrange(9999) / 8] * 4])
        content = tensor(1, field(4, struct.pack("<f", value)))
        in_tensor = event(n / 4, step, summary(tag, content, "scalars"))
        events.append(in_tensor if tag == "b" else scalar(n / 4, step, value, tag))
        expected.append((tag, step, value, T0 * 10**6 + n * 250_000))
    query = "select key, step, value, epoch_us(time) from metrics order by seq"
    for count in (5, 2500, 6000):
        event_file(
            "a", 0, [*events[:2000][:count], *[picture(1, 1)] * (count > 5), *events[2000:count]]
        )
        assert not store.import_("a").failures
        assert store.sql(query).rows() == expected[:count]


def test_one_event_may_hold_many_scalars(store):
    def value(tag, number):
        return field(1, field(1, tag) + b"\x15" + struct.pack("<f", number))

    event_file("a", 0, [event(1, n, field(5, value("a", n) + value("b", -n))) for n in range(3)])
    (run,) = store.import_("a").runs
    assert (curve("a", run)[2], curve("b", run)) == ((2, 2), [(0, 0), (1, -1), (2, -2)])


def test_scalars_in_tensors_are_metrics(store):
    values = {
        "content": tensor(1, field(4, struct.pack("<f", 0.5))),
        "listed": tensor(1, field(5, struct.pack("<f", 1.5))),
        "double": tensor(2, field(6, struct.pack("<d", 0.1))),
        "long": tensor(9, field(10, -7)),
        "half": tensor(19, field(13, 0x3C00)),
        "brain": tensor(14, field(13, 0x4000)),
    }
    events = [
        event(1, step, summary(tag, content, "scalars" if step < 3 else None))
        for step in range(5)
        for tag, content in values.items()
    ]
    event_file("a", 0, events)
    store.import_("a")
    expected = {"content": 0.5, "listed": 1.5, "double": 0.1, "long": -7, "half": 1, "brain": 2}
    found = store.sql("select key, min, max, count from summary").rows()
    assert sorted(found) == sorted((key, value, value, 5) for key, value in expected.items())


def test_steps_that_go_back_in_one_file_are_no_restart(store):
    event_file("a", 0, steps(0, 3) + steps(1, 2, 9, second=5))
    (run,) = store.import_("a").runs
    assert curve("loss", run) == [(0, 0), (1, 1), (1, 9), (2, 2)]


@pytest.mark.parametrize(("purged", "rest"), [([], [(3, 3)]), ([purge(10, 2)], [])])
def test_a_later_file_is_an_attempt_and_a_purge_is_a_rewind(store, purged, rest):
    event_file("a", 0, steps(0, 4))
    event_file("a", 10, purged + steps(2, 3, 9, second=10))
    (run,) = store.import_("a").runs
    assert curve("loss", run) == [(0, 0), (1, 1), (2, 9), *rest]
    assert store.runs()["attempts"].to_list() == [2]
    assert store.sql("select count(*) from events where type = 'metrics'").item() == 5


def test_files_written_side_by_side_are_ranks(store):
    event_file("a", 0, steps(0, 3, 1, second=2))
    event_file("a", 1, steps(0, 3, 2, second=2))
    store.import_("a")
    found = store.sql("select rank, sum(value) from metrics group by all order by all")
    assert found.rows() == [(0, 3), (1, 6)]


@pytest.mark.parametrize("folder", ["val_acc_top1", "val/acc/top1"])
def test_the_folders_of_add_scalars_join_their_run(store, folder):
    event_file("a", 0, [])
    event_file(f"a/{folder}", 1, [])
    assert not store.import_("a").runs  # nothing is flushed yet
    event_file(f"a/{folder}", 1, steps(0, 2, second=1, tag="val/acc"))
    event_file("a/other", 1, steps(0, 2, second=1, tag="val/acc"))
    store.import_("a")
    found = store.sql("select name, key from runs join summary using (run_id) order by all")
    assert found.rows() == [("a", "val/acc/top1"), ("other", "val/acc")]


@pytest.mark.parametrize("folder", ["run", f"run/{T0 + 9}.5"])
def test_the_results_of_add_hparams_leave_a_curve_of_their_name_alone(store, folder):
    start = field(3, field(1, field(1, "lr") + field(2, field(2, 0.5))))
    hparams = field(9, field(1, field(1, "hparams") + field(2, start)))
    event_file("run", 0, [scalar(1, 0, 8), scalar(2, 1, 4)])
    results = [event(9, 0, summary("start", hparams)), scalar(9, 0, 2), scalar(9, 0, 1, "acc")]
    event_file(folder, 9, results)
    (run,) = store.import_("run").runs
    assert curve("loss", run) == [(0, 8), (1, 4)]
    assert store.run(run).results() == {"loss": 4, "summary/loss": 2, "acc": 1}


def test_keras_folders_are_one_run_however_they_are_reached(store):
    event_file("fit/train", 0, steps(0, 3), ".v2")
    (run,) = store.import_("fit").runs
    event_file("fit/validation", 1, [*steps(0, 3, second=1), purge(5, 1)], ".v2")
    event_file("fit", 8, steps(0, 1, second=8, tag="own"), ".v2")
    assert store.import_("fit/validation").runs == store.import_(".").runs == [run]
    counts = store.sql("select key, count from summary order by key").rows()
    assert counts == [("own", 1), ("train/loss", 3), ("validation/loss", 1)]


def test_a_run_that_is_merely_named_train_stays_a_run(store):
    for name in ("train", "train2"):
        event_file(f"detect/{name}", 0, steps(0, 1))
        write(f"detect/{name}/args.yaml", f"name: {name}")
    store.import_("detect")
    assert sorted(store.runs().select("name", "config.name").rows()) == [
        ("train",) * 2,
        ("train2",) * 2,
    ]


def test_a_moved_folder_is_the_same_run(store):
    event_file("one/a", 0, steps(0, 3))
    runs = store.import_("one").runs
    shutil.move("one", "two")
    assert store.import_("two").unchanged == runs


def test_a_file_that_is_cut_anywhere_gives_its_whole_records(store):
    whole = event_file("a", 0, steps(1, 2)).read_bytes()
    path = event_file("a", 0, steps(1, 3))
    content = path.read_bytes()
    for size in range(len(whole) + 1, len(content)):
        path.write_bytes(content[:size])
        report = store.import_("a")
        assert ("middle of a record" in report.notes[0], report.failures) == (True, [])
    assert store.metrics()["step"].to_list() == [1]
    path.write_bytes(content)
    assert store.import_("a").points == 1


@pytest.mark.parametrize("into", [0, 9, 20], ids=["length", "checksum", "body"])
def test_damage_costs_one_record_and_is_a_failure(store, into):
    start = event_file("a", 0, steps(1, 3)).stat().st_size
    flip(event_file("a", 0, steps(1, 6)), start + into)
    report = store.import_("a")
    assert store.metrics()["step"].to_list() == [1, 2, 4, 5]
    assert ["damaged" in failure for failure in report.failures] == [True]


def test_pictures_text_and_what_has_no_place(store):
    text = summary("say/text_summary", tensor(7, field(8, "hé")), "text")
    broken = summary("broken", field(4, field(4, b"junk")))
    others = [event(1, 2, content) for content in (text, broken, summary("pr", b"", "pr_curves"))]
    event_file("a", 0, [picture(1, 1), *others])
    report = store.import_("a")
    run = store.run(report.runs[0])
    assert (run.load("picture").getpixel((0, 0)), run.load("say")) == ((255, 0, 0), "hé")
    assert "pr_curves (1)" in report.notes[0]
    assert "'broken' at step 2: it is no picture" in report.failures[0]


def test_a_picture_that_could_not_be_loaded_again_is_refused(store, monkeypatch):
    monkeypatch.setattr("runstore.values.media.image.MAX_PIXELS", 5)
    event_file("a", 0, [picture(1, 1)])
    assert "over the limit of 5 pixels" in store.import_("a").failures[0]
    assert store.sql("from media").is_empty()


def test_events_that_make_no_sense_cost_only_themselves(store):
    huge = field(5, field(6, struct.pack("<d", 1)) + field(7, struct.pack("<d", 1e30)))
    sound = field(6, field(4, b"RIFF\x10\0\0\0WAVEjunk\xff\xff\0\0"))
    odd = [event(1, 1, summary("x", content)) for content in (huge, sound)]
    event_file("a", 0, [*odd, *[b"\x0f\xff"] * 30, *steps(1, 3)])
    report = store.import_("a")
    assert (report.points, len(report.failures)) == (2, 12)
    assert "impossible edges or counts" in report.failures[0]
    assert "there are more" in report.failures[-2]
    assert "not a WAV file" in report.failures[-1]


@pytest.mark.parametrize(
    ("limits", "counts", "expected"),
    [
        ([0, 1, 2, 1.7e308], [0, 3, 4, 0], ([0, 1, 2], [3, 4])),
        ([1, 1.7e308], [3, 4], ([0.5, 1, 8], [3, 4])),
        ([0.5], [2], ([0, 1], [2])),
    ],
)
def test_histograms_get_finite_bins_with_width(store, limits, counts, expected):
    lists = [struct.pack(f"<{len(counts)}d", *numbers) for numbers in (limits, counts)]
    content = field(1, 0.5) + field(2, 8.0) + field(6, lists[0]) + field(7, lists[1])
    event_file("a", 0, [event(1, 1, summary("h", field(5, content)))])
    store.import_("a")
    assert store.sql("select edges, counts from histograms").row(0) == expected


@needs_samples
def test_real_files_keep_every_repeated_step(store):
    assert not store.import_(SAMPLES / "tensorboard").failures
    query = "select count(*), count(distinct step) from metrics group by run_id order by all"
    assert store.sql(query).rows() == [(420, 200)] * 3 + [(5815, 172)]
