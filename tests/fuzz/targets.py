"""Each decoder as a function of bytes, which raises only if the decoder has a fault.

Inputs get their checksums from the target, or else nearly none would reach the decoder.
"""

import collections
import datetime
import decimal
import fractions
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image

import runstore
from runstore import events
from runstore.history.format import segments
from runstore.history.format.commit import Cursor
from runstore.history.integrity import salvage
from runstore.history.maintenance import compaction
from runstore.history.state.reader import RunReader
from runstore.query.cache import summary_views
from runstore.storage import blobs
from runstore.storage import root as roots
from runstore.storage.blobs import Blobs
from runstore.storage.log import frames
from runstore.storage.pins import BlobWriter
from runstore.values.media import kinds
from runstore.values.state import chunking, tree
from runstore.values.state.manifest import Manifest
from tests.fuzz import forge

_STATE = {
    "arrays": [np.arange(6.0).reshape(2, 3), np.zeros(2, "i2,f4"), np.float32(1)],
    "atoms": (2**70, b"b", 1j, range(3), fractions.Fraction(1, 3), decimal.Decimal("1.5")),
    "times": {datetime.date(2020, 1, 2), datetime.timedelta(1), Path("p")},
    "named": collections.namedtuple("Pair", "a b")(collections.deque([1], 2), None),
    "counts": collections.defaultdict(list, {1: [True, 0.5]}),
}


class Targets:
    """It makes a small store of every kind of event and value, from which the seeds are taken."""

    NAMES = ("segment", "event", "commit", "part", "blob", "manifest", "value")

    def __init__(self, folder):
        self._root, self._scratch = folder / "store", folder / "scratch"
        options = {"store": self._root, "config": {"a": {"b": [1]}}, "maximize": "x", "tags": ["t"]}
        with runstore.init(id="r", quiet=True, capture=False, **options) as run:
            picture, points = PIL.Image.new("L", (2, 2)), np.eye(3)
            for step in range(3):
                run.log({"x": step, "y": 0.5, "t": "text"}, step)
            run.checkpoint(1, name="n")
            run.log({"i": picture, "clip": [picture], "h": runstore.Histogram([1, 2], 2)})
            run.log({"m": runstore.Mesh(points, [[0, 1, 2]]), "p": runstore.PointCloud(points)})
            run.log({"s": runstore.Audio([0.5], 8), "a": points, "T": runstore.Table({"c": [1]})})
            run.log({"A": np.zeros(1000)})
            run.restore()
            run.rewind(0, ["y"])
            run.save(_notes(folder))
            run.flush()
            self._log = RunReader(self._root, "r").read()
            segment = next(self._root.glob("runs/r/*.wal")).read_bytes()
        self._salt = self._log.files.salt(next(iter(self._log.cursors)))
        self._bodies = {seq: body for _, _, seq, body in frames.scan(self._salt, segment)}
        self._run = RunReader(self._root, "r").read()
        self._state = Blobs(self._root, "state")
        blob_writer = BlobWriter(self._state, folder / "pin")
        manifest = chunking.TreeWriter().save(blob_writer, {"s": tree.encode("s", _STATE)}).digest
        part = self._run.records.path_of(self._run.records.parts("metrics")[0]).read_bytes()
        self._rows = salvage.valid_rows(part, "metrics", "r")[0].to_pylist()
        (commit,) = self._root.glob("runs/r/*.commit")
        content = bytes(range(8)) * 100
        self.seeds = {
            "segment": [segment.replace(bytes(4096), b"")],
            "event": list(self._bodies.values()),
            "commit": [next(frames.scan(0, commit.read_bytes()))[3]],
            "part": [part],
            "blob": [
                b"".join(map(bytes, blobs.encode(content, compress, width)[1]))
                for compress, width in ((False, None), (True, None), (False, 4))
            ],
            "manifest": [bytes(self._state.get(manifest))],
            "value": [b for b in self._bodies.values() if events.decode_head(b).type == "media"],
        }

    def segment(self, data):
        """Whatever the bytes, no event comes back that was not written, and none twice."""
        options = {"salt": self._salt, "until": None, "growing": False}
        batch, cursor = segments.read_batch("s", data, Cursor(0, 1), **options)
        entries = [*batch.control_events, *(entry for entry, _ in batch.keyed)]
        assert all(self._bodies[entry.seq] == entry.body for entry in entries)
        seqs = [*batch.calls[::4], *(entry.seq for entry in entries)]
        assert len(set(seqs)) == len(seqs)
        assert batch.damage or len(seqs) == cursor.seq

    def event(self, data):
        """An event that makes no sense costs only itself: the run reads, and compacts."""
        root, bodies = self._afresh(), list(self._bodies.values())
        forge.log(root, *bodies[1:], data, bodies[3])
        try:
            run = RunReader(root, "r").read()
        except runstore.Error as error:
            if "must have that name" in str(error):
                return
            raise
        before = summary_views.tables_of(run)
        compaction.compact(root, "r")
        assert repr(summary_views.tables_of(RunReader(root, "r").read())) == repr(before)

    def commit(self, data):
        root = self._afresh()
        shutil.copytree(self._root / "runs", root / "runs")
        next(root.glob("runs/r/*.commit")).write_bytes(frames.frame(0, 1, data))
        store = runstore.open(root)
        for call in (
            lambda: store.run("r").status,
            lambda: store.run("r").results("best"),
            lambda: store.run("r").load("x", 1),
            lambda: store.run("r").checkpoint("best"),
            store.verify,
        ):
            with suppress(runstore.Error):
                call()

    def part(self, data):
        """Whatever the bytes, no row comes back that was not written."""
        with suppress(runstore.Error):
            rows, _ = salvage.valid_rows(data, "metrics", "r")
            assert all(row in self._rows for row in rows.to_pylist())

    def blob(self, data):
        if decoded := blobs.decode(data, limit=1 << 20):
            content, digest = decoded
            assert len(content) == int.from_bytes(data[4:12], "little")
            assert digest == blobs.digest_of(content)

    def manifest(self, data):
        digest = forge.blob(self._root, data, "state")
        with suppress(runstore.Error):
            manifest = Manifest(self._state, digest)
            for name in manifest.names:
                manifest.load(name)
        if data not in self.seeds["manifest"]:
            self._state.path(digest).unlink()

    def value(self, data):
        if isinstance(event := segments._head_of(data) and events.decode(data), events.Media):
            for call in (kinds.value_of, lambda *both: kinds.file_of(*both, None)):
                with suppress(runstore.Error):
                    call(event, self._run.blobs)

    def _afresh(self):
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        (self._scratch / "runstore.json").write_bytes(roots.marker())
        return self._scratch


def _notes(folder):
    (folder / "notes").write_text("notes")
    return folder / "notes"
