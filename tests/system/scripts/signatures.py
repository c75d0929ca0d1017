"""Prints where a drop-in would not take a call that the real package takes."""

import importlib
import inspect
from inspect import Parameter

PAIRS = [
    ("wandb", "wandb", "init login finish Run Config Artifact Image Histogram Table Video Audio"),
    ("wandb", "wandb", "Object3D Html"),
    ("torch.utils.tensorboard", "tensorboard", "SummaryWriter"),
    ("tensorboardX", "tensorboardx", "SummaryWriter"),
    ("comet_ml", "comet", "start Experiment ExistingExperiment OfflineExperiment ExperimentConfig"),
]
MADE_BY_INIT = ("Run", "Config")


def faults(real, ours):
    real, ours = (list(inspect.signature(f).parameters.values()) for f in (real, ours))
    kinds, by_name = {p.kind for p in ours}, {p.name: p for p in ours}
    in_order = [p.name for p in ours if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    for place, theirs in enumerate(real):
        if theirs.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
            continue
        own = by_name.get(theirs.name)
        if own is None and Parameter.VAR_KEYWORD not in kinds:
            yield f"lacks {theirs.name}"
        elif theirs.kind is Parameter.POSITIONAL_OR_KEYWORD and place < len(in_order):
            if in_order[place] != theirs.name:
                yield f"has {in_order[place]} in the place of {theirs.name}"
        if own and theirs.default is not Parameter.empty and own.default is Parameter.empty:
            yield f"requires {theirs.name}"
        elif own and isinstance(theirs.default, bool | int | float | str):
            if own.default != theirs.default:
                yield f"has another default for {theirs.name}"


def callables(name, real, ours):
    if name not in MADE_BY_INIT:
        yield name, real, ours
    for method, own in (
        inspect.getmembers(ours, inspect.isroutine) if isinstance(ours, type) else ()
    ):
        if not method.startswith("_") and inspect.isroutine(theirs := getattr(real, method, None)):
            yield f"{name}.{method}", theirs, own


compared = 0
for package, drop_in, names in PAIRS:
    modules = [importlib.import_module(name) for name in (package, f"runstore.compat.{drop_in}")]
    for name in names.split():
        for path, real, ours in callables(name, *(getattr(module, name) for module in modules)):
            compared += 1
            for fault in faults(real, ours):
                print(f"{package}.{path} {fault}")
for package, drop_in, name, arguments in [
    ("torch.utils.tensorboard", "tensorboard", "SummaryWriter", {}),
    ("tensorboardX", "tensorboardx", "SummaryWriter", {}),
    ("comet_ml", "comet", "Experiment", {"disabled": True}),
    ("wandb", "wandb", "Run", {"mode": "disabled"}),
]:
    ours = importlib.import_module(f"runstore.compat.{drop_in}")
    made = getattr(ours, "init" if name == "Run" else name)(**arguments)
    for attribute in dir(getattr(importlib.import_module(package), name)):
        if not (attribute.startswith("_") or hasattr(made, attribute)):
            print(f"{package}.{name} lacks {attribute}")
real, ours = (importlib.import_module(name) for name in ("wandb", "runstore.compat.wandb"))
for name in ("Artifact", "Audio", "Histogram", "Html", "Image", "Object3D", "Table", "Video"):
    blank = object.__new__(getattr(ours, name))
    for attribute in set(dir(getattr(real, name))) - {"image"}:  # which the constructor sets
        if not (attribute.startswith("_") or hasattr(blank, attribute)):
            print(f"wandb.{name} lacks {attribute}")
print(compared)
