"""Jobs whose world size changes. One process plays each rank in turn."""

import random
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, DistributedSampler

import runstore
from runstore.record.checkpoints import resume
from runstore.storage.blobs import Blobs
from tests.support import blob_of, flip


@contextmanager
def mesh_of(rank, *shape):
    """A mesh whose collective calls do nothing, so that no test can depend on one."""
    dist.init_process_group("fake", rank=rank, world_size=int(np.prod(shape)), store=FakeStore())
    try:
        # Under other names, or torch's caches would take it for another rank's mesh.
        names = tuple(f"axis {axis} of rank {rank}" for axis in range(len(shape)))
        yield dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
    finally:
        dist.destroy_process_group()


def cut(tensor, mesh, placements=None):
    if not mesh:
        return tensor
    return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)


@pytest.fixture
def job(init):
    """Opens every rank of a job, and then yields each in turn with its mesh."""

    def ranks(*shape, **arguments):
        size = int(np.prod(shape))
        runs = [init(rank=rank, world_size=size, **arguments) for rank in range(size)]
        for rank, run in enumerate(runs):
            with mesh_of(rank, *shape) as mesh:
                yield rank, run, mesh
        for run in runs:
            run.finish()

    return ranks


def trained(seed, mesh=None, placements=None, steps=1):
    """Its 7 and 2 rows do not divide evenly. Of three ranks, one has nothing of the second."""
    torch.manual_seed(seed)
    model = nn.ParameterList(cut(torch.randn(n, 5), mesh, placements) for n in (7, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        for parameter in model:
            parameter.grad = cut(torch.randn(parameter.shape), mesh, placements)
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def assert_same(objects, expected):
    def tensors(of):
        every = [*of["model"], *(v for s in of["optimizer"].state.values() for v in s.values())]
        return [
            (t.to_local(), str(t.placements)) if isinstance(t, DTensor) else (t, "") for t in every
        ]

    for (got, layout), (wanted, other) in zip(tensors(objects), tensors(expected), strict=True):
        assert got.equal(wanted)
        assert layout == other


LAYOUTS = {
    "plain": ((1,), None),
    "two": ((2,), [Shard(0)]),
    "three": ((3,), [Shard(0)]),
    "columns": ((2,), [Shard(1)]),
    "hybrid": ((2, 2), [Replicate(), Shard(0)]),
    "grid": ((2, 2), [Shard(1), Shard(0)]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["two three", "two columns", "plain two", "hybrid plain", "three grid"]
)
def test_weights_and_moments_take_the_new_layout(job, store, change):
    (before, old), (after, new) = (LAYOUTS[name] for name in change.split())
    for _, run, mesh in job(*before):
        run.register(**trained(0, old and mesh, old))
        run.checkpoint(1, all_ranks=True)
    for _, run, mesh in job(*after):
        restored, loaded = (trained(1, new and mesh, new, steps=0) for _ in range(2))
        run.register(**restored)
        assert run.restore() == 1
        store.run("r").checkpoint().load_into(**loaded)
        for objects in (restored, loaded):
            assert_same(objects, trained(0, new and mesh, new))


def test_a_dict_gets_the_layout_that_it_holds_or_else_the_saved_one_or_the_whole(job, store):
    whole = torch.arange(35.0).reshape(7, 5)
    for _, run, mesh in job(2):
        run.register(state={"a": cut(whole, mesh), "b": cut(whole, mesh)})
        run.checkpoint(1, all_ranks=True)
    checkpoint = store.run("r").checkpoint()
    with mesh_of(1, 3) as mesh:
        state = {"a": cut(torch.zeros(7, 5), mesh, [Shard(1)])}
        checkpoint.load_into(state=state)
        assert state["a"].to_local().equal(whole[:, 2:4])
        assert state["b"].to_local().equal(whole[3:6])
    with mesh_of(1, 2, 2) as mesh, pytest.raises(RuntimeError, match="how to shard it now"):
        checkpoint.load_into(state={"a": cut(whole, mesh, [Shard(0), Shard(1)])})
    checkpoint.load_into(state=(state := {}))
    assert state["a"].equal(whole)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, get = [], Blobs.get

    def counted(*arguments, **options):
        sizes.append(len(content := get(*arguments, **options)))
        return content

    monkeypatch.setattr(Blobs, "get", counted)
    return sizes


@pytest.mark.parametrize("count", [1, 16])
def test_each_rank_reads_about_its_share_and_one_replica(job, bytes_read, count):
    """With one tensor that has chunks of its own, and with many that share bundles."""
    whole = torch.arange(2 << 20, dtype=torch.int32).reshape(count, -1, 1024)
    for _, run, mesh in job(2, 2):
        run.register(state=[cut(each, mesh, [Replicate(), Shard(0)]) for each in whole])
        run.checkpoint(1, all_ranks=True)
    for size in (3, 2):
        for _, run, mesh in job(size):
            run.register(state=(state := [cut(each * 0, mesh) for each in whole]))
            bytes_read.clear()
            run.restore()
            local = torch.stack([each.to_local() for each in state])
            assert local.equal(whole.chunk(size, 1)[mesh.get_rank()])
            assert 1 / size - 0.02 < sum(bytes_read) / whole.nbytes < 1 / size + 0.07


@pytest.mark.parametrize("checks_all", [True, False])
@pytest.mark.parametrize("before", [1, 2])
def test_no_rank_falls_back_alone(job, root, monkeypatch, checks_all, before):
    monkeypatch.setattr(resume, "CHECK_SHARDED_BYTES", checks_all << 30)
    for _, run, mesh in job(before):
        run.register(state=(state := {}))
        for step in (1, 2):
            state["w"] = cut(torch.arange(1 << 19).float() + step / 4, mesh)
            run.checkpoint(step, all_ranks=True)
    last_chunk = state["w"].to_local()[-(1 << 16) :].numpy()
    flip(blob_of(root, last_chunk), 100)  # for which rank 0 has no use
    if not checks_all:
        for rank, run, mesh in job(2):
            run.register(state={"w": cut(torch.zeros(1 << 19), mesh)})
            with pytest.raises(OSError, match="start the job again") if rank else nullcontext():
                run.restore()
    for rank, run, mesh in job(3):
        run.register(state={"w": cut(torch.zeros(1 << 19), mesh)})
        with pytest.warns(match="falling back") if checks_all and not rank else nullcontext():
            assert run.restore() == 1


def test_checkpoints_and_history_go_on_as_ranks_come_and_go(init, maybe_compact, root):
    """Each job logs two steps beyond its last checkpoint, and another key in larger units."""
    start = 0
    for size in (2, 3, 1, 1, 2):
        keep = runstore.Keep(last=2, best=0)
        runs = [init(rank=rank, world_size=size, keep=keep) for rank in range(size)]
        for run in runs[::-1]:
            run.register(state=(state := {}))
            assert run.restore() == state.get("step", 0) == start
            for step in range(start + 1, start + 5):
                run.log({"size": size}, step=step)
                if step <= start + 2:
                    run.log({"tokens": 0}, step=1000 * step)
                    state.update(step=step)
                    run.checkpoint(step, all_ranks=True)
        for run in runs:
            run.finish()
        start += 2
        store = maybe_compact()
        saved = store.sql("select step, ranks from checkpoints order by step").rows()
        assert saved == [(start - 1, size), (start, size)]
    steps = store.sql(
        "select list(step order by step) from metrics where value > 0 group by rank order by rank"
    )
    assert steps.to_series().to_list() == [[*range(1, 13)], [1, 2, 3, 4, 9, 10, 11, 12], [3, 4]]
    assert store.sql("select count(*) from metrics where key = 'tokens' and rank = 2").item() == 2
    assert store.run("r").status == "finished"
    store.gc()
    assert not store.verify()


@pytest.mark.parametrize("how", ["restore", "rewind"])
def test_going_back_with_fewer_ranks_supersedes_the_records_of_the_others(init, store, how):
    for rank in (0, 1):
        with init(rank=rank, world_size=2) as run:
            for step in (1, 2):
                run.log({"x": 0}, step=step)
    with init() as run:
        run.restore() if how == "restore" else run.rewind(1)
    live = store.sql("select rank, step from metrics order by all").rows()
    assert live == ([] if how == "restore" else [(0, 1), (1, 1)])


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("before", [1, 2])
def test_new_ranks_draw_alike_only_where_the_old_ones_did(job, before):
    expected, got = [], []
    for rank, run, _ in job(before):
        random.seed(rank), np.random.seed(7), torch.manual_seed(rank)
        run.register(shared=(shared := random.Random(3)), own=random.Random(rank))
        run.checkpoint(1, all_ranks=True)
        expected.append((*draws(), shared.random()))
    for rank, run, _ in job(4):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        run.register(shared=(shared := random.Random(10 + rank)), own=(own := random.Random(rank)))
        run.restore()
        got.append((*draws(), shared.random()))
        assert own.random() == random.Random(rank).random()
    assert got[:before] == expected
    alike = 1 if before > 1 else 4
    assert [len(set(column)) for column in zip(*got, strict=True)] == [4, alike, 4, alike]


def test_cycle_goes_on_at_the_same_fraction_and_rank_0_says_so(job, capsys):
    def batches_of(rank, size):
        data, own = range(24), torch.Generator().manual_seed(rank)
        sampler = DistributedSampler(data, size, rank)
        return runstore.cycle(DataLoader(data, 2, sampler=sampler, generator=own))

    seen = []
    for size, steps in ((2, 3), (3, 1), (1, 3)):
        for rank, run, _ in job(size, quiet=False):
            run.register(data={"batches": (batches := batches_of(rank, size))})
            step = run.restore() + steps
            seen += [index for _ in range(steps) for index in next(batches).tolist()]
            run.checkpoint(step, all_ranks=True)
    assert sorted(seen) == list(range(24))
    said = [line for line in capsys.readouterr().err.splitlines() if "world size" in line]
    assert len(said) == 2
    assert "was 2 and is now 3" in said[0]
    assert "same fraction" in said[0]


def test_a_new_rank_does_not_repeat_the_batches_of_rank_0(job):
    got = []
    for size in (2, 3):
        for rank, run, _ in job(size):
            torch.manual_seed(rank)
            run.register(batches=(batches := runstore.cycle(DataLoader(range(99), 9, True))))
            step = run.restore() + 1
            got.append(tuple(next(batches).tolist()))
            run.checkpoint(step, all_ranks=True)
    assert len(set(got)) == 5


@pytest.mark.parametrize(("size", "outcome"), [(1, "from 1 up is left out"), (3, "get rank 0's")])
def test_state_that_each_rank_had_for_itself_is_warned_of(job, size, outcome):
    for rank, run, _ in job(2):
        run.register(state={"same": np.ones(2), "nan": float("nan"), "own": np.full(2, rank * 1.0)})
        run.checkpoint(1, all_ranks=True)
    for rank, run, _ in job(size):
        run.register(state=(state := {}))
        told = pytest.warns(match=rf"its own in state\['own'\], which.*{outcome}")
        with nullcontext() if rank else told:
            run.restore()
        assert state["own"][0] == rank % 2


def test_the_restored_step_can_be_saved_again_by_fewer_ranks(job, store):
    for size in (2, 1):
        for _, run, mesh in job(size):
            run.register(**trained(0, mesh))
            run.restore()
            run.checkpoint(1, all_ranks=True)
    assert store.sql("select ranks from checkpoints").item() == 1


def test_a_fork_may_have_another_size(job, store):
    for _, run, mesh in job(3):
        run.register(**trained(0, mesh))
        run.checkpoint(1, all_ranks=True)
    for _, run, mesh in job(2, id="fork", fork=store.run("r").checkpoint()):
        run.register(**(objects := trained(1, mesh, steps=0)))
        assert run.restore() == 1
        assert_same(objects, trained(0, mesh))
        run.checkpoint(2, all_ranks=True)
    assert store.run("fork").checkpoint().step == 2
