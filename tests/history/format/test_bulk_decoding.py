"""Whatever the log holds, reading it in bulk gives what reading it frame by frame gives."""

import random
import struct

import pytest

from runstore import events
from runstore.history.format import bulk_decoding, rows, segments
from runstore.history.format.commit import Cursor
from runstore.storage.log import frames

SHAPES = [("a",), ("b",), ("a", "b"), ("ab", "c"), tuple(f"k{n}" for n in range(40))]
LIKE_A_FRAME = frames.MAGIC * 2


def log_of(draw):
    pieces, step = [], draw.choice([0, 200, 65_400, 2**32 - 300, -150])
    shapes = draw.sample(SHAPES, draw.randint(1, 3))
    for seq in range(600):
        keys, step = draw.choice(shapes), step + draw.randint(0, 1)
        values = b"".join(
            LIKE_A_FRAME if draw.random() < 0.002 else struct.pack("<d", draw.random())
            for _ in keys
        )
        event = events.Metrics(1_800_000_000_000_000 + seq, step, keys, values)
        if draw.random() < 0.03:
            event = events.Text(seq, step, "note", "text")
        piece = frames.frame(7, seq, events.encode(event))
        copies = draw.choices([1, 0, 2], [300, 1, 1])[0]
        pieces.append(piece * copies)
    data = bytearray(b"".join(pieces))
    for _ in range(draw.choice([0, 0, 5])):
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    return bytes(data[: len(data) - draw.choice([0, 1, 30])])


def read(data, until):
    batch, cursor = segments.read_batch("n", data, Cursor(0, 1), salt=7, until=until, growing=False)
    records = rows.from_batches([batch], "metrics")
    columns = [[records.keys[code] for code in records.key], records.value.tobytes()]
    columns += [getattr(records, name).tolist() for name in ("seq", "time", "step")]
    return columns, batch.keyed, batch.damage, batch.reach, cursor


@pytest.mark.parametrize("seed", range(40))
def test_both_ways_agree(seed, monkeypatch):
    draw = random.Random(seed)
    data, until = log_of(draw), draw.choice([None, 450])
    monkeypatch.setattr(segments, "BULK_BYTES", len(data) + 1)
    expected = read(data, until)
    monkeypatch.setattr(segments, "BULK_BYTES", 0)
    assert read(data, until) == expected


def test_what_log_writes_is_read_in_bulk(run, root):
    for step in range(1000, 1100):
        run.log({"a": 1, "b": 2}, step)
    data, salt = (root / "runs/r/g1-r0-a1-s0.wal").read_bytes(), run._recorder._writer._salt
    (frame_run,) = bulk_decoding.find(data, salt, lambda body: (0, 2)).values()
    assert frame_run.calls[:, 2].tolist() == list(range(1000, 1100))
