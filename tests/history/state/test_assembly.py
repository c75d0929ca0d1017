"""Checkpoints that need every rank's shard."""

import random

import pytest

import runstore
from runstore.record.checkpoints import resume
from tests.support import blob_files, blob_of, flip, weights


class Job:
    def __init__(self, init, **arguments):
        self.runs = [init(rank=rank, world_size=2, **arguments) for rank in (0, 1)]
        self.states = [{}, {}]
        for run, state in zip(self.runs, self.states, strict=True):
            run.register(state=state)

    def save(self, step, ranks=(0, 1), version=0, **options):
        for rank in ranks:
            self.states[rank].update(at=(step, version), w=weights([step, rank, version]))
            self.runs[rank].checkpoint(step, all_ranks=True, **options)

    def restore(self, order=(0, 1)):
        return {self.runs[rank].restore() for rank in order}, {s.get("at") for s in self.states}

    def finish(self):
        for run in self.runs:
            run.finish()


@pytest.fixture
def job(init):
    return lambda **arguments: Job(init, **arguments)


def steps(store):
    return store.sql("select step from checkpoints")["step"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("landed", [0, 1])
def test_it_is_whole_only_with_every_shard_and_all_restore_the_same(
    job, maybe_compact, landed, order
):
    first = job()
    first.save(1)
    first.save(2, [landed])
    first.finish()
    assert steps(maybe_compact()) == [1]
    second = job()
    assert second.restore(order) == ({1}, {(1, 0)})
    second.save(2, [1 - landed], version=1)
    assert steps(maybe_compact()) == [1]
    second.save(2, [landed], version=1)
    assert second.restore(order) == ({2}, {(2, 1)})


@pytest.mark.parametrize("landed", [0, 1])
def test_shards_of_two_jobs_never_make_one_checkpoint(job, store, landed):
    first = job()
    first.save(1, [landed])
    first.finish()
    job().save(1, [1 - landed], version=1)
    assert steps(store) == []


@pytest.mark.parametrize("landed", [0, 1])
def test_saving_a_step_again_replaces_it_only_when_whole(job, store, landed):
    first = job()
    first.save(1)
    first.finish()
    second = job()
    second.restore()
    second.save(1, [landed], version=1)
    second.finish()
    store.gc()
    assert job().restore() == ({1}, {(1, 0)})


@pytest.mark.parametrize("ahead", [0, 1])
def test_neither_keep_nor_gc_takes_the_shards_of_a_rank_that_is_ahead(job, store, root, ahead):
    ranks = job(keep=runstore.Keep(last=2))
    ranks.save(1)
    for rank in (ahead, 1 - ahead):
        for step in (2, 3):
            ranks.save(step, [rank])
            store.gc()
    ranks.finish()
    assert steps(store) == [2, 3]
    on_disk = [blob_of(root, weights([n, rank, 0])).exists() for n in (1, 2, 3) for rank in (0, 1)]
    assert on_disk == [False, False, True, True, True, True]


def test_a_shard_that_lands_after_rank_0_has_restored_does_not_count(job, init, store):
    first = job()
    first.save(1)
    first.save(2, [0])
    first.runs[0].finish()
    leader = init(world_size=2, rank=0)
    leader.register(state={})
    real = leader._resumer._newest_valid
    leader._resumer._newest_valid = lambda *found: (first.save(2, [1]), late(), real(*found))[-1]

    def late():
        assert steps(store) == [1]

    assert leader.restore() == 1


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_damage_to_one_shard_makes_all_fall_back(job, root, order):
    first = job()
    first.save(1)
    first.save(2)
    flip(blob_of(root, weights([2, 1, 0])), 100)
    with pytest.warns(runstore.RunstoreWarning, match="falling back"):
        assert first.restore(order) == ({1}, {(1, 0)})


def test_damage_that_only_one_rank_can_see_stops_the_job_once(job, root, monkeypatch):
    monkeypatch.setattr(resume, "CHECK_ALL_BYTES", 0)
    first = job()
    first.save(1)
    first.save(2)
    flip(blob_of(root, weights([2, 1, 0])), 100)
    with pytest.raises(OSError, match="start the job again"):
        first.restore()
    first.finish()
    assert job().restore() == ({1}, {(1, 0)})


def test_a_rank_whose_run_has_no_rank_0_is_told(init):
    with pytest.warns(runstore.RunstoreWarning, match="pass world_size=1"):
        init(rank=1, world_size=2).checkpoint(1)


@pytest.mark.parametrize("landed", [0, 1])
def test_saving_a_step_twice_never_mixes_two_states(job, landed):
    first = job()
    first.save(1)
    first.save(1, [landed], version=1, name="final")
    first.finish()
    assert job().restore() == ({1}, {(1, 0)})


@pytest.mark.filterwarnings("ignore:.*rank 0 has not opened")
@pytest.mark.parametrize("all_ranks", [False, True])
def test_an_init_checkpoint_by_a_rank_that_is_early_harms_no_other(init, store, all_ranks):
    def start(rank):
        run, state = init(rank=rank, world_size=2), {"rank": rank}
        run.register(state=state)
        run.checkpoint(0, name="init", all_ranks=all_ranks)
        return run, state, run.restore()

    for run, state, _ in [start(1), start(0)]:
        state["trained"] = True
        run.checkpoint(10, all_ranks=all_ranks)
        run.finish()
    for rank in (1, 0):
        assert start(rank)[1:] == ({"rank": rank, "trained": True}, 10)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::runstore.RunstoreWarning")
def test_no_save_ever_takes_a_whole_checkpoint_away_or_mixes_jobs(init, store):
    draw, states = random.Random(0), [{}, {}]
    whole = set()
    for number in range(12):
        runs = {rank: init(rank=rank, world_size=2) for rank in draw.sample([0, 1], 2)}
        order = draw.sample(range(5), 5)
        steps_left = [order, order[:]]
        for rank, run in runs.items():
            run.register(state=states[rank])
            states[rank]["job"] = number
        for rank in draw.choices([0, 1], k=5):
            runs[rank].checkpoint(steps_left[rank].pop(), all_ranks=True)
            found = runs[0]._recorder.read().assembly.whole
            assert whole <= (whole := {each.leader.event.step for each in found})
            assert all(each.shards[1].at.attempt == each.leader.at.attempt for each in found)
        for run in runs.values():
            run.finish()
    assert whole


def test_the_only_checkpoint_is_never_dropped_for_a_fresh_start(job, root, monkeypatch):
    monkeypatch.setattr(resume, "CHECK_ALL_BYTES", 0)
    first = job()
    first.save(1)
    flip(blob_of(root, weights([1, 1, 0])), 100)
    for _ in range(2):
        with pytest.raises(OSError, match=r"no checkpoint .* is valid"):
            first.restore([1])


def test_replicas_fall_back_together_too(job, root):
    ranks = job()
    for step in (1, 2):
        for rank, run in enumerate(ranks.runs):
            ranks.states[rank].update(at=step, w=weights([step, rank]))
            run.checkpoint(step)
    flip(blob_of(root, weights([2, 1])), 100)
    with pytest.warns(runstore.RunstoreWarning, match="falling back"):
        assert ranks.restore() == ({1}, {1})


def test_any_rank_that_restores_rules_out_a_late_shard(init):
    old = [init(rank=rank, world_size=3) for rank in range(3)]
    for run in old:
        run.checkpoint(1, all_ranks=True)
    for run in old[:2]:
        run.checkpoint(2, all_ranks=True)
        run.finish()
    early = init(rank=1, world_size=3)
    read = early._resumer._newest_valid

    def meanwhile(*found):
        old[2].checkpoint(2, all_ranks=True)
        assert init(rank=0, world_size=3).restore() == 1
        return read(*found)

    early._resumer._newest_valid = meanwhile
    assert early.restore() == 1


def test_checkpoints_that_never_become_whole_are_warned_of_and_freed(job, store, root):
    ranks = job()
    for step in range(3):
        ranks.save(step, [0])
    with pytest.warns(runstore.RunstoreWarning, match="every rank must call checkpoint"):
        ranks.save(3, [0])
    with pytest.warns(runstore.RunstoreWarning, match="cannot know the step"):
        ranks.runs[1].checkpoint()
    ranks.finish()
    store.gc()
    assert not blob_files(root)
