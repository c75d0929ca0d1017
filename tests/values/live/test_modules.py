import itertools

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def model():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def in_part(net):
    net[1] = torch.compile(net[1], backend="eager")
    net[0] = nn.DataParallel(net[0])
    return net


WRAPS = [lambda net: net, in_part, lambda net: torch.compile(nn.DataParallel(net), backend="eager")]


def test_a_checkpoint_loads_however_either_model_is_wrapped(run, store):
    for step, (saved_as, loaded_as) in enumerate(itertools.product(WRAPS, WRAPS)):
        source, target = model(), model()
        source(torch.randn(4, 2))
        names = list(source.state_dict())
        run.register(model=saved_as(source))
        run.checkpoint(step)
        assert list(store.run("r").checkpoint().load()["model"]) == names
        store.run("r").checkpoint().load_into(model=loaded_as(target))
        pairs = zip(source.state_dict().values(), target.state_dict().values(), strict=True)
        assert all(saved.equal(loaded) for saved, loaded in pairs)


def test_a_part_that_is_merely_named_module_keeps_its_name(run, store):
    run.register(model=nn.ModuleDict({"module": nn.Linear(1, 1), "b": in_part(model())}))
    run.checkpoint()
    assert "module.weight" in store.run("r").checkpoint().load()["model"]


def test_a_mismatch_lists_every_difference_and_changes_nothing(run):
    layers = {name: nn.Linear(2, 2, bias=False) for name in ("same", "wider", "old")}
    run.register(state=(state := {"n": 1}), model=nn.ModuleDict(layers))
    run.checkpoint(1)
    state["n"] = 2
    other = nn.ModuleDict({"same": nn.Linear(2, 2, False), "wider": nn.Linear(3, 2, False)})
    other["new"], before = nn.Linear(2, 2, False), other["same"].weight.clone()
    run.register(model=other)
    with pytest.raises(RuntimeError) as raised:
        run.restore()
    assert str(raised.value).splitlines() == [
        "model does not fit the checkpoint:",
        "  new.weight is not in the checkpoint",
        "  old.weight is only in the checkpoint",
        "  wider.weight has shape (2, 3), and was saved with (2, 2)",
    ]
    assert (state["n"], other["same"].weight.equal(before)) == (2, True)


def test_a_lazy_module_takes_its_shape_from_the_checkpoint(run, store):
    run.register(model=(source := nn.Linear(3, 2)))
    run.checkpoint()
    store.run("r").checkpoint().load_into(model=(lazy := nn.LazyLinear(2)))
    assert lazy.weight.equal(source.weight)


def test_a_grad_scaler_goes_on_with_its_scale(run, store):
    scaler, weight = torch.amp.GradScaler("cpu", growth_interval=2), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    run.register(scaler=scaler)
    run.checkpoint()
    store.run("r").checkpoint().load_into(scaler=(fresh := torch.amp.GradScaler("cpu")))
    assert (fresh.state_dict(), fresh.get_scale()) == (scaler.state_dict(), 2.0**17)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda net: torch.optim.SGD(net.parameters()), r"it has \['momentum'\].*with \['betas'\]"),
        (lambda net: torch.optim.Adam([net.weight]), r"have \[1\] parameters.*with \[2\]"),
    ],
)
def test_another_optimizer_is_refused_before_the_model_is_touched(run, make, cause):
    run.register(model=(net := nn.Linear(1, 1)), optimizer=torch.optim.Adam(net.parameters()))
    run.checkpoint(1)
    nn.init.constant_(net.weight, 9)
    run.register(optimizer=make(net))
    with pytest.raises(RuntimeError, match=cause):
        run.restore()
    assert net.weight.item() == 9


@pytest.mark.parametrize("device", ["cuda:7", "xpu", "a later kind"])
def test_a_tensor_from_a_device_that_is_not_here_is_restored_all_the_same(run, monkeypatch, device):
    monkeypatch.setattr("runstore.values.state.tensors.home_of", lambda _: device)
    run.register(state=(state := {"w": torch.ones(2)}))
    run.checkpoint(1)
    state.clear()
    run.restore()
    assert state["w"].tolist() == [1, 1]
