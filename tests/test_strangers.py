"""A store from a stranger is only data. Each case forges run r, with checksums that hold."""

import os
import re
import struct
import sys
import warnings
import zlib
from pathlib import Path

import msgspec
import pyarrow as pa
import pytest

import runstore
from runstore.history.format import parquet
from runstore.history.integrity import thrift
from runstore.storage import run_files
from runstore.storage.blobs import digest_of
from runstore.storage.log import frames
from tests.fuzz import forge
from tests.support import Remote

HEADROOM = 3 << 30  # of address space, of which threads and allocators reserve much
MAX_GROWTH = 400 << 20

DEEP = msgspec.Raw(b"\x91" * 100_000 + b"\xc0")
METRICS = {"type": "metrics", "step": 0, "keys": ["x"], "values": bytes(8)}


def media(kind, blob=None, **meta):
    return {"type": "media", "step": 0, "key": "x", "kind": kind, "meta": meta, "blob": blob}


def logged(*middle, **options):
    return lambda root: forge.log(root, *middle, **options)


def saved(name):
    def case(root):
        blobs = [forge.blob(root, b"evil")]
        forge.log(root, {"type": "saved", "path": name, "bytes": 4, "blobs": blobs})

    return case


def source(name):
    def case(root):
        pack = forge.blob(root, msgspec.msgpack.encode({name: [b"evil", True]}))
        forge.log(root, {"type": "inspected", "details": pack, "source": [pack]})

    return case


def checkpoint(tree, **fields):
    """`tree` is a function of the digest of 16 MiB of zeros."""

    def case(root):
        zeros = forge.blob(root, bytes(16 << 20), "state")
        manifest = msgspec.msgpack.encode({"blobs": [zeros], "trees": {"s": tree(zeros)}})
        event = {"type": "checkpointed", "step": 1, "mark": 1, "bytes": 1, **fields}
        forge.log(root, {**event, "state": forge.blob(root, manifest, "state")})

    return case


def array(shape, extents, dtype="|u1"):
    return ["array", ["numpy", dtype, shape, []], extents]


def zstd_bomb(root):
    """A manifest that would unpack to a gibibyte, from blocks that each repeat a byte."""
    size, block = 1 << 30, (1 << 17 << 3 | 2).to_bytes(3, "little") + b"\xc0"
    frame = b"\x28\xb5\x2f\xfd\x80\x38" + struct.pack("<I", size) + block * 8192 + b"\x01\0\0"
    digest = forge.blob(root, b"", "state", struct.pack("<3sBQ", b"RSB", 1, size) + frame)
    forge.log(root, {"type": "checkpointed", "step": 1, "mark": 1, "bytes": 1, "state": digest})


def png(side):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0), b"IDAT", b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def picture(kind, content):
    meta = {"format": "png", "fps": 1, "caption": None}
    return lambda root: forge.log(root, media(kind, forge.blob(root, content), **meta))


def compacted(root):
    forge.log(root, METRICS, {"type": "text", "step": 0, "key": "t", "text": "t"})
    runstore.open(root).compact()


def commit(change):
    return lambda root: (compacted(root), forge.commit(root, change))


def part(change, table="metrics", **fields):
    """`change` makes the file's new bytes from its path."""

    def case(root):
        compacted(root)
        (path,) = root.glob(f"runs/r/*.{table}.parquet")
        path.write_bytes(data := bytes(change(path)))
        fields["digest"] = digest_of(data)
        forge.commit(root, lambda c: [p.update(fields) for p in c["parts"] if p["table"] == table])

    return case


def column(name, values, table="metrics"):
    def change(path):
        rows = parquet.read_table(path, table)
        field = rows.schema.field(name)
        at = rows.column_names.index(name)
        return parquet.encode(rows.set_column(at, field, pa.array(values).cast(field.type)))

    return part(change, table)


def many_rows(path):
    """A footer that claims 2**40 rows, in a field that Thrift's integers let grow in place."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8].replace(b"\x16\x02", b"\x16" + thrift.write(1 << 40))
    return data[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1"


def in_place_of(pattern, make, compact=True):
    def case(root):
        forge.log(root, METRICS, media("image", forge.blob(root, png(1)), format="png"))
        if compact:
            runstore.open(root).compact()
        (path,) = root.glob(pattern)
        path.unlink()
        make(path)

    return case


def endless(path):
    path.symlink_to("/dev/zero")


def false_frames(root):
    path, count = forge.log(root, METRICS), 100_000
    headers = (frames.MAGIC + struct.pack("<IIQ", 0, (count - n - 1) * 20, 9) for n in range(count))
    path.write_bytes(path.read_bytes() + b"".join(headers))


def huge_seq(root):
    path = forge.log(root)
    salt = run_files.RunFiles(path.parent, 1).salt(run_files.Log(0, 1))
    path.write_bytes(path.read_bytes() + frames.frame(salt, 2**64 - 1, forge.body(METRICS)))


def repeated_chunk(root):
    blobs = [forge.blob(root, bytes(1 << 20))] * 100
    forge.log(root, {"type": "saved", "path": "f", "bytes": 1, "blobs": blobs})


QUICK = {
    "a file above the target": saved("../../outside/victim"),
    "a zstd bomb": zstd_bomb,
    "a pipe as a log": in_place_of("runs/r/*.wal", os.mkfifo, compact=False),
}
CASES = {
    **QUICK,
    "a file at an absolute path": lambda root: saved(str(root.parent / "outside/victim"))(root),
    "a file with a name of Windows": saved("..\\..\\outside\\victim"),
    "a file in 1,500 folders": saved("a/" * 1500 + "f"),
    "a file longer than it says": repeated_chunk,
    "source above the target": source("../outside/victim"),
    "source through a link in the target": source("link/victim"),
    "source that is a git hook": source(".git/hooks/pre-commit"),
    "a key that is a path": logged(
        {**media("table", columns=[], rows=[]), "key": "../../../outside/x"},
        METRICS | {"keys": [1]},
    ),
    "a digest that is a path": logged(media("image", "../../../outside/victim")),
    "a deep config": logged({"type": "configured", "values": {"a": DEEP}}),
    "bytes in a config": logged({"type": "configured", "values": {"a": b"b", "c": {1: 2}}}),
    "a huge step": logged(METRICS | {"step": 2**64 - 1}),
    "a huge sequence number": huge_seq,
    "a time beyond the calendar": logged(
        METRICS | {"time": 2**63 - 1}, {"type": "ended", "status": "failed", "time": 2**63 - 1}
    ),
    "a huge rank": lambda root: (
        forge.log(root, b"?"),
        forge.log(root, METRICS, place=(2**31 - 1, 1)),
    ),
    "a huge attempt": lambda root: (
        forge.log(root, b"?"),
        forge.log(root, METRICS, place=(0, 2**40)),
    ),
    "a huge count of ranks": checkpoint(lambda _: None, ranks=2**62),
    "frames that each claim the whole log": false_frames,
    "a histogram of text": logged(media("histogram", edges="a", counts=[{}], non_finite="b")),
    "a ragged table": logged(media("table", columns=["a", "a", None], rows=[[1], 2])),
    "a PNG bomb": picture("image", png(13_000)),
    "a larger PNG bomb": picture("image", png(2**31 - 1)),
    "an animation bomb": picture("animation", msgspec.msgpack.encode([png(9000)] * 1000)),
    "a huge array": checkpoint(lambda z: array([1 << 41], [[z, 0, 16 << 20]] * (1 << 17))),
    "a huge extent": checkpoint(lambda z: array([1 << 40], [[z, 0, 1 << 40]])),
    "a huge shape": checkpoint(lambda z: array([2**62, 2**62], [[z, 0, 8]])),
    "an array of objects": checkpoint(lambda z: array([1], [[z, 0, 8]], "O")),
    "a deep state": checkpoint(lambda _: msgspec.Raw(b"\x92\xa5owned" * 100_000 + b"\xc0")),
    "code as the name of a tuple": checkpoint(lambda _: ["named", "a=open('x','w')", [], []]),
    "a part outside the folder": commit(
        lambda c: c["parts"][0].update(name="../../../outside/victim")
    ),
    "a commit with no log": commit(lambda c: c.update(cursors=[], control_events=[], parts=[])),
    "a commit with a huge rank": commit(lambda c: c["cursors"][0].update(rank=2**40)),
    "a commit with garbage for an event": commit(lambda c: c["steering"].append([0, 1, 9, b"?"])),
    "a commit with a huge count": commit(
        lambda c: c["parts"][0]["stats"][0].__setitem__(3, 2**64 - 1)
    ),
    "a part that is no Parquet": part(lambda _: b"PAR1 no PAR1"),
    "a part of another table": part(lambda path: next(path.parent.glob("*.events.*")).read_bytes()),
    "a Parquet bomb": part(many_rows, rows=1 << 40),
    "a part with a huge attempt": column("attempt", [2**31 - 1]),
    "a part with garbage for JSON": column("payload", ["{"], "values"),
    "a pipe as a commit": in_place_of("runs/r/*.commit", os.mkfifo),
    "a pipe as a part": in_place_of("runs/r/*.metrics.*", os.mkfifo),
    "a pipe as a blob": in_place_of("blobs/values/*/*", os.mkfifo),
    "an endless blob": in_place_of("blobs/values/*/*", endless),
    "an endless log": in_place_of("runs/r/*.wal", endless, compact=False),
}

HARMLESS = ("a time beyond the calendar", "a huge count of ranks")


def try_everything(root):
    """Returns all that was complained of, and by how much the process has grown."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def resume():
        with runstore.init(id="r", store=root, quiet=True, capture=False) as run:
            run.register(s={})
            run.restore()
            run.log({"x": 1}, 0)

    def read_the_other_run():
        for view in store.sql("show tables")["name"]:
            rows = store.sql(f"from {view}").filter(run_id="sound")
            assert len(rows) or view not in ("runs", "metrics", "events", "histograms"), view

    os.chdir(root.parent)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of the case before
    store, before, said = runstore.open(root), peak(), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        read_the_other_run()
        store.runs().rows()
        for call in (
            lambda: store.run("r").export("target/export"),
            lambda: store.run("r").export_source("target"),
            lambda: store.run("r").provenance(),
            lambda: store.run("r").results(),
            lambda: store.run("r").load("x", 0),
            lambda: store.run("r").checkpoint().load(),
            lambda: store.run("r").checkpoint().export("target/c.safetensors"),
            lambda: said.extend(problem.fault for problem in store.verify()),
            resume,
            store.compact,
            store.gc,
            lambda: store.verify(repair=True),
        ):
            try:
                call()
            except runstore.Error as error:
                said.extend([] if isinstance(error, KeyError) else [str(error)])
        assert store.metrics("x", "sound")["value"].to_list() == [1]
        store.delete("r")
        store.gc()
    return [*said, *(str(warning.message) for warning in caught)], peak() - before


@pytest.fixture(scope="module")
def confined():
    process = Remote()
    process(
        """
        import psutil, resource, tests.test_strangers as own
        import runstore.store, runstore.values.media.kinds
        limit = psutil.Process().memory_info().vms + own.HEADROOM
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
        """
    )
    yield process
    process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limit on memory")
@pytest.mark.parametrize(
    "case",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_a_forged_run_is_refused_and_harms_nothing_else(case, root, init, confined):
    with init(id="sound") as run:
        run.log({"x": 1, "h": runstore.Histogram([1]), "T": runstore.Table({"a": [1]})})
    for folder in ("outside", "target"):
        Path(folder).mkdir()
    Path("outside/victim").write_text("mine")
    Path("target/link").symlink_to("../outside")
    CASES[case](root)
    said, growth = confined("own.try_everything(root)", root=root)
    assert said or case in HARMLESS
    assert not [message for message in said if "MemoryError" in message]
    assert growth < MAX_GROWTH
    assert [(p.name, p.read_text()) for p in Path("outside").iterdir()] == [("victim", "mine")]
    assert sorted(os.listdir()) == ["outside", "store", "target"]
    assert not Path("target/.git").exists()
