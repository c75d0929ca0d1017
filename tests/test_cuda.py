"""All that needs a real GPU. Without one it is skipped: `pytest tests/test_cuda.py` runs it."""

import signal

import pytest
import torch
from torch import nn

import runstore
from runstore.record.capture import gpu
from tests.support import curve, python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TRAINING = """
    import os, signal, sys
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch, runstore
    from torch import nn

    run_id, wrapper, dies_at = sys.argv[1:]
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    net = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600), nn.Dropout(), nn.Linear(600, 1))
    net = net.cuda()
    if wrapper in ("ddp", "fsdp"):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        meeting = f"file://{os.getcwd()}/{os.getpid()}"
        torch.distributed.init_process_group("nccl", meeting, rank=0, world_size=1)
    if wrapper == "ddp":
        net = nn.parallel.DistributedDataParallel(net)
    elif wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard
        fully_shard(net)
    elif wrapper == "compiled":
        net = torch.compile(net)
    optimizer = torch.optim.AdamW(net.parameters(), fused=wrapper != "fsdp")
    scaler = torch.amp.GradScaler(growth_interval=3, enabled=wrapper != "fsdp")
    noise = torch.Generator("cuda").manual_seed(1)
    with runstore.init(id=run_id, quiet=True, keep=runstore.Keep(best=0)) as run:
        run.register(model=net, optimizer=optimizer, scaler=scaler, noise=noise)
        for step in range(run.restore() + 1, 21):
            x = torch.randn(32, 600, device="cuda")
            y = torch.randn(32, 1, device="cuda", generator=noise)
            with torch.autocast("cuda", enabled=scaler.is_enabled()):
                loss = nn.functional.mse_loss(net(x), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            run.log({"loss": loss}, step)
            if step == int(dies_at):
                run.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 5 == 0:
                run.checkpoint(step, background=step % 10 == 0, all_ranks=wrapper == "fsdp")
"""


def succeeded(source, *arguments):
    result = python(source, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("wrapper", ["none", "ddp", "fsdp", "compiled"])
def test_a_killed_training_ends_as_an_unbroken_one(store, wrapper):
    succeeded(TRAINING, "whole", wrapper, 0)
    for step in (8, 13):
        result = python(TRAINING, "r", wrapper, step)
        assert result.returncode == -signal.SIGKILL, result.stderr
    succeeded(TRAINING, "r", wrapper, 0)
    assert curve("loss") == curve("loss", "whole")
    assert len({value for _, value in curve("loss")}) == 20
    ours, theirs = (store.run(id).checkpoint(20).load()["model"] for id in ("r", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_generator_is_restored_though_cuda_has_not_started_yet():
    script = """
        import torch, runstore
        torch.manual_seed(0)
        run = runstore.init(id="r", quiet=True)
        if not run.restore():
            torch.rand(9, device="cuda")
            run.checkpoint(1)
        print(torch.rand(3, device="cuda").tolist())
    """
    assert succeeded(script) == succeeded(script)


def test_a_run_does_not_start_cuda():
    script = """
        import torch, runstore
        with runstore.init(quiet=True) as run:
            run.register(model=torch.nn.Linear(1, 1))
            run.checkpoint(1)
            run.restore()
        print(torch.cuda.is_initialized())
    """
    assert succeeded(script) == "False\n"


@pytest.mark.parametrize("background", [False, True])
def test_a_save_has_what_was_queued_before_it_on_any_stream_and_nothing_after(
    run, store, background
):
    run.register(state=(state := {"w": torch.zeros(3000, 3000, device="cuda").T[::2]}))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        state["w"] += 1
        run.checkpoint(1, background=background)
        state["w"] += 1
    run.flush()
    assert store.run("r").checkpoint().load()["state"]["w"].unique().tolist() == [1]


@pytest.mark.parametrize("background", [False, True])
def test_a_save_and_a_restore_take_no_memory_on_the_gpu(run, background):
    run.register(model=nn.Linear(4000, 4000).cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    run.checkpoint(1, background=background)
    run.restore()
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64]
)
def test_tensors_in_a_dict_come_back_on_their_device(run, dtype):
    made = torch.arange(24.0, device="cuda").reshape(1, 2, 3, 4).to(dtype)
    saved = {
        "last": made.to(memory_format=torch.channels_last),
        "one": made[0, 0, 0, 1],
        "none": made[:0],
    }
    run.register(state=(state := dict(saved)))
    run.checkpoint(1)
    state.update({name: torch.zeros_like(tensor) for name, tensor in saved.items()})
    run.restore()
    torch.testing.assert_close(state, saved, rtol=0, atol=0)


class Average:
    """Like many a hand-written one, it keeps the tensors that it is given."""

    def __init__(self, **tensors):
        vars(self).update(tensors)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_tensors_come_back_on_the_device_where_they_were(run, store):
    one = torch.ones(3, device="cuda")
    saved = {"old": one, "new": one + 1, "grown": one + 2, "sparse": one.to_sparse()}
    saved["count"] = torch.ones(())
    run.register(plain=dict(saved), average=Average(**saved), inside=[Average(**saved)])
    run.checkpoint(1)
    plain, average, inside = ({"old": one * 0, "grown": torch.empty(0)} for _ in range(3))
    average, inside = Average(**average), Average(**inside)
    run.register(plain=plain, average=average, inside=[inside])
    run.restore()
    for restored in (plain, vars(average), vars(inside)):
        torch.testing.assert_close(restored, saved)
    assert all(t.is_cpu for t in store.run("r").checkpoint().load()["average"].values())


def test_a_checkpoint_loads_where_there_is_no_gpu(init):
    with init() as run:
        net = nn.Linear(2, 1).cuda()
        run.register(model=net, state={"average": torch.ones(3, device="cuda")})
        run.checkpoint(1)
    script = """
        import os; os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch, runstore
        run = runstore.init(id="r", quiet=True)
        run.register(model=(net := torch.nn.Linear(2, 1)), state=(state := {}))
        print(run.restore(), net.weight.tolist(), state["average"].tolist())
    """
    result = python(script)
    assert result.stdout == f"1 {net.weight.tolist()} [1.0, 1.0, 1.0]\n", result.stderr
    assert "generators for 1 CUDA device" in result.stderr


def test_meters_wait_for_the_gpu_only_when_they_report(run):
    meters, one = run.meters(4, log_every=4), torch.ones((), device="cuda", requires_grad=True)
    for step in meters:
        torch.cuda.set_sync_debug_mode("error")
        try:
            meters.add({"loss": (one * step).half()}, weight=one.detach() * 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert curve("loss") == [(4, 2.5)]


def test_values_are_logged_as_from_main_memory(init, store):
    for device in ("cpu", "cuda"):
        x = (torch.arange(96.0) / 128).to(device, torch.bfloat16).requires_grad_()
        points, faces = x.reshape(-1, 3), torch.tensor([[0, 1, 2]], device=device)
        with init(id=device, config={"lr": x[1]}) as run:
            run.log(
                {
                    "number": x[5],
                    "array": x,
                    "list": list(x[:3]),
                    "image": runstore.Image(x.reshape(2, 3, 2, 8)),
                    "film": runstore.Animation(x.reshape(2, 3, 2, 8)),
                    "histogram": runstore.Histogram(x),
                    "stats": runstore.Stats(x),
                    "mesh": runstore.Mesh(points, faces),
                    "cloud": runstore.PointCloud(points),
                    "sound": runstore.Audio(x, 8000),
                    "table": runstore.Table({"x": x}),
                },
                step=torch.tensor(3, device=device),
            )
    query = """select json_merge_patch(payload, '{"time": null}') from events
               where run_id = ? and step = 3 order by seq"""
    on_cpu, on_gpu = (store.sql(query, [device]).rows() for device in ("cpu", "cuda"))
    assert len(on_gpu) >= 10
    assert on_gpu == on_cpu
    assert store.run("cuda").config == {"lr": 1 / 128}


def test_the_gpu_is_named_and_measured(init, store):
    held = torch.ones(1 << 20, device="cuda")
    init(capture=["provenance", "system"]).finish()
    assert torch.cuda.get_device_name() in str(store.sql("select gpus from provenance").rows())
    readings = gpu.readings()
    assert readings["gpu0/memory_bytes"] > held.nbytes
    assert 0 <= readings["gpu0/percent"] <= 100
    assert 1 < readings["gpu0/watts"] < 2000
    assert 1 < readings["gpu0/celsius"] < 120


def test_a_graph_can_be_captured_beside_a_background_save(init):
    run, net = init(capture=True), nn.Linear(5000, 5000).cuda()
    run.register(model=net)
    x, graph = torch.ones(9, device="cuda"), torch.cuda.CUDAGraph()
    run.checkpoint(1, background=True)
    with torch.cuda.graph(graph):
        x += 1
        run.flush()
    graph.replay()
    assert x.sum() == 18


def test_jax_arrays_come_back_on_the_gpu():
    script = """
        import os; os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax, jax.numpy as jnp, runstore
        state = {"w": jnp.zeros((900, 900), jnp.bfloat16), "key": jax.random.key(0)}
        with runstore.init(id="r", quiet=True) as run:
            run.register(state=state)
            step = run.restore() + 1
            assert state["w"].device == jax.devices()[0]
            state.update(w=state["w"] + 1, key=jax.random.fold_in(state["key"], step))
            run.log({"w": state["w"].max()}, step)
            run.checkpoint(step, background=True)
        print(jax.default_backend())
    """
    if succeeded(script) == "cpu\n":
        pytest.skip("this JAX has no CUDA plugin")
    succeeded(script)
    assert curve("w") == [(1, 1), (2, 2)]


def test_lightning_resumes_exactly_from_the_store():
    pytest.importorskip("lightning")
    script = """
        import sys, lightning, torch
        from lightning.pytorch.plugins.environments import LightningEnvironment
        from runstore.integrations.lightning import RunstoreCheckpointIO, RunstoreLogger

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

            def training_step(self, batch):
                self.log("loss", loss := self.net(batch).square().mean())
                return loss

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        torch.manual_seed(0)
        logger = RunstoreLogger(id=sys.argv[1], quiet=True)
        lightning.Trainer(
            accelerator="cuda",
            devices=1,
            plugins=[RunstoreCheckpointIO(logger), LightningEnvironment()],
            precision="16-mixed",
            max_epochs=int(sys.argv[2]),
            log_every_n_steps=1,
            logger=logger,
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(save_last=True),
        ).fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), 2, True), ckpt_path="last")
    """
    for run_id, epochs in (("whole", 3), ("r", 1), ("r", 3)):
        succeeded(script, run_id, epochs)
    assert len(curve("loss")) == 12
    assert curve("loss") == curve("loss", "whole")
