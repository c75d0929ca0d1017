"""Collectors that share a reference index, and writers, which take turns at every file operation.

A turn may last long or never come again, and a listing may miss what comes or goes during it.
"""

import itertools
import os
import random
import threading
from contextlib import suppress

import pytest

from runstore.history.maintenance import reference_index
from runstore.history.maintenance.reachability import Needs, prefixes_of
from runstore.history.maintenance.reference_index import IndexFolder, ReferenceIndex
from runstore.storage import layout

RUNS = ("a", "b", "c")


class Killed(BaseException):
    pass


class Machine:
    """Runs threads one at a time, in an order that the seed decides."""

    def __init__(self, seed):
        self.draw, self._turns, self.errors = random.Random(seed), {}, []

    def run(self, jobs):
        threads = [threading.Thread(target=self._main, args=[job]) for job in jobs]
        self._turns = {thread: threading.Semaphore(0) for thread in threads}
        self._asleep = set()
        for thread in threads:
            thread.start()
        self._hand_over()
        for thread in threads:
            thread.join()

    def pause(self):
        me, chance = threading.current_thread(), self.draw.random()
        if chance < 0.002:
            raise Killed
        if chance < 0.05:
            self._asleep.add(me)
        if chance < 0.3:
            self._hand_over()
            self._turns[me].acquire()

    def _hand_over(self):
        if self.draw.random() < 0.05 or self._asleep >= self._turns.keys():
            self._asleep.clear()
        if awake := [thread for thread in self._turns if thread not in self._asleep]:
            self._turns[self.draw.choice(awake)].release()

    def _main(self, job):
        self._turns[threading.current_thread()].acquire()
        try:
            with suppress(Killed):
                job()
        except Exception as error:
            self.errors.append(error)
        del self._turns[threading.current_thread()]
        self._hand_over()


class Store(IndexFolder):
    """The index's folder and the runs, in memory. No run ever drops a blob."""

    def __init__(self, machine):
        self._pause, self._draw = machine.pause, machine.draw
        self.files, self._has_folder = {}, False
        self.needs, self._pins = {run_id: set() for run_id in RUNS}, dict.fromkeys(RUNS, 0)
        self.looks = 0

    def names(self):
        self._pause()
        before = set(self.files)
        self._pause()
        changed = sorted(before ^ self.files.keys())
        return before & self.files.keys() | {n for n in changed if self._draw.random() < 0.3}

    def read(self, name):
        self._pause()
        return self.files.get(name)

    def write(self, name, data):
        self._pause()
        self.files[name] = data

    def remove(self, names):
        for name in sorted(names):
            self._pause()
            self.files.pop(name, None)

    def create(self):
        self._has_folder = True

    def run_ids(self):
        return list(RUNS)

    def version_of_runs(self):
        return None

    def refresh(self, run_ids):
        pass

    def of_run(self, run_id):
        self._pause()
        needs, is_pinning = self.needs[run_id], bool(self._pins[run_id])
        return Needs(prefixes_of(needs), is_pinning, has_files=bool(needs) or is_pinning)

    def of_store_log(self):
        return prefixes_of([])

    def save(self):
        for _ in range(8):
            self._pins[run_id := self._draw.choice(RUNS)] += 1
            self._pause()
            if self._has_folder:
                self.write(layout.new_change_flag(run_id), b"")
            self._pause()
            self.needs[run_id].add(self._draw.randbytes(32).hex())
            self._pause()
            self._pins[run_id] -= 1
            for _ in range(self._draw.randrange(20)):
                self._pause()
            if self._draw.random() < 0.02:
                self.files.clear()

    def collect(self):
        index = ReferenceIndex(self, self)
        for _ in range(8):
            needed = set().union(*self.needs.values())
            assert index.among(needed | {"0" * 64}) == needed
            self.looks += 1
            if self._draw.random() < 0.2:
                index = ReferenceIndex(self, self)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)])
def test_no_collector_misses_a_blob_that_was_needed_when_it_began(
    seeds, all_stores_large, monkeypatch
):
    numbers, looks = itertools.count(), 0
    monkeypatch.setattr(os, "urandom", lambda size: next(numbers).to_bytes(size, "big"))
    for seed in seeds:
        monkeypatch.setattr(reference_index, "STALE_RUNS", 1 + seed % 2)
        store = Store(machine := Machine(seed))
        machine.run([store.save] * 2 + [store.collect] * 3)
        assert not machine.errors, f"with the seed {seed}"
        looks += store.looks
    assert looks > 10 * len(seeds)
