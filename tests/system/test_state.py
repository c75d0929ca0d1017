"""The state of other libraries: saved in training, restored into fresh objects, and trained on."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torchmetrics
from flax import linen, nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from torch import nn

import runstore
from tests.support import HANG


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_goes_on_bit_for_bit(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    command = [sys.executable, Path(__file__).parent / "trainings" / "keras_state.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG)
    assert done.returncode == 0, done.stderr


class Net(nnx.Module):
    def __init__(self, rngs, width=2):
        self.layers = nnx.List([nnx.Linear(2, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.layers[1](self.layers[0](x)))


def test_an_nnx_module_and_optimizer_go_on_bit_for_bit(resume, store):
    def build(seed):
        model = Net(rngs := nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        return {"model": model, "optimizer": optimizer, "rngs": rngs}

    @nnx.jit
    def step(model, optimizer, rngs):
        x = jax.random.normal(rngs(), (4, 2))
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    def train(model, optimizer, rngs):
        for _ in range(2):
            step(model, optimizer, rngs)
        return bits([nnx.state(model, nnx.Not(nnx.RngKey)), nnx.state(optimizer)])

    adam = optax.adam(0.1)
    expected, resumed = resume(build, train)
    assert resumed == expected
    saved = store.run("r").checkpoint()
    assert saved.load()["model"]["layers"][0]["kernel"].shape == (2, 2)
    with pytest.raises(RuntimeError, match=r"layers.0.kernel has shape \(2, 3\)"):
        saved.load_into(model=Net(nnx.Rngs(0), width=3))


def test_a_train_state_goes_on_bit_for_bit_within_a_dict(resume, run, store):
    net, adam = linen.Dense(2), optax.adam(0.1)

    def build(seed):
        key = jax.random.key(seed)
        params = FrozenDict(net.init(key, jnp.ones(2)))
        now = TrainState.create(apply_fn=net.apply, params=params, tx=adam)
        return {"state": {"now": now, "best": None, "key": key}}

    @jax.jit
    def step(now, key):
        x = jax.random.normal(jax.random.fold_in(key, now.step), (4, 2))
        grads = jax.grad(lambda params: jnp.sin(now.apply_fn(params, x)).sum())(now.params)
        return now.apply_gradients(grads=grads)

    def train(state):
        best, state["best"] = state["best"], state["now"]
        for _ in range(2):
            state["now"] = step(state["now"], state["key"])
        return bits([state["now"], best]), jax.tree.structure([state["now"], best])

    with pytest.raises(TypeError, match=r"'now' .*TrainState.* register a dict that holds it"):
        run.register(now=build(0)["state"]["now"])
    run.finish()
    expected, resumed = resume(build, train)
    assert resumed == expected
    saved = store.run("r").checkpoint()
    assert list(now := saved.load()["state"]["now"]) == ["step", "params", "opt_state"]
    assert type(now["params"]) is dict
    saved.export("state.safetensors")


def test_a_frozen_dict_and_the_state_of_an_nnx_module_come_back_as_they_were(resume):
    def build(seed):
        frozen = FrozenDict(layer={"w": jnp.full(2, seed)})
        return {"state": {"frozen": frozen, "split": nnx.state(Net(nnx.Rngs(seed)), nnx.Param)}}

    def train(state):
        state.update(jax.tree.map(lambda x: x + 1, state))
        return bits(state), jax.tree.structure(state)

    expected, resumed = resume(build, train)
    assert resumed == expected


def descend(model, optimizer, dtype=torch.float32):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, 64, dtype=dtype)).square().mean().backward()
        optimizer.step()
    return model(torch.ones(1, 64, dtype=dtype)).tolist()


@pytest.mark.parametrize("nested", [True, False])
def test_lora_on_4_bit_layers_goes_on_bit_for_bit(resume, nested):
    import bitsandbytes as bnb
    import peft

    def build(seed):
        torch.manual_seed(seed)
        layer = bnb.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics=nested).to("cpu")
        base = nn.Sequential(layer)
        base.is_loaded_in_4bit = True
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))
        trained = [p for p in model.parameters() if p.requires_grad]
        return {"model": model, "optimizer": torch.optim.AdamW(trained, lr=0.1)}

    expected, resumed = resume(build, descend)
    assert resumed == expected


def test_a_4_bit_layer_loads_whatever_the_length_of_its_packed_settings(run):
    import bitsandbytes as bnb

    def build(value):
        layer = bnb.nn.Linear4bit(64, 64)
        nn.init.constant_(layer.weight, value)
        return nn.Sequential(layer.to("cpu"))

    saved, fresh, key = build(0.1), build(0.5), "0.weight.quant_state.bitsandbytes__fp4"
    assert saved.state_dict()[key].shape != fresh.state_dict()[key].shape
    run.register(model=saved)
    run.checkpoint(1)
    run.register(model=fresh)
    run.restore()
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_a_low_bit_optimizer_goes_on_bit_for_bit(resume, store, kind, dtype):
    import torchao.optim

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(64, 64, dtype=dtype)
        return {"model": model, "optimizer": getattr(torchao.optim, kind)(model.parameters())}

    with torch.compiler.set_stance("force_eager"):
        expected, resumed = resume(build, lambda **objects: descend(**objects, dtype=dtype))
    assert resumed == expected
    saved = store.run("r").checkpoint()
    assert saved.load()["optimizer"]["state"][0]["exp_avg"]["codes"].dtype == torch.uint8
    saved.export("state.safetensors")
    saved.export("state.pt")
    assert "codes" in torch.load("state.pt")["optimizer"]["state"][0]["exp_avg"]
    with pytest.raises(RuntimeError, match=r"'exp_avg' in optimizer: .*saved as a OptimState"):
        saved.load_into(optimizer=torch.optim.AdamW(nn.Linear(64, 64).parameters()))


def int8(layer, activations=False):
    from torchao import quantization

    both = quantization.Int8DynamicActivationInt8WeightConfig
    quantization.quantize_(layer, (both if activations else quantization.Int8WeightOnlyConfig)())
    return layer


def nf4(layer):
    from torchao.quantization import to_nf4

    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 16), requires_grad=False)
    return layer


@pytest.mark.parametrize("quantize", [int8, lambda layer: int8(layer, activations=True), nf4])
def test_a_head_on_quantized_weights_goes_on_bit_for_bit(resume, quantize):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(quantize(nn.Linear(64, 64).requires_grad_(False)), nn.Linear(64, 2))
        return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters())}

    expected, resumed = resume(build, descend)
    assert resumed == expected


def collection():
    kinds = torchmetrics.classification
    return torchmetrics.MetricCollection(
        [kinds.BinaryPrecision(), kinds.BinaryRecall(), kinds.BinaryAUROC()]
    )


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (torchmetrics.MaxMetric, 1),
        (torchmetrics.CatMetric, 1),
        (lambda: torchmetrics.aggregation.RunningMean(3), 1),
        (lambda: torchmetrics.MinMaxMetric(torchmetrics.MeanSquaredError()), 2),
        (collection, 2),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_metrics_keep_what_they_have_gathered(resume, make, inputs, nested):
    def build(seed):
        torch.manual_seed(seed)
        metric = make()
        return {"m": nn.ModuleDict({"in": nn.DataParallel(metric)}) if nested else metric}

    def train(m):
        metric = m["in"].module if nested else m
        results = [metric.compute()] if next(calls) else []
        for _ in range(2):
            metric.update(*[torch.rand(8), torch.randint(2, (8,))][:inputs])
            results.append(metric.compute())
        return bits(results)

    calls = iter(range(3))
    expected, resumed = resume(build, train)
    assert resumed == expected


def test_a_model_loads_with_other_metrics_and_only_a_resume_warns(run, store):
    def model(**metrics):
        return nn.ModuleDict({"net": nn.Linear(1, 1), **metrics})

    matrix = torchmetrics.classification.MulticlassConfusionMatrix
    run.register(model=(saved := model(old=torchmetrics.MaxMetric(), wider=matrix(3))))
    run.checkpoint(1)
    store.run("r").checkpoint().load_into(model=(bare := model()))
    assert bare["net"].weight.equal(saved["net"].weight)
    saved.load_state_dict(store.run("r").checkpoint().load()["model"])  # as plain torch would
    run.register(model=(other := model(new=torchmetrics.MaxMetric(), wider=matrix(4))))
    left_out = "without the metric new, the metric old, the metric wider"
    with pytest.warns(runstore.RunstoreWarning, match=left_out):
        run.restore()
    assert other["wider"].confmat.shape == (4, 4)
