"""What every back end must do."""

import time
from concurrent.futures import ThreadPoolExecutor


def test_what_is_put_is_there_until_it_is_deleted(backend):
    assert (backend.has("a/b"), backend.get("a/b"), backend.list("a")) == (False, None, {})
    backend.put("a/b", b"one")
    backend.put("a/b", b"\0\xff")
    assert (backend.has("a/b"), backend.get("a/b").data) == (True, b"\0\xff")
    backend.delete("a/b")
    backend.delete("a/b")
    assert (backend.has("a/b"), backend.get("a/b"), backend.list("a")) == (False, None, {})


def test_a_listing_has_all_under_a_folder_and_nothing_of_a_longer_name(backend):
    for key in ("runs/r/x", "runs/r/deep/y", "runs/r2/x"):
        backend.put(key, b"")
    assert sorted(backend.list("runs/r")) == ["deep/y", "x"]
    assert backend.get("runs/r/x").data == b""
    backend.put("runs/r/x", b"four")
    assert backend.list("runs/r")["x"].size == 4


def test_a_tag_changes_with_the_content(backend):
    backend.put("a/b", b"one")
    before = backend.list("a")
    assert backend.list("a")["b"].tag == before["b"].tag
    backend.put("a/b", b"two")
    assert backend.list("a")["b"].tag != before["b"].tag


def test_of_several_creations_exactly_one_succeeds(backend):
    for key in (f"a/{number}" for number in range(5)):
        with ThreadPoolExecutor(6) as pool:
            won = list(pool.map(lambda n, key=key: backend.create(key, bytes([n])), range(6)))
        assert won.count(True) == 1
        assert backend.get(key).data == bytes([won.index(True)])


def test_a_file_keeps_the_time_that_it_is_given(backend):
    backend.create("a/b", b"data", 1000.5)
    assert backend.get("a/b") == (b"data", 1000.5)
    backend.touch("a/b", 2000.0)
    assert backend.get("a/b") == (b"data", 2000.0)
    assert time.time() - backend.list("a")["b"].time < 3600


def test_a_touch_brings_nothing_back(backend):
    backend.put("a/other", b"")
    backend.touch("a/b", 2000.0)
    assert not backend.has("a/b")
