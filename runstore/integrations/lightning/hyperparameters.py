"""The hyperparameters in a Lightning checkpoint, which may be any object that pickles."""

from collections.abc import Mapping, Sequence
from typing import Any

from runstore.errors import Error, warn
from runstore.values.state.tree import check_data

_HOLDERS = ("hyper_parameters", "datamodule_hyper_parameters")
_CLASSES = ("hparams_type", "datamodule_hparams_type")  # of OmegaConf's containers


def storable(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that need pickle. A resume does not read them, so that is no error.

    Any other state that is not plain data is an error: Lightning loads from a dict, and there is no
    live object in it to take a class from.
    """
    kept = {key: value for key, value in checkpoint.items() if key not in _CLASSES}
    for holder in _HOLDERS:
        if isinstance(values := _unwrapped(kept.get(holder)), dict):
            kept[holder] = {key: value for key, value in values.items() if _is_data(value)}
            if lost := [str(key) for key in values if key not in kept[holder]]:
                warn(
                    f"checkpoints leave out the hyperparameters {', '.join(lost)}, which are not "
                    "plain data: give them to load_from_checkpoint() yourself"
                )
    check_data("the checkpoint", kept)
    return kept


def _unwrapped(value: Any) -> Any:
    """With OmegaConf's containers as plain ones."""
    if type(value).__module__.startswith("omegaconf") or type(value) is dict:
        if isinstance(value, Mapping):
            return {key: _unwrapped(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [_unwrapped(item) for item in value]
    return value


def _is_data(value: Any) -> bool:
    if value is None or type(value) in (bool, int, float, str):
        return True
    try:
        check_data("a hyperparameter", value)
    except Error:
        return False
    return True
