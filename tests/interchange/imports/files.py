"""Event files and W&B logs, written byte by byte so that no other tool is needed."""

import io
import json
import struct
import zlib
from pathlib import Path

import google_crc32c
import pytest
from PIL import Image

SAMPLES = Path(__file__).parents[4] / "shared/samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample logs are not here")

T0 = 1_700_000_000


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def png(color="red"):
    Image.new("RGB", (3, 2), color).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def event(second, step, content):
    return field(1, float(T0 + second)) + (field(2, step) if step else b"") + content


def summary(tag, content, plugin=None):
    metadata = field(9, field(1, field(1, plugin))) if plugin else b""
    return field(5, field(1, field(1, tag) + content + metadata))


def scalar(second, step, value, tag="loss"):
    return event(second, step, summary(tag, b"\x15" + struct.pack("<f", value)))


def picture(second, step, color="red"):
    return event(second, step, summary("picture", field(4, field(4, png(color)))))


def purge(second, step):
    return event(second, step, field(7, field(1, 1)))


def event_file(folder, second, events, suffix=""):
    def masked(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def record(body):
        length = struct.pack("<Q", len(body))
        return length + masked(length) + body + masked(body)

    bodies = [event(second, 0, field(3, "brain.Event:2")), *events]
    name = f"events.out.tfevents.{T0 + second}.host{suffix}"
    return write(Path(folder) / name, b"".join(map(record, bodies)))


def items(number, values):
    pairs = (field(1, key) + field(16, json.dumps(value)) for key, value in values.items())
    return b"".join(field(number, pair) for pair in pairs)


def history(step, **values):
    """As versions before 0.18 have it: a dict is one item, and the step is another."""
    return field(2, items(1, {"_step": step, "_timestamp": T0 + step + 1, **values}))


def exited(code):
    return field(18, field(1, code))


def wandb_log(folder, records, *, id="abc", project="p", second=0, extra=b""):
    run = field(1, id) + field(3, project) + field(17, field(1, T0 + second)) + extra
    data = b":W&B\xe1\xbe\x00"
    for body in [field(17, run), *records]:
        first = True
        while first or body:
            if (room := 32768 - len(data) % 32768) < 7:
                data, room = data + bytes(room), 32768
            piece, body = body[: room - 7], body[room - 7 :]
            place = (2 if body else 1) if first else (3 if body else 4)
            checksum = zlib.crc32(bytes([place]) + piece)
            data += struct.pack("<IHB", checksum, len(piece), place) + piece
            first = False
    return write(Path(folder) / f"run-{id}.wandb", data)
