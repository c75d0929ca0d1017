"""Writing what no version of runstore would, with checksums that hold."""

import msgspec

from runstore import events
from runstore.history.format import commit as commits
from runstore.storage import blobs, layout
from runstore.storage.log import frames
from runstore.storage.run_files import Log, RunFiles

PROCESS = {"host": "h", "scope": "s", "pid": 1, "birth": 1}
STARTED = {"type": "started", "run_id": "r", "project": "default", "token": "t", "process": PROCESS}
ENDED = {"type": "ended", "status": "finished"}


def body(event):
    return event if isinstance(event, bytes) else events.encode({"time": 1, **event})


def log(root, *middle, place=(0, 1), started=STARTED):
    """A whole attempt of run r, around events that are dicts or bodies."""
    files = RunFiles(layout.run_folder(root, "r"), 1)
    files.folder.mkdir(parents=True, exist_ok=True)
    salt, path = files.salt(Log(*place)), files.segment(Log(*place), 0)
    whole = enumerate(map(body, [started, *middle, ENDED]))
    path.write_bytes(b"".join(frames.frame(salt, seq, data) for seq, data in whole))
    return path


def blob(root, content, area="values", stored=None):
    path = layout.blob(root, area, digest := blobs.digest_of(content))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(stored or b"".join(blobs.encode(content, True, None)[1]))
    return digest


def commit(root, change):
    """Let `change` edit the commit of run r, as plain data."""
    (path,) = root.glob("runs/r/*.commit")
    plain = commits.read_twice(path, dict)
    number = plain["number"]
    change(plain)
    path.write_bytes(frames.frame_twice(0, number, msgspec.msgpack.encode(plain)))
