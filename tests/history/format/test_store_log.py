"""The store log: order, damage, and events of later versions. Aliases have tests of their own."""

import shutil

import pytest

import runstore
from runstore.errors import DamageError, InvalidError, StorageError
from runstore.history.format import store_log
from runstore.history.format.store_events import Aliased, StoreEvent
from runstore.history.format.store_log import StoreLog
from runstore.storage import regular
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from tests.support import flip


class Later(StoreEvent, frozen=True, tag="later"):
    """An event that this version does not know."""

    detail: object = None


def times(root):
    return [entry.event.time for entry in StoreLog(root).entries()]


def file_of(root, clock):
    (path,) = root.glob(f"store-log/*-c{clock}-*.event")
    return path


def ruin(path):
    flip(path, 30)
    flip(path, -3)


def test_the_clock_orders_events_whatever_their_times(root):
    log = StoreLog(root)
    assert (log.last(Aliased, "a"), log.current(Aliased), log.clock()) == (None, {}, 0)
    for time, name in [(30, "a"), (20, "b"), (10, "a")]:
        store_log.append(root, Aliased(time, name))
    assert times(root) == [30, 20, 10]
    assert log.last(Aliased, "a") == Aliased(10, "a")
    assert log.current(Aliased) == {"a": Aliased(10, "a"), "b": Aliased(20, "b")}


def test_stores_merge_by_union_and_agree(store, root, tmp_path):
    other = tmp_path / "other"
    for where, time in [(root, 5), (other, 3), (root, 7), (other, 8), (other, 1)]:
        store_log.append(where, Later(time, "n"))
    assert store.push(other).files == 2
    assert store.pull(other).files == 3
    assert times(root) == times(other) == [3, 5, 7, 8, 1]
    assert store.push(other).files == 0
    assert (other / "runstore.json").read_text() == '{"format":1}\n'


def test_a_reader_opens_only_the_files_that_it_needs_and_each_once(root, monkeypatch):
    for time in range(20):
        store_log.append(root, Aliased(time, f"name{time % 2}"))
    log, opened = StoreLog(root), []
    monkeypatch.setattr(regular, "read", lambda p, _: opened.append(p) or p.read_bytes())
    assert log.last(Aliased, "name0").time == 18
    assert len(log.current(Aliased)) == 2
    assert opened == [file_of(root, 19), file_of(root, 20)]


def test_what_json_cannot_hold_is_refused(root):
    with pytest.raises(InvalidError, match="cannot store 'n'"):
        store_log.append(root, Later(1, "n", b"bytes"))
    assert times(root) == []


def test_a_clock_that_can_go_no_higher_is_an_error_and_not_a_lost_event(root):
    store_log.advance_clock(StoreLog(root), 10**18 - 1)
    with pytest.raises(StorageError, match="no higher"):
        store_log.append(root, Later(1, "n"))


@pytest.mark.parametrize("offset", [30, 2000, -3])
def test_one_damaged_copy_costs_nothing_and_is_mended(store, root, offset):
    store_log.append(root, Aliased(1, "a"))
    whole = (path := file_of(root, 1)).read_bytes()
    flip(path, offset)
    assert times(root) == [1]
    assert [(p.path, p.cost, p.repaired) for p in store.verify()] == [(path, None, False)]
    assert [p.repaired for p in store.verify(repair=True)] == [True]
    assert (path.read_bytes(), store.verify()) == (whole, [])


def test_a_damaged_file_puts_only_its_own_subject_in_doubt(store, root):
    for time, name in enumerate("baa"):
        store_log.append(root, Aliased(time, name))
    ruin(file_of(root, 3))
    for repaired in (False, True):
        (problem,) = store.verify(repair=repaired)
        assert (problem.path, problem.repaired) == (file_of(root, 3), repaired)
        assert problem.cost == "the alias 'a' cannot be loaded until it is set again"
        with pytest.raises(DamageError, match=file_of(root, 3).name):
            StoreLog(root).last(Aliased, "a")
        assert StoreLog(root).current(Aliased) == {"b": Aliased(0, "b")}
    assert len(list(root.glob("store-log/*.damaged"))) == 1
    store_log.append(root, Aliased(9, "a"))
    assert StoreLog(root).last(Aliased, "a").time == 9


def test_another_files_content_does_not_pass(root):
    for time in (1, 2):
        store_log.append(root, Aliased(time, "a"))
    shutil.copy(file_of(root, 1), file_of(root, 2))
    with pytest.raises(DamageError, match="checksum"):
        StoreLog(root).last(Aliased, "a")


def test_what_a_later_version_names_is_kept_and_copied(store, root, tmp_path):
    blob_writer = BlobWriter(Blobs(root, "values"), tmp_path / "pin")
    named, other = blob_writer.put(b"named"), blob_writer.put(b"other")
    store_log.append(root, Later(1, "n", {"blobs": [named]}))
    store.gc()
    assert [Blobs(root, "values").has(digest) for digest in (named, other)] == [True, False]
    store.push(tmp_path / "dest")
    assert Blobs(tmp_path / "dest", "values").get(named) == b"named"
    assert file_of(tmp_path / "dest", 1).read_bytes() == file_of(root, 1).read_bytes()
    assert runstore.open(tmp_path / "dest").verify() == []


def test_a_damaged_file_stops_all_freeing_until_its_loss_is_accepted(store, root, tmp_path):
    digest = BlobWriter(blobs := Blobs(root, "values"), tmp_path / "pin").put(b"unused")
    store_log.append(root, Later(1, "n"))
    ruin(file_of(root, 1))
    with pytest.warns(runstore.RunstoreWarning, match=r"no blob .*\.event is damaged"):
        store.gc()
    assert blobs.has(digest)
    store.verify(repair=True)
    store.gc()
    assert not blobs.has(digest)
