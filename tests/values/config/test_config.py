import argparse
import copy
import dataclasses
import enum
import functools
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import runstore


@dataclasses.dataclass
class Settings:
    lr: float = 0.1


class Plain:
    lr = 0.1

    def method(self):
        pass


@pytest.mark.parametrize(
    "config",
    [{"lr": 0.1}, argparse.Namespace(lr=0.1), Settings(), Plain(), OmegaConf.create({"lr": 0.1})],
)
def test_configs_of_any_kind_are_read(init, store, config):
    assert init(config=config).config == store.run("r").config == {"lr": 0.1}


@pytest.mark.parametrize("config", [3, argparse.ArgumentParser(), [1]])
def test_what_is_no_config_is_refused(init, root, config):
    with pytest.raises(TypeError, match="config must be"):
        init(config=config)
    assert not list(root.iterdir())


def test_odd_values_become_stable_and_readable(run, maybe_compact):
    cycle = {}
    cycle["self"] = cycle
    bag = Plain()
    bag.size = 3
    hydra = OmegaConf.create({"a": 1, "b": "${a}", "c": "???", "d": ["${a}"]})
    pairs = {
        "path": (Path("a/b"), "a/b"),
        "enum": (enum.Enum("Color", "RED").RED, "RED"),
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "set": ({10, 9}, [9, 10]),
        "function": (json.dumps, "json.dumps"),
        "partial": (functools.partial(max, 1, key=abs), "max(1, key='abs')"),
        "object": (object(), "<object object>"),
        "numbers": ([np.float32(0.5), torch.tensor(2), np.arange(2)], [0.5, 2, [0, 1]]),
        "large": (np.zeros((100, 100)), "<float64 array of shape (100, 100)>"),
        "huge": (2**70, str(2**70)),
        "inf": (-math.inf, -math.inf),
        "surrogate": ("\udc80", "\\udc80"),
        "keys": ({1: "int", "1": "str"}, {"1": "int", "1'": "str"}),
        "hydra": (hydra, {"a": 1, "b": 1, "c": "<MissingMandatoryValue>", "d": [1]}),
        "bag": (bag, {"size": 3}),
        "cycle": (cycle, {"self": "<cycle>"}),
        "run": (run, "<Run r of project default>"),
    }
    with pytest.warns(runstore.RunstoreWarning, match=r"in place of 'hydra\.c' \([^;]*$"):
        run.config.update({key: given for key, (given, _) in pairs.items()}, nan=math.nan)
    stored = dict(maybe_compact().run("r").config)
    assert math.isnan(stored.pop("nan"))
    assert stored == {key: expected for key, (_, expected) in pairs.items()}


def test_updates_at_any_depth_are_events_and_survive_a_resume(init):
    with init(config={"opt": {"name": "adam", "lr": 1}}) as run:
        run.config.opt.lr = 2
        run.config["opt"]["betas"] = (0.9, 0.99)
        run.config.setdefault("seed", 3)
        run.config.setdefault("seed", 4)
    config = init(config={"more": True}).config
    assert config == {
        "opt": {"name": "adam", "lr": 2, "betas": [0.9, 0.99]},
        "seed": 3,
        "more": True,
    }
    assert config.opt.name == "adam"


def test_a_changed_config_warns_by_key_and_each_attempts_is_kept(init, store):
    init(config={"opt": {"lr": 1}, "seed": 0, "clip": math.nan}).finish()
    with pytest.warns(runstore.RunstoreWarning, match=r"changed: opt\.lr$"):
        run = init(config={"opt": {"lr": 2}, "seed": 0, "clip": math.nan, "new": 1})
    assert run.config.opt.lr == 2
    rates = store.sql("select config.opt.lr::int from attempts order by attempt")
    assert rates.rows() == [(1,), (2,)]


def test_a_config_serves_as_a_plain_dict_and_its_copies_record_nothing(init, store):
    config = init(config={"opt": {"lr": 1}}).config
    assert json.dumps(config) == '{"opt": {"lr": 1}}'
    for other in (copy.deepcopy(config), copy.copy(config), pickle.loads(pickle.dumps(config))):
        other.opt.lr = 2
    assert config == store.run("r").config == {"opt": {"lr": 1}}


def test_absent_entries_and_removal_raise(init):
    config = init(config={"epochs": 1}).config
    with pytest.raises(AttributeError, match="did you mean 'epochs'"):
        _ = config.epoch
    with pytest.raises(KeyError, match="no 'epoch'"):
        config["epoch"]
    with pytest.raises(runstore.Error, match="nothing can be removed"):
        del config["epochs"]
