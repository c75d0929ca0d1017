"""State that is more than arrays in containers, with the libraries that every test may use."""

import dataclasses
import enum
import random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler as schedulers

import runstore

Phase = enum.Enum("Phase", "WARMUP DECAY")


@dataclasses.dataclass
class Progress:
    step: int = 0
    best: Any = None
    phase: Phase = Phase.WARMUP


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any
    activation: Any = abs


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, first, second, name):
        self.first, self.second, self.name = first, second, name

    def tree_flatten(self):
        return (self.first, self.second), self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(*children, name)


def descend(model, optimizer, scheduler=None, dtype=torch.float32):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3, dtype=dtype)).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model(torch.ones(1, 3, dtype=dtype)).tolist()


def test_a_dataclass_is_restored_in_place_with_all_that_it_holds(resume, store):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 1)
        parts = Frozen(model, torch.optim.Adam(model.parameters()))
        return {"parts": parts, "progress": Progress(best=Frozen(np.full(2, seed)))}

    def train(parts, progress):
        progress.step, progress.phase = progress.step + 1, Phase.DECAY
        progress.best = Frozen(progress.best.activation(progress.best.value - 5))
        progress.not_a_field = getattr(progress, "not_a_field", 0) + 1
        values = progress.step, progress.best.value.tolist(), progress.not_a_field
        return values, descend(parts.value, parts.activation)

    expected, resumed = resume(build, train)
    assert resumed == expected
    saved = store.run("r").checkpoint()
    assert list(saved.load()["progress"]) == ["step", "best", "phase", "not_a_field"]
    saved.load_into(progress=(fresh := build(2)["progress"]))
    assert fresh.phase is Phase.DECAY


def test_values_that_cannot_change_are_replaced_within_a_dict(resume):
    def build(seed):
        pair = Pair(jnp.full(2, seed), Frozen(seed), f"static {seed}")
        return {"state": {"pair": pair, "same": pair, "all": []}}

    def train(state):
        pair = state["pair"]
        state["pair"] = Pair(pair.first + 1, Frozen(pair.second.value + 2), pair.name)
        state["all"].append(pair.second)
        names.append(pair.name)
        return state["pair"].first.tolist(), state["same"].second, state["all"]

    names = []
    expected, resumed = resume(build, train)
    assert resumed == expected
    assert names[-1] == "static 1"


@pytest.mark.parametrize("value", [Frozen(1), Pair(1, 2, "")])
def test_a_value_that_cannot_change_is_told_to_go_into_a_dict(run, value):
    with pytest.raises(TypeError, match=r"register a dict that holds it, such as \{'it': it\}"):
        run.register(it=value)


def test_a_class_that_a_resume_would_not_find_is_told_at_its_first_checkpoint(run):
    run.register(state=(state := {"history": []}))
    state["history"].append(Progress(1))
    with pytest.warns(runstore.RunstoreWarning, match=r"state\['history'\]\[0\] is a Progress"):
        run.checkpoint(1)
    run.checkpoint(2)
    state["history"] = []
    with pytest.raises(RuntimeError, match=r"'history' in state: .* put a Progress there"):
        run.restore()
    state["history"] = [Progress()]
    run.restore()
    assert state == {"history": [Progress(1)]}


def test_a_dataclass_takes_a_saved_dict_and_refuses_one_that_lacks_a_field(run, store):
    run.register(whole={"step": 3, "best": 1, "phase": Phase.DECAY}, part={"step": 3})
    run.checkpoint(1)
    store.run("r").checkpoint().load_into(whole=(progress := Progress()))
    assert progress == Progress(3, 1, Phase.DECAY)
    with pytest.raises(RuntimeError, match=r"part does not fit.*was saved with \['step'\]"):
        store.run("r").checkpoint().load_into(part=progress)


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            master = self.state[p].setdefault("master", [p.float()])[0]
            p.copy_(master.sub_(p.grad.float(), alpha=0.001))


@pytest.mark.parametrize("kind", [MasterWeights, torch.optim.NAdam, torch.optim.ASGD])
def test_float32_state_beside_bfloat16_weights_keeps_its_bits(resume, kind):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 2, dtype=torch.bfloat16)
        return {"model": model, "optimizer": kind(model.parameters())}

    def train(model, optimizer):
        descend(model, optimizer, dtype=torch.bfloat16)
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(*resume(build, train), rtol=0, atol=0)


def test_optimizer_state_follows_a_model_whose_dtype_has_changed(resume):
    def build(seed):
        model = nn.Linear(3, 2, dtype=[torch.float64, torch.bfloat16][seed])
        return {"model": model, "optimizer": torch.optim.NAdam(model.parameters())}

    def train(model, optimizer):
        descend(model, optimizer, dtype=model.weight.dtype)
        return optimizer.state[model.weight]["exp_avg"].dtype

    assert resume(build, train) == (torch.float64, torch.bfloat16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated:UserWarning")
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_head_on_dynamically_quantized_layers_goes_on_bit_for_bit(resume, config):
    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
        model = quantization.quantize_dynamic(layers, {"0": getattr(quantization, config)})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    expected, resumed = resume(build, descend)
    assert resumed == expected


@pytest.mark.parametrize("stop", [1, 3])
def test_a_lazy_module_resumes_from_before_and_after_its_first_batch(init, stop):
    def train(name, seed, stop=None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model.parameters())
        with init(id=name) as run:
            run.register(model=model, optimizer=optimizer)
            for step in run.meters(total=4, checkpoint_every=2):
                model.train()(torch.randn(4, 3)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == stop:
                    break
        return model.state_dict()

    expected = train("unbroken", 0)
    train("resumed", 0, stop)
    torch.testing.assert_close(train("resumed", 1), expected, rtol=0, atol=0)


class Warmup(schedulers.LRScheduler):
    def __init__(self, optimizer, after):
        self.after, self.noise = after, random.Random(torch.initial_seed())
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [0.01]
        self.after.step()
        return [self.after.get_last_lr()[0] + self.noise.random() / 1000]


@pytest.mark.parametrize("in_sequence", [False, True])
def test_a_scheduler_that_holds_a_scheduler_goes_on_bit_for_bit(resume, in_sequence):
    def build(seed):
        torch.manual_seed(seed)
        optimizer = torch.optim.SGD((model := nn.Linear(3, 1)).parameters(), lr=0.1)
        scheduler = Warmup(optimizer, schedulers.CosineAnnealingLR(optimizer, 9))
        if in_sequence:
            scheduler = schedulers.ChainedScheduler([scheduler, schedulers.StepLR(optimizer, 2)])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    expected, resumed = resume(build, descend)
    assert resumed == expected


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return args[0]


def test_what_no_checkpoint_could_hold_is_refused_at_register_by_its_path(run):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "hook": object()}])
    model.register_buffer("odd", torch.Tensor._make_wrapper_subclass(Opaque, (1,)))
    for value, path in [
        (model, r"it\['odd'\]"),
        (optimizer, r"it\['param_groups'\]\[0\]\['hook'\]"),
        (Warmup(optimizer, len), r"it\['after'\]"),
        ({"net": nn.Linear(1, 1), "f": len}, r"it\['f'\]"),
        (Progress(best=[object()]), r"it\.best\[0\]"),
    ]:
        with pytest.raises(TypeError, match=f"cannot store {path}"):
            run.register(it=value)


def test_register_leaves_alone_what_it_could_disturb_and_what_is_not_ready(run):
    class Own(nn.Module):
        def state_dict(self, *args, **kwargs):
            calls.append(self)

    calls, hooked, extra = [], nn.Linear(1, 1), nn.Linear(1, 1)
    hooked.register_state_dict_pre_hook(lambda *_: calls.append(hooked))
    extra.state_dict = lambda: calls.append(extra)
    later, before = nn.Linear(1, 1, device="meta"), torch.get_rng_state()
    run.register(own=Own(), inner=[nn.Sequential(Own())], hooked=hooked, extra=extra, later=later)
    assert calls == []
    assert torch.get_rng_state().equal(before)


def test_a_logged_value_is_not_taken_apart(run):
    with pytest.raises(TypeError, match="Progress"):
        run.log({"x": runstore.Arrays({"a": np.ones(2), "b": Progress()})})
