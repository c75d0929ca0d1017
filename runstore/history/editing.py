"""Adding an event, such as new labels, from outside a run: an attached attempt, written whole."""

import os
from pathlib import Path
from random import SystemRandom

from msgspec.structs import replace

from runstore import events
from runstore.errors import NotFoundError, storage_errors
from runstore.events import Described, Ended, Event, Started
from runstore.history.journal import EDITS
from runstore.history.liveness import this_process
from runstore.history.reader import RunReader
from runstore.storage import frames, fs
from runstore.storage.layout import Log
from runstore.storage.root import check_writable
from runstore.values.scalars import checked_text, checked_texts


def labels_of(name: object, group: object, notes: object, tags: object) -> Described:
    """Those that are None stay as they were."""

    def optional(value: object, what: str) -> str | None:
        return None if value is None else checked_text(value, what)

    return Described(
        events.now(),
        optional(name, "name"),
        optional(group, "group"),
        optional(notes, "notes"),
        None if tags is None else tuple(checked_texts(tags, "tags") or ()),
    )


def edit(root: Path, run_id: str, event: Event, generation: int | None = None) -> None:
    check_writable(root)
    reader, now = RunReader(root, run_id, generation, steering_only=True), event.time
    while run := reader.read():
        log = Log(0, SystemRandom().choice(EDITS))
        token, project = os.urandom(8).hex(), run.journal.project
        started = Started(now, run_id, project, token, this_process(), attached=True)
        event = replace(event, time=run.journal.after_labels(now))
        whole: list[Event] = [started, event, Ended(now, "finished", 0)]
        salt, path = run.files.salt(log), run.files.segment(log, 0)
        data = [frames.frame_twice(salt, seq, events.encode(e)) for seq, e in enumerate(whole)]
        with storage_errors(f"write {path}"):
            try:
                fs.publish(path, data, exclusive=True)
            except FileExistsError:
                continue
            # The name is also free once compaction has archived an attempt of that number.
            after = reader.read()
            if (
                after
                and after.files == run.files
                and after.journal.attempts[log].started == started
            ):
                return
            fs.remove(path)
    raise NotFoundError(f"there is no run {run_id!r} in {root}")
