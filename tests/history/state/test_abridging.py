"""A commit leaves out the control events that are spent, and no answer changes."""

import random

import pytest
from msgspec.structs import replace

import runstore
from runstore import events
from runstore.events import Ended
from runstore.history.format import commit
from runstore.history.format.commit import Commit, Cursor
from runstore.history.maintenance import editing
from runstore.history.maintenance.compaction import compact
from runstore.history.state import abridging
from runstore.history.state.assembly import Assembly
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.reader import RunReader
from runstore.storage.root import format_of
from runstore.storage.run_files import Log
from tests.history.state.histories import History, answers
from tests.support import weights


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(abridging, "MAX_OVERWRITTEN", 5)
    monkeypatch.setattr(abridging, "MAX_SHARDS", 3)


def types_in_commit(root):
    (path,) = root.glob("runs/*/*.commit")
    return [events.decode_head(e.body).type for e in commit.read(path).control_events]


def without_dropped_shards(answered):
    whole = [(shards[: 1 if rest[-1] else None], *rest) for shards, *rest in answered["whole"]]
    return answered | {"whole": whole}


def test_an_abridged_history_goes_on_as_the_full_one_does(eager):
    left_out = lone = 0
    for seed in range(20):
        history = History(random.Random(seed), disorder=0.03)
        metadata, archived = RunMetadata({}), Commit()
        for turn in range(60):
            metadata = metadata.extended(history.logs, history.go_on())
            if abridging.is_undercut(metadata, archived):
                metadata = RunMetadata.of(history.logs, history.entries)
            if turn % 10 == 9:
                full = RunMetadata.of(history.logs, history.entries)
                expected, actual = (answers(each, Assembly(each)) for each in (full, metadata))
                assert without_dropped_shards(actual) == without_dropped_shards(expected), seed
                entries, abridged = abridging.for_commit(Assembly(metadata))
                metadata = RunMetadata.of(history.logs, entries, metadata, abridged)
                cursors = (Cursor(*log, seq=seq) for log, seq in history.logs.items())
                archived = Commit(cursors=tuple(cursors))
        left_out += len(history.entries) - len(entries)
        lone += len(metadata.lone_leaders)
    assert left_out > 500
    assert lone > 30


@pytest.mark.parametrize(("updates", "in_commit", "version"), [(3, (3, 3), 1), (40, (2, 1), 2)])
def test_only_a_run_with_many_updates_is_abridged(
    eager, init, store, root, updates, in_commit, version
):
    with init() as run:
        for epoch in range(updates):
            run.config["epoch"] = epoch
            run.edit(notes=f"at {epoch}")
    counts = tuple(map(types_in_commit(root).count, ["configured", "described"]))
    assert (counts, format_of(root)) == (in_commit, version)
    assert store.run(run.id).config == init().config == {"epoch": updates - 1}
    logged = store.sql("select count(*) from events where type = 'configured'").item()
    assert logged == updates


def test_dropped_shards_leave_the_commit_and_a_dropped_best_keeps_its_results(
    eager, init, store, root
):
    keep, states = runstore.Keep(last=1, best=0), [{}, {}]
    runs = [init(rank=rank, world_size=2, maximize="acc", keep=keep) for rank in (0, 1)]
    for step in range(1, 7):
        runs[0].log({"acc": -abs(step - 2)}, step=step)
        for rank in (1, 0):
            runs[rank].register(state=states[rank])
            states[rank]["w"] = weights([step, rank])
            runs[rank].log({"went_on": 1}, step=step)
            runs[rank].log({f"own/{rank}": step}, step=0)  # only the rank's mark tells which counts
            runs[rank].checkpoint(step, all_ranks=True)
    before = store.run(runs[0].id).results("best")
    for run in runs:
        run.finish()
    assert types_in_commit(root).count("checkpointed") == 6 + 1
    assert (
        store.run(run.id).results("best")
        == before
        == {"acc": 0, "own/0": 2, "own/1": 2, "went_on": 1}
    )
    store.gc()
    assert not store.verify()
    again = init(rank=1, world_size=2)
    again.register(state=(state := {}))
    assert again.restore() == 6
    assert (state["w"] == weights([6, 1])).all()


def test_copies_agree_whether_or_not_they_are_abridged(eager, init, store, tmp_path):
    with init() as run:
        for epoch in range(20):
            run.config["epoch"] = epoch
            if epoch == 9:
                store.push(tmp_path / "other")
    store.push(tmp_path / "other")
    store.pull(tmp_path / "other")
    assert runstore.open(tmp_path / "other").run(run.id).config == {"epoch": 19}
    assert format_of(tmp_path / "other") == 2


def test_a_fence_makes_an_overwritten_value_count_again(eager, init, root):
    """A job resumes from a stale copy, and its log then joins the store of the one that went on."""
    with init() as run:
        for epoch in range(20):
            run.config["epoch"] = epoch
            if epoch == 9:
                fence = events.Position(1, run._recorder.mark())
    reader = RunReader(root, run.id)
    before = reader.read()
    started = replace(before.metadata.newest(0).started, fences=fence)
    editing.open_log(reader, before.files, Log(0, 2), [started, Ended(started.time, "finished")])
    assert reader.read().metadata.config == {"epoch": 9}
    compact(root, run.id)
    assert reader.read().commit.abridged
    assert reader.read().metadata.config == {"epoch": 9}


def test_the_resume_check_sees_the_config_as_it_was_then(eager, init, store):
    with init() as run:
        run.register(state={})
        for step, phase in enumerate(["warm", *["main"] * 9], start=1):
            run.config["phase"] = phase
            run.log({"loss": step}, step=step)
            if step == 5:
                run.checkpoint()
        run.config["phase"] = "main"
    with init() as run:
        run.register(state={})
        run.restore()
        for step in range(6, 11):
            run.log({"loss": -step}, step=step)
    assert store.sql("select verdict from resumes").item() == "differs"
