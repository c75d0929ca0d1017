"""Each limit of schemas/README.md: what is at it is kept, and what is over it is refused."""

import functools
import mmap
from pathlib import Path

import msgspec
import numpy as np
import PIL.Image
import pytest

import runstore
from runstore import events
from runstore.history import parts
from runstore.record.flatten import MAX_KEYS
from runstore.storage import blobs, frames, layout, wal
from runstore.values import animation, image, packing

PAGE = (Path(__file__).parents[1] / "schemas/README.md").read_text()


def nested(levels):
    return functools.reduce(lambda inner, _: {"a": inner}, range(levels), 1)


@pytest.mark.parametrize(
    ("at", "over", "refusal"),
    [
        (({"k" * 1024: 1},), ({"k" * 1025: 1},), "1024 characters"),
        (({"x": 1}, 2**63 - 1), ({"x": 1}, 2**63), "64-bit"),
        (({"x": 1}, 1 - 2**63), ({"x": 1}, -(2**63)), "64-bit"),
        ((nested(32),), (nested(33),), "32 deep"),
    ],
    ids=["key", "step", "negative step", "nesting"],
)
def test_a_call_at_a_limit_is_kept_and_one_over_it_is_refused(run, store, at, over, refusal):
    run.log(*at)
    with pytest.raises(ValueError, match=refusal):
        run.log(*over)
    run.finish()
    assert store.metrics()["value"].to_list() == [1]


@pytest.mark.slow
def test_the_keys_of_one_call(run, store):
    values = {f"k{number}": 1.0 for number in range(100_000)}
    run.log(values)
    with pytest.raises(ValueError, match="100,000 keys"):
        run.log({**values, "more": 1.0})
    assert len(store.metrics()) == MAX_KEYS == 100_000


def test_the_run_id_and_the_ranks(init, store):
    init(id="i" * 128, rank=2**20 - 1, world_size=2**20).finish()
    for arguments in ({"id": "i" * 129}, {"rank": 2**20}):
        with pytest.raises(ValueError, match=r"128|1048576"):
            init(**arguments)
    assert store.sql("select rank from attempts").rows() == [(2**20 - 1,)]


def test_the_deepest_config_cell_and_state_are_read_back(init, store):
    with init(config=nested(32)) as run:
        run.log({"T": runstore.Table({"c": [nested(32)]})})
        run.register(state=nested(100))
        run.checkpoint()
        for too_deep in (
            lambda: run.config.update(b=nested(40)),
            lambda: runstore.Table({"c": [nested(33)]}),
            lambda: run.register(deeper=nested(102)),
        ):
            with pytest.raises(runstore.Error):
                too_deep()
    stored = store.run("r")
    assert (stored.config, stored.load("T").rows) == (nested(32), [[nested(32)]])
    assert stored.checkpoint().load() == {"state": nested(100)}


@pytest.mark.slow
def test_the_size_of_an_event_and_of_a_blob(run, store, hold):
    with pytest.raises(ValueError, match=f"limit of {64 << 20}"):
        run.log({"t": "x" * (64 << 20), "x": 1})
    assert store.metrics()["value"].to_list() == [1]
    with mmap.mmap(-1, 2**30 + 1) as untouched, pytest.raises(ValueError, match=str(2**30)):
        hold().put(untouched)


@pytest.mark.parametrize(
    ("module", "value"),
    [
        (image, lambda width: PIL.Image.new("L", (width, 2))),
        (animation, lambda width: [PIL.Image.new("L", (width, 1))] * 2),
    ],
)
def test_the_pixels_of_a_picture_in_writing_and_in_reading(run, store, monkeypatch, module, value):
    monkeypatch.setattr(module, "MAX_PIXELS", 8)
    run.log({"p": value(4)})
    with pytest.raises(ValueError, match="limit of 8 pixels"):
        run.log({"p": value(5)})
    store.run("r").load("p")
    monkeypatch.setattr(module, "MAX_PIXELS", 7)
    with pytest.raises(ValueError, match="limit of 7 pixels"):
        store.run("r").load("p")


def test_a_state_that_could_not_be_read_back_is_not_saved(run, store, monkeypatch):
    monkeypatch.setattr(packing, "MAX_MANIFEST", 20_000)
    run.register(state=(state := {"w": np.zeros(10_000)}))
    run.checkpoint(1)
    state["list"] = [0.5] * 10_000
    with pytest.raises(ValueError, match="limit of 20000"):
        run.checkpoint(2)
    assert list(store.run("r").checkpoint().load()["state"]) == ["w"]


def test_the_nesting_of_an_event_the_depth_of_a_name_and_the_size_of_a_part(tmp_path):
    def event(levels):
        return events.decode(events.encode(events.Configured(0, nested(levels - 1))))

    assert event(100).values == nested(99)
    with pytest.raises(msgspec.DecodeError, match="too deep"):
        event(101)
    assert layout.inside(tmp_path, "a/" * 199 + "f").name == "f"
    with pytest.raises(ValueError, match="200 folders"):
        layout.inside(tmp_path, "a/" * 200 + "f")
    sizes = [(4 << 30, 1), ((4 << 30) + 1, 1), (10**10, 10**7), (10**10 + 1, 10**7)]
    assert [parts.is_a_bomb(0, *pair) for pair in sizes] == [False, True, False, True]


def test_the_page_states_the_sizes_that_the_code_has():
    for row in (
        f"| {frames.MAX_BODY >> 20} MiB |",
        f"| One blob | {blobs.MAX_BLOB >> 30} GiB",
        f"chunks of {blobs.CHUNK_BYTES >> 20} MiB",
        f"its arrays | {packing.MAX_MANIFEST >> 20} MiB",
        f"A chunk, unpacked | {packing.MAX_CHUNK >> 20} MiB",
        f"| Segment | {wal.SEGMENT_BYTES >> 20} MiB",
        f"| 2^{image.MAX_PIXELS.bit_length() - 1} pixels",
        f"an animation 2^{animation.MAX_PIXELS.bit_length() - 1}",
    ):
        assert row in PAGE
