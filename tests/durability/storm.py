"""Kill writers, compaction and gc again and again beside a reader, and check that nothing is lost.

`make storm` runs it with 1,000 kills.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import runstore
from runstore.history.format import commit
from runstore.history.state.reader import RunReader
from runstore.storage import fs, layout, root, run_files
from tests.durability import roles
from tests.durability.promises import Found, check, check_index
from tests.durability.roles import Receipts
from tests.support import Remote

WRITERS = ("a", "b")  # each names a series of runs
FUSES = {"a": 400, "b": 400, "compaction": 40, "gc": 30}  # changes to the store, at most
LIFETIME = 1.0  # seconds at most, for a process that is killed from outside

# What each new process would otherwise spend most of its life importing.
_LAZY = [
    "PIL.PngImagePlugin",
    "runstore.history.maintenance.inheritance",
    "runstore.history.checkpoints.loading",
    "runstore.history.maintenance.upkeep",
    "runstore.storage.planes",
    "zstandard",
]


class Storm:
    def __init__(self, folder, seed):
        self.root, self.counts = folder / "store", Counter()
        self._rng, self._current = random.Random(seed), folder / "current"
        self._numbers = dict.fromkeys(WRITERS, 0)  # of the run that each writer is at
        self._victims = {}  # by role: the process, and when it is to be killed
        root.create(self.root)
        roles.receipts_of(self.root, "any").parent.mkdir()
        self._store = runstore.open(self.root)

    def rage(self, kills, seconds):
        deadline, reader = time.monotonic() + seconds, Remote()
        try:
            self._announce()
            reader("from tests.durability import roles")
            reader.start("roles.read(root, current)", root=self.root, current=self._current)
            while self.counts["kills"] < kills and not reader.is_done():
                assert time.monotonic() < deadline, f"out of time after {self.counts}"
                for role in FUSES:
                    if role not in self._victims:
                        self._start(role)
                    process, until = self._victims[role]
                    is_due = process.is_done() or time.monotonic() > until
                    if is_due and self.counts["kills"] < kills:
                        self._kill(role)
                time.sleep(0.005)
            self._current.unlink()
            self.counts["checks by the reader"] = reader.result()
        finally:
            for process in [reader, *(process for process, _ in self._victims.values())]:
                process.kill()

    def calm(self):
        """Finish the runs, and check that all that the kills have left gets cleaned up."""
        check_index(self.root)
        for series in WRITERS:
            self._check_writer(series)
            roles.train(self.root, series, self._numbers[series])
        self.counts["files left by kills, and cleaned up"] = len(self._leftovers())
        with patch.object(commit, "GRACE", 0), patch.object(fs, "ABANDONED", 0):  # an hour later
            self._store.compact()
            self._store.gc()
        assert not self._leftovers(), self._leftovers()
        for run_id in self._store.runs()["run_id"]:
            self._retire(run_id)
        self._store.gc()
        assert [path for path in self._files() if path.suffix != ".fate"] == []

    def _start(self, role):
        process, fused = Remote(), self._rng.random() < 0.5
        self._victims[role] = process, 0
        fuse = self._rng.randint(1, FUSES[role]) if fused else None
        process("from tests.durability import roles; roles.prepare(fuse)", fuse=fuse)
        call = {"compaction": "compact(root)", "gc": "collect(root)"}.get(role)
        call = call or f"write(root, {role!r}, {self._numbers[role]})"
        process.start(f"roles.{call}", root=self.root)
        lifetime = 3 * LIFETIME if fused else self._rng.uniform(0, LIFETIME)
        self._victims[role] = process, time.monotonic() + lifetime

    def _kill(self, role):
        process, _ = self._victims[role]
        if process.is_done():
            with suppress(EOFError):
                process.result()  # raises what it has failed of, unless it was its fuse
            self.counts["kills just before a change to the store"] += 1
        self._victims.pop(role)[0].kill()
        self.counts.update(["kills", f"kills of {'writers' if role in WRITERS else role}"])
        if role in WRITERS:
            self._check_writer(role)

    def _check_writer(self, series):
        while True:
            number = self._numbers[series]
            promised = Receipts.of(self.root, f"{series}-{number}").promised
            check(Found.of(self.root, f"{series}-{number}"), promised)
            if not promised.status:
                return self._announce()
            self._numbers[series] += 1
            if number:
                self._retire(f"{series}-{number - 1}")

    def _retire(self, run_id):
        """Check the whole of a finished run, what is superseded included, and delete it."""
        receipts = Receipts.of(self.root, run_id)
        check(Found.of(self.root, run_id), receipts.promised)
        query = "select attempt, step from events where run_id = ? and type = 'metrics'"
        stored = self._store.sql(query, [run_id]).rows()
        assert len(stored) == len(set(stored))
        assert receipts.logged <= set(stored)
        self.counts["runs"] += 1
        self.counts["log() calls found once each"] += len(receipts.logged)
        self.counts["checkpoint() calls"] += receipts.checkpoints
        self._store.delete(run_id)

    def _announce(self):
        temp_file = self._current.with_suffix(".draft")
        temp_file.write_text(" ".join(f"{series}-{n}" for series, n in self._numbers.items()))
        temp_file.replace(self._current)

    def _files(self):
        folders = (self.root / layout.RUNS, self.root / layout.BLOBS)
        files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
        # The format's flag stays, and so does one index.
        lasting = {layout.format_flag(self.root, 2)}
        for suffix in ("index", "valid"):
            lasting.update(sorted(layout.references(self.root).glob(f"*.{suffix}"))[:1])
        return [path for path in files if path not in lasting]

    def _leftovers(self):
        wanted = set()
        for run_id in layout.run_ids(self.root):
            folder = layout.run_folder(self.root, run_id)
            wanted.update(
                run_files.pointer(folder, n) for n in run_files.Contents.of(folder).pointers[-1:]
            )
            if run := RunReader(self.root, run_id).read():
                wanted.add(run.files.commit(run.commit.number))
                wanted.update(folder / part.name for part in run.commit.parts)
        return [p for p in self._files() if p not in wanted and not layout.is_digest(p.name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=30, help="after which it fails")
    arguments, started = parser.parse_args(), time.monotonic()
    warnings.simplefilter("error", runstore.RunstoreWarning)
    multiprocessing.set_forkserver_preload(["tests.durability.roles", "tests.support", *_LAZY])
    with tempfile.TemporaryDirectory(prefix="runstore-") as folder:
        storm = Storm(Path(folder), arguments.seed)
        storm.rage(arguments.kills, 60 * arguments.minutes)
        storm.calm()
    for what, count in sorted(storm.counts.items()):
        print(f"{count:>7,} {what}")
    print(f"Nothing was lost, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
