import os
import signal
import time

import pytest

import runstore
from runstore.storage import fs
from runstore.storage.log import lease
from tests.support import HANG, curve, python, wait_until


def test_labels_stay_unless_they_are_given_again(init, store):
    init(project="p", name="first", tags=["a", "b"], group="g", notes="n").finish()
    run = init(project="p", tags="c")
    assert (run.id, run.name, run.resumed) == ("r", "first", True)
    found = store.sql("select project, name, tags, run_group, notes, attempts from runs")
    assert found.rows() == [("p", "first", ["c"], "g", "n", 2)]


def test_an_id_of_digits_stays_text(init, maybe_compact):
    init(id="001234567").log({"x": 1})
    store = maybe_compact()
    assert store.metrics()["run_id"].to_list() == store.runs()["run_id"].to_list() == ["001234567"]


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        *(
            ({"id": i}, ValueError, "invalid run id")
            for i in ("", "..", "a/b", "é", "a\n", "x" * 129)
        ),
        ({"id": 7}, TypeError, "a run id is text"),
        ({"resume": True}, ValueError, "resume must be one of"),
        ({"resume": "must", "id": None}, ValueError, "needs the id"),
        ({"maximize": "a", "minimize": "b"}, ValueError, "not both"),
        ({"maximize": True}, TypeError, "maximize must be text"),
        ({"project": {"lr": 1}}, TypeError, "project must be text"),
        ({"tags": [1]}, TypeError, "each of tags"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank < world_size"),
        ({"rank": 1, "id": None}, ValueError, "needs the run's id"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(init, root, arguments, kind, cause):
    with pytest.raises(kind, match=cause) as raised:
        init(**arguments)
    assert isinstance(raised.value, runstore.Error)
    assert not list(root.iterdir())


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"resume": "never"}, FileExistsError, "exists"),
        ({"resume": "must", "id": "run2"}, KeyError, "no run 'run2'.*did you mean 'run1'"),
        ({"resume": "attach", "id": "other"}, KeyError, "no run 'other'"),
        ({"project": "other"}, ValueError, "belongs to project 'default'"),
        ({"project": "other", "resume": "overwrite"}, ValueError, "belongs to project"),
    ],
)
def test_a_refused_opening_leaves_the_store_as_it_was(init, root, arguments, kind, cause):
    init(id="run1").finish()
    before = sorted(root.rglob("*"))
    with pytest.raises(kind, match=cause):
        init(**{"id": "run1", **arguments})
    assert sorted(root.rglob("*")) == before


def test_overwriting_starts_empty_and_keeps_the_old_files(init, store, root):
    with init(config={"old": 1}) as run:
        run.log({"x": 1})
        run.checkpoint()
    old = set(root.glob("runs/r/*"))
    assert len(store.metrics()) == 1
    with init(resume="overwrite") as run:
        assert (run.resumed, run.config, run.last("x"), run.restore()) == (False, {}, None, 0)
    assert store.metrics().is_empty()
    assert store.runs()["attempts"].to_list() == [1]
    assert old < set(root.glob("runs/r/*"))


@pytest.mark.slow
def test_the_environments_id_serves_the_first_run_only(monkeypatch):
    monkeypatch.setenv("RUNSTORE_RUN_ID", "job-7")
    result = python("import runstore; print(runstore.init().id, runstore.init(quiet=True).id)")
    first, second = result.stdout.split()
    assert first == "job-7" != second
    assert result.stderr.startswith("runstore: recording run job-7 in ")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("resume", ["allow", "overwrite"])
def test_a_live_writer_blocks_a_second_and_a_dead_one_does_not(spawn, init, resume):
    first = spawn(id="r")
    with pytest.raises(RuntimeError, match=f"being written by process {first.pid}"):
        init(resume=resume)
    first.kill()
    init(resume=resume).log({"x": 1})
    assert curve("x") == [(0, 1)]


def test_opening_twice_in_one_process_says_so(run, init):
    with pytest.raises(RuntimeError, match="open in this process"):
        init()


def test_overwriting_is_refused_while_an_evaluator_is_writing(spawn, init):
    init().finish()
    evaluator = spawn(id="r", resume="attach")
    with pytest.raises(RuntimeError, match=f"process {evaluator.pid}"):
        init(resume="overwrite")


@pytest.mark.parametrize("world_size", [2, None])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_that_overwrite_one_after_the_other_make_one_run(init, store, world_size, order):
    for job in range(2):
        for rank in order:
            with init(rank=rank, world_size=world_size, resume="overwrite") as run:
                run.log({"job": job})
    assert store.metrics().select("rank", "value").rows() == [(0, 1), (1, 1)]


@pytest.mark.slow
def test_a_script_that_replaces_itself_reopens_its_run(store):
    result = python("""
        import os, sys, runstore
        runstore.init(id="r").log({"x": 0})
        again = "import runstore; runstore.init(id='r').log({'x': 1})"
        os.execv(sys.executable, [sys.executable, "-c", again])
    """)
    assert curve("x") == [(0, 0), (1, 1)], result.stderr
    assert store.sql("select status from attempts").rows() == [("crashed",), ("finished",)]


def at_once(processes, source, root):
    instant = time.time() + 0.3
    for rank, process in enumerate(processes):
        wait = f"import time; time.sleep(max(0, {instant} - time.time()))"
        process.start(f"{wait}\n{source}", rank=rank, path=root)


def test_of_several_that_open_one_id_at_once_exactly_one_wins(spawn, store, root):
    processes = [spawn() for _ in range(4)]
    at_once(processes, "run = runstore.init(id='r', store=path)", root)
    refusals = []
    for process in processes:
        try:
            process.result()
        except RuntimeError as error:
            refusals.append("being written by" in str(error))
    assert refusals == [True] * 3
    assert store.runs()["attempts"].to_list() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("resume", ["allow", "never", "overwrite"])
def test_four_ranks_that_start_at_once_make_one_store_and_one_run(spawn, root, resume):
    processes, path = [spawn() for _ in range(4)], root / "new" / "store"
    opening = f"run = runstore.init(id='r', store=path, rank=rank, world_size=4, resume={resume!r})"
    for source in (opening, "run.log({'x': rank}); run.finish()"):
        at_once(processes, source, path)
        for process in processes:
            process.result()
    store = runstore.open(path)
    assert store.runs().select("status", "attempts").rows() == [("finished", 1)]
    assert store.metrics().select("rank", "value").rows() == [(n, n) for n in range(4)]
    assert not list(path.rglob("*.wal"))


class TestFromAnotherHost:
    @pytest.fixture
    def silent(self, spawn, monkeypatch):
        """A writer whose heart does not beat."""
        monkeypatch.setattr(lease, "LEASE", 0.2)
        process = spawn()
        process("""
            from runstore.storage.log import lease
            from runstore.storage.log import background_sync
            from runstore.storage import host
            from runstore.storage.log import wal
            host.name = host.scope = lambda: "elsewhere"
            lease.HEARTBEAT, background_sync.SYNC_INTERVAL = 1e9, 0.05
            run = runstore.init(id="r", store=root, quiet=True, capture=False)
            run.log({"x": 0})
        """)
        return process

    @pytest.fixture
    def far(self, silent, monkeypatch):
        monkeypatch.setattr(lease, "LEASE", HANG)
        monkeypatch.setattr(lease, "HEARTBEAT", 0.05)
        silent("lease.HEARTBEAT = 0.05")
        return silent

    def test_a_beating_writer_is_running_and_is_not_displaced(self, far, init, store):
        with pytest.raises(RuntimeError, match="on elsewhere"):
            init()
        assert store.run("r").status == "running"

    def test_an_opener_whose_clock_is_ahead_does_not_displace_it(self, far, init, monkeypatch):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + 3600)
        with pytest.raises(RuntimeError, match="on elsewhere"):
            init()

    def test_one_late_write_is_no_heartbeat(self, silent, init, monkeypatch):
        """An NFS client writes back what a stopped process had written."""
        times = iter([0.0])
        monkeypatch.setattr(fs, "modified_at", lambda path: next(times, 1.0))
        assert init().resumed

    def test_what_it_saves_just_before_the_fence_is_up_counts(self, silent, init, monkeypatch):
        def publish(path, *arguments, real=fs.publish, **options):
            if path.suffix == ".fenced":
                silent("run.checkpoint(5)")
            real(path, *arguments, **options)

        monkeypatch.setattr(fs, "publish", publish)
        assert init().restore() == 5

    def test_a_dead_writer_shows_as_crashed_once_its_heartbeat_lapses(
        self, far, store, monkeypatch
    ):
        far.kill()
        assert store.run("r").status == "running"
        monkeypatch.setattr(lease, "LEASE", 0.2)
        wait_until(lambda: store.run("r").status == "crashed")

    def test_a_suspended_writer_loses_nothing_to_a_compaction(self, far, store, monkeypatch):
        os.kill(far.pid, signal.SIGSTOP)
        monkeypatch.setattr(lease, "LEASE", 0.2)
        wait_until(lambda: store.run("r").status == "crashed")
        store.compact()
        os.kill(far.pid, signal.SIGCONT)
        far("run.log({'x': 1}); run.finish()")
        assert (curve("x"), store.run("r").status) == ([(0, 0), (1, 1)], "finished")

    def test_a_requeued_job_waits_out_the_lease_and_fences_the_old_attempt(
        self, silent, init, store
    ):
        # Cut off from the file system's news, as a node that is about to wake.
        silent("real = lease.Lease.check_fence")
        silent("lease.Lease.check_fence = lambda self: None")
        run = init()
        silent("run.log({'x': 666}, step=5); run.checkpoint(5)")
        run.log({"x": 1})
        assert curve("x") == [(0, 0), (1, 1)]
        assert store.sql("from checkpoints").is_empty()
        assert len(store.sql("from events where type = 'metrics'")) == 3
        silent("lease.Lease.check_fence = real")
        with pytest.raises(RuntimeError, match="taken over"):
            silent("run.flush()")
        run.finish()
        assert curve("x") == [(0, 0), (1, 1)]
