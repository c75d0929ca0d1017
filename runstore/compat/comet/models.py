"""The `log_model` functions of comet_ml.integration, which store a model as a file."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from runstore.compat.comet.base import CometExperiment

_SUFFIXES = {"joblib": "joblib", "cloudpickle": "cpkl"}


def log_torch_model(
    experiment: CometExperiment,
    model: Any,
    model_name: str,
    metadata: Any = None,
    pickle_module: Any = None,
    **torch_save_args: Any,
) -> None:
    """Store a module's state dict, or a dict of your own, as `torch.save` writes it."""
    import torch

    state = model if isinstance(model, Mapping) else model.state_dict()
    options = torch_save_args | ({"pickle_module": pickle_module} if pickle_module else {})
    write = partial(torch.save, state, **options)
    _log(experiment, model_name, "comet-torch-model.pth", write, metadata)


def log_sklearn_model(
    experiment: CometExperiment,
    model_name: str,
    model: Any,
    metadata: Any = None,
    persistence_module: Any = None,
    **scikit_learn_dump_kwargs: Any,
) -> None:
    """Store an estimator, or the best one of a search, by default as joblib writes it."""
    module = persistence_module or import_module("joblib")
    best = getattr(model, "best_estimator_", None)
    write = partial(module.dump, model if best is None else best, **scikit_learn_dump_kwargs)
    file_name = f"comet-sklearn-model.{_SUFFIXES.get(module.__name__, 'pkl')}"
    _log(experiment, model_name, file_name, write, metadata)


def _log(
    experiment: CometExperiment,
    model_name: str,
    file_name: str,
    write: Callable[[IO[bytes]], None],
    metadata: Any,
) -> None:
    with tempfile.TemporaryDirectory(prefix="runstore-") as folder:
        with (path := Path(folder, file_name)).open("wb") as file:
            write(file)
        experiment.log_model(model_name, path, f"model-data/{file_name}", metadata=metadata)
