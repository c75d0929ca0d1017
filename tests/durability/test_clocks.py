"""Wall clocks that jump, or that differ between hosts."""

import itertools
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from runstore import Keep
from runstore.storage import host, layout
from runstore.storage.log import lease
from tests.durability.promises import Found, Promised, check, resume, state_at, values_at
from tests.support import curve

YEAR = 365 * 86400


@pytest.fixture
def jump(monkeypatch):
    """Set this process's clock off by some seconds. The file system's stays right."""
    right, offset = time.time_ns, [0]

    def now():
        return right() + offset[0] * 10**9

    monkeypatch.setattr(time, "time_ns", now)
    monkeypatch.setattr(time, "time", lambda: now() / 1e9)
    monkeypatch.setattr("runstore.record.logging.logger.time_ns", now)
    return lambda seconds: offset.__setitem__(0, seconds)


def test_history_follows_the_log_and_not_the_clock(root, store, jump):
    offsets = itertools.cycle([YEAR, 0, -YEAR, -2 * YEAR, 3600])
    for until in (5, 9):
        jump(next(offsets))
        run, state, restored = resume(root, "r", keep=Keep())
        for step in range(restored + 1, until + 1):
            jump(next(offsets))
            state.update(state_at(step))
            run.log(values_at(step), step)
            if step % 2 == 0:
                run.checkpoint(step)
            assert store.run("r").status == "running"
            store.compact()
        run.finish()
        store.gc()
    check(Found.of(root, "r"), Promised(True, 9, 9, last=8, best=4, status="finished"))
    assert store.sql("select last_step from summary").item() == 9


def test_the_later_label_wins_though_the_clock_has_gone_back(init, store, jump):
    init(name="first").finish()
    jump(-3600)
    store.run("r").edit(name="second")
    assert store.runs()["name"].item() == "second"
    jump(-7200)
    init(name="third").finish()
    assert store.runs()["name"].item() == "third"


def test_a_host_whose_clock_is_ahead_takes_nothing_from_a_live_run(
    spawn, store, root, jump, monkeypatch
):
    writer, temp_file = spawn(id="r"), layout.temp_file_in(layout.run_folder(root, "r"))
    writer("run.log({'x': 0})")
    temp_file.touch()
    monkeypatch.setattr(host, "scope", lambda: "another host")
    jump(YEAR)
    store.compact()
    store.gc()
    with pytest.raises(RuntimeError, match="is being written"):
        store.delete("r")
    writer("run.log({'x': 1}); run.flush()")
    assert curve("x") == [(0, 0), (1, 1)]
    assert temp_file.exists()


class TestOnMacOS:
    """There a process's start is a time of day, and psutil moves it when the clock is set."""

    @pytest.fixture
    def writer(self, spawn, monkeypatch):
        writer = spawn()
        writer("""
            import os, types
            from runstore.storage import fs, host
            host.sys, host.scope = types.SimpleNamespace(platform="darwin"), host.name
            host.sync_file = fs.sync = os.fsync
            run = runstore.init(id="r", store=root, quiet=True, capture=False)
            run.log({"x": 0})
        """)
        monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
        monkeypatch.setattr(host, "scope", host.name)
        monkeypatch.setattr(host, "sync_file", os.fsync)
        monkeypatch.setattr("runstore.storage.fs.sync", os.fsync)
        monkeypatch.setattr(lease, "LEASE", YEAR)
        return writer

    def test_a_live_writer_stays_alive_when_the_clock_steps(self, writer, store, monkeypatch):
        with monkeypatch.context() as patch:
            real = psutil.Process.create_time
            patch.setattr(psutil.Process, "create_time", lambda process: real(process) + 1)
            assert store.run("r").status == "running"
            store.compact()
        writer("run.log({'x': 1}); run.flush()")
        assert curve("x") == [(0, 0), (1, 1)]

    def test_a_dead_one_is_known_at_once(self, writer, store):
        writer.kill()
        assert store.run("r").status == "crashed"
