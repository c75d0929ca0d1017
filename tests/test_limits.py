"""Each limit of schemas/README.md: what is at it is kept, and what is over it is refused."""

import functools
import io
import mmap
import struct
import tracemalloc
import zlib
from pathlib import Path

import msgspec
import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

import runstore
from runstore import events
from runstore.history.format import parts
from runstore.record.logging.flatten import MAX_KEYS
from runstore.storage import blobs, layout
from runstore.storage.log import frames, wal
from runstore.values.media import animation, image
from runstore.values.state import chunking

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
def test_the_size_of_an_event_and_of_a_blob(run, store, blob_writer):
    with pytest.raises(ValueError, match=f"limit of {64 << 20}"):
        run.log({"t": "x" * (64 << 20), "x": 1})
    assert store.metrics()["value"].to_list() == [1]
    with mmap.mmap(-1, 2**30 + 1) as untouched, pytest.raises(ValueError, match=str(2**30)):
        blob_writer().put(untouched)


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


def blank(*shape):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(np.float32(0), shape)


def unloaded(width, height):
    """A PNG's header without its pixels, so that loading it would raise another error."""
    PIL.Image.new("L", (1, 1)).save(file := io.BytesIO(), "png")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return PIL.Image.open(io.BytesIO(data))


TOO_LARGE = {
    "array": lambda: runstore.Image(blank(10**6, 10**6)),
    "tensor": lambda: runstore.Image(torch.zeros(1, dtype=torch.bfloat16).expand(3, 10**6, 10**6)),
    "mask": lambda: runstore.Image(blank(10**6, 10**6), mask=True),
    "batch": lambda: runstore.Image(blank(10**8, 3, 32, 32)),
    "grid": lambda: runstore.Image([blank(1, 20_000), blank(20_000, 1)], range="auto"),
    "lists": lambda: runstore.Image([[0] * 20_000] * 20_000),
    "figure": lambda: Figure((200, 200), dpi=100),
    "unloaded": lambda: unloaded(12_000, 12_000),
    "unloaded frames": lambda: [unloaded(8000, 8000)] * 17,
    "frames": lambda: runstore.Animation(blank(10**8, 32, 32)),
    "one frame": lambda: runstore.Animation(blank(1, 12_000, 12_000)),
    "table": lambda: runstore.Table(blank(10**10, 2), ["a", "b"]),
    "column": lambda: runstore.Table({"a": blank(10**10)}),
    "cell": lambda: runstore.Table({"a": [blank(10**10)]}),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_value_over_its_limit_is_refused_by_its_shape(run, name):
    run.log({"loads what is needed": runstore.Image(blank(2, 2))})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="over the limit"):
            run.log({"x": TOO_LARGE[name]()})
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "large",
    [
        lambda: {"config": {"text": "x" * (65 << 20)}},
        pytest.param(
            lambda: {"config": {"in bytes": "\N{EURO SIGN}" * (22 << 20)}}, marks=pytest.mark.slow
        ),
        lambda: {"config": {"a terabyte": ["x" * 2**20] * 2**20}},
        lambda: {"notes": "x" * (65 << 20)},
    ],
)
def test_a_config_or_label_over_the_size_of_an_event_is_refused_unwritten(init, root, large):
    arguments = large()
    for opening in (init, runstore.prepare):
        with pytest.raises(ValueError, match=f"limit of {64 << 20}"):
            opening(**arguments)
    assert not list(root.iterdir())
    run = init(config={"lr": 1})
    change = run.edit if "notes" in arguments else run.config.update
    with pytest.raises(ValueError, match=f"limit of {64 << 20}"):
        change(**arguments)
    assert run.config == runstore.open().run("r").config == {"lr": 1}


def test_the_nesting_of_a_config_counts_from_its_top(init):
    config = init(config=nested(20)).config
    inner = functools.reduce(lambda outer, _: outer.a, range(19), config)
    with pytest.raises(ValueError, match="32 levels"):
        inner.b = nested(20)
    assert config == nested(20)


def test_a_state_that_could_not_be_read_back_is_not_saved(run, store, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_MANIFEST", 20_000)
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
        f"its arrays | {chunking.MAX_MANIFEST >> 20} MiB",
        f"A chunk, unpacked | {chunking.MAX_CHUNK >> 20} MiB",
        f"| Segment | {wal.SEGMENT_BYTES >> 20} MiB",
        f"| 2^{image.MAX_PIXELS.bit_length() - 1} pixels",
        f"an animation 2^{animation.MAX_PIXELS.bit_length() - 1}",
    ):
        assert row in PAGE
