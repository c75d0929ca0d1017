"""What stands in for the parts of a real package that a drop-in lacks.

The rule: something unsupported may lose a log line, with a warning, but may never change what the
script trains or saves. So only the names that are listed here as loggers do nothing. Any other
name can be imported and passed around, and raises when the script relies on it.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn, Self, TypeVar

from runstore import errors
from runstore.errors import NoAttributeError, UnsupportedError

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class _Logger:
    """A function or class that only logs, and so can do nothing."""

    base: str | None = None  # of a callback: the framework's class, which lets training go on
    returns: str | None = None  # of a wrapper: the name of its first argument, which it gives back
    saves: tuple[str, int, bool] | None = None  # name, position and default of a switch that saves

    def base_class(self) -> Any:
        """The class that `base` names, or None. A framework that is not installed needs none."""
        with suppress(ImportError):
            return self.base and _load(self.base)
        return None


class CatBoostCallback:
    """A callback for CatBoost, which has no base class for them, that lets training go on."""

    def after_iteration(self, info: object) -> bool:
        return True


_KERAS = "keras.callbacks:Callback"
_XGBOOST = "xgboost.callback:TrainingCallback"

# The keys of these tables are regular expressions in which a dot also stands for any submodules,
# since the real packages offer one thing under several paths.
_IMPLEMENTED = {
    "wandb.sb3.WandbCallback": "runstore.compat.wandb.sb3:WandbCallback",
    "comet_ml.pytorch.log_model": "runstore.compat.comet.models:log_torch_model",
    "comet_ml.sklearn.log_model": "runstore.compat.comet.models:log_sklearn_model",
}
_LOGGERS = {
    "wandb.keras.WandbCallback": _Logger(_KERAS, saves=("save_model", 6, True)),
    "wandb.keras.(WandbMetricsLogger|WandbEvalCallback)": _Logger(_KERAS),
    "wandb.xgboost.WandbCallback": _Logger(_XGBOOST, saves=("log_model", 0, False)),
    "wandb.catboost.WandbCallback": _Logger(f"{__name__}:CatBoostCallback"),
    "wandb.(catboost|lightgbm).log_summary": _Logger(saves=("save_model_checkpoint", 2, False)),
    "wandb.ultralytics.add_wandb_callback": _Logger(
        returns="model", saves=("enable_model_checkpointing", 2, False)
    ),
    "comet_ml.callbacks.(tf-|tensorflow-)?keras": _Logger(_KERAS),
    "comet_ml.callbacks.xgboost": _Logger(_XGBOOST),
    "comet_ml.gymnasium.CometLogger": _Logger(returns="env"),
} | dict.fromkeys(
    (
        "wandb.(lightgbm|xgboost).wandb_callback",
        r"wandb.(sklearn.plot_\w+|plots?.\w+|plot_table|visualize)",
        "wandb.(cohere|diffusers|huggingface|openai).autolog",
        "wandb.(gym.monitor|profiler.trace|tensorboard.(log|patch|unpatch)|tensorflow.log)",
        "wandb.(api.viewer|ensure_configured|sagemaker_auth|telemetry.context)",
        "wandb.env.set_(entity|project)",
        "wandb.(Bokeh|BoundingBoxes2D|Classes|Graph|ImageMask|Trace|WBTraceTree|box3d)",
        r"wandb.((Eval|Joined|Partitioned)Table|Molecule(.from_\w+)?)",
        r"wandb.(Run.)?pin_config_keys|wandb.Run.(display|get_\w+_url|status|to_html|write_logs)",
        "wandb.Artifact.(delete|finalize|unlink|verify)",
        "wandb.(Audio|Histogram|Html|Image|Object3D|Plotly|Table|Video).("
        r"(seq_)?to_json|all_(boxes|captions|masks)|add_computed_columns|bind_to_run|captions|cast"
        "|durations|encode|file_is_set|get_media_subdir|guess_mode|has_been_logged|index_ref"
        "|inject_head|is_bound|path_is_reference|sample_rates|set_[fp]k|with_suffix)",
        "comet_ml.(Box|ConfusionMatrix|Embedding|Histogram|Layer|Polygon)",
        "comet_ml.(callbacks.lightgbm|config.save|error_mode|get_api_key|init_onprem|pytorch.watch)",
        r"Experiment.log_(audio|code|confusion_matrix|curve|dataframe_profile|dataset_\w+"
        r"|dependency|embedding|html_url|notebook|optimization|points_3d|remote_\w+|system_info"
        "|table|tensor(board|flow)_folder|video)",
        "Experiment.set_(cmd_args|code|filename|model_graph|(os|pip)_packages)",
        "Experiment.(clean|create_(confusion_matrix|embedding_image|symlink)|disable_mp"
        "|display(_project)?|(un)?register_callback|register_model|send_notification|stop_early)",
        r"SummaryWriter.(add_(custom_scalars\w*|embedding|\w*graph|pr_curve\w*)|use_metadata)",
        r"FileWriter.(add_\w+|close|reopen)",
        r"(torch.tensorboard|tensorboardX).(FileWriter|GlobalSummaryWriter(.getSummaryWriter)?"
        r"|TorchVis|Event|HistogramProto|SessionLog|Summary(.Value|.Image|Metadata)?"
        r"|summary.(audio|custom_scalars|(histogram|image|pr_curve)\w*|mesh|scalar|text|video))",
    ),
    _Logger(),
)
# Attributes that describe the tracker's own server or files. They warn, and are empty.
_EMPTY = dict.fromkeys(
    (
        r"wandb.Run.sync_dir|wandb.Api\(\).(api_key|default_entity|settings|viewer)",
        "wandb.api.default_entity",
        r"wandb.Artifact.((digest|linked|source)\w*|(created|updated)_at|(distributed_)?id"
        "|collection|commit_hash|entity|history_step|incremental|is_link|project|qualified_name"
        "|state|tags|ttl|url|use_as)",
        r"wandb.(Audio|Histogram|Html|Image|Object3D|Plotly|Table|Video).(EXTS|SUPPORTED_\w+"
        "|format|log_mode)",
        r"Experiment.((auto|autolog|log_env|log_git|offline)_\w+|api_key|config|filename"
        "|display_summary_level|distributed_node_identifier|focus_link|log_graph|optimizer"
        "|parse_args|project_id|(start|stop)_time)",
    ),
    True,
)
# Making one of these changes nothing, so it is its methods that raise.
_CLIENTS = {"wandb.Api|comet_ml.API": True}
# Scripts test these to learn whether the package is there, and whether they may log.
_TRUE = {"wandb.(agent|api.api_key|controller|sweep)": True}
_ADVICE = {
    r"wandb.(agent|controller|sweep)|comet_ml.Optimizer": (
        "Call the training function in a loop of your own, with a run for each configuration"
    ),
    r"wandb.Api\(\).artifact": "Call use_artifact() of an open run",
    r"(wandb.Api|comet_ml.API)\(\).\w+|comet_ml.APIExperiment": (
        "Read the runs with runstore.open()"
    ),
    "wandb.Artifact.(checkout|files?|get|get_entry|get_path|manifest)": (
        "Call the artifact's download(), and read the files in the folder that it returns"
    ),
    "wandb.keras.WandbModelCheckpoint": "Use keras.callbacks.ModelCheckpoint",
    "wandb.fabric.WandbLogger": "Use lightning.pytorch.loggers.WandbLogger",
    "comet_ml.Artifact|Experiment.log_artifact": "Store the files with log_asset()",
    "comet_ml.load_model|Experiment.get_artifact": (
        "Write out the file with runstore.open().run(KEY).export_file(NAME, PATH), and load that"
    ),
}

warned: set[str] = set()


def warn_once(message: str) -> None:
    """Warn, unless this process has given that warning before."""
    errors.warn_once(warned, message)


def ignoring(call: str, **arguments: object) -> None:
    """Warn of each argument that was given, and whose meaning is lost. It must only affect logs."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            warn_once(f"{call}({name}=...) is not supported, and the argument is ignored")


def refuse(what: str, advice: str | None = None) -> NoReturn:
    """Raise for something unsupported that the script may depend on.

    It warns too, since scripts often catch every error of their tracker and go on without it.
    """
    advice = advice or _look_up(_ADVICE, what) or "Take it out of the script"
    message = (
        f"{what} is not supported, and skipping it could change what the script trains or saves. "
        f"{advice}, or run the script with the real package."
    )
    warn_once(message)
    raise UnsupportedError(message)


def missing(owner: str, name: str, known: Mapping[str, Any] | None = None) -> Any:
    """Give what stands for a name that a module lacks, for the module's `__getattr__`.

    `known` has the names that do work, under whatever submodule a script looks for them. Python
    and its tools probe for private names, which raise.
    """
    if known and name in known:
        return known[name]
    if name.startswith("_"):
        raise NoAttributeError(f"{owner} has no attribute {name!r}")
    path = f"{owner}.{name}"
    if re.search(r"(Error|Exception|\.(errors|exceptions)\.[A-Z]\w*)$", path):
        return type(name, (Exception,), {})  # for an except clause
    if home := _look_up(_IMPLEMENTED, path):
        return _load(home)
    if _look_up(_EMPTY, path):
        warn_once(f"{path} is not supported, and is empty")
        return Nothing()
    return Unsupported(path, known)


def missing_member(owner: str, name: str, others: str) -> Any:
    """Give what stands for a name that an object lacks, for the object's `__getattr__`.

    Scripts tell objects apart with `hasattr`, so only the names that are listed here exist, and
    those that match the pattern `others`.
    """
    path = f"{owner}.{name}"
    if not (re.fullmatch(others, name) or _look_up(_LOGGERS, path) or _look_up(_EMPTY, path)):
        raise NoAttributeError(f"{owner} has no attribute {name!r}")
    return missing(owner, name)


class Unsupported(ModuleType):
    """Stands for a module, class, function or value that the drop-in lacks.

    Calling a logger warns once and does nothing. Calling anything else raises, and so does using
    it as a value.
    """

    def __init__(self, name: str, known: Mapping[str, Any] | None = None) -> None:
        super().__init__(name)
        self._known = known

    def __getattr__(self, name: str) -> Any:
        return missing(self.__name__, name, self._known)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if _look_up(_CLIENTS, self.__name__):
            return Unsupported(re.sub(r"\..*\.", ".", self.__name__) + "()")
        logger = self._skip(arguments, keywords)
        if logger.returns:
            return arguments[0] if arguments else keywords[logger.returns]
        return (logger.base_class() or Nothing)()

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """Give the class that a script's subclass gets as its base."""
        logger = _look_up(_LOGGERS, self.__name__)
        base = (logger and logger.base_class()) or object

        def start(instance: object, /, *arguments: Any, **keywords: Any) -> None:
            self._skip(arguments, keywords)
            base.__init__(instance)

        members: dict[str, Callable[..., Any]] = {"__init__": start}
        if not logger or logger.returns:  # even if the subclass never calls that __init__
            members["__new__"] = self._refuse
        return (type(self.__name__.rpartition(".")[2], (base,), members),)

    def __bool__(self) -> bool:
        """Modules, classes and functions are true. An unknown name may be a value that is not."""
        is_class = re.search(r"\.[A-Z]+[a-z]\w*$", self.__name__)
        tables: list[Mapping[str, object]] = [_LOGGERS, _CLIENTS, _TRUE]
        if not (self.__spec__ or is_class or any(_look_up(x, self.__name__) for x in tables)):
            self._refuse()
        return True

    def _refuse(self, /, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse(self.__name__)

    __iter__ = __len__ = __getitem__ = __enter__ = __exit__ = _refuse

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __or__(self, other: object) -> Any:
        return Any  # in an annotation

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"<{self.__name__}, which runstore does not support>"

    def _skip(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> _Logger:
        """Warn that a call does nothing, or raise if it would have done more than log."""
        if not (logger := _look_up(_LOGGERS, self.__name__)):
            self._refuse()
        if logger.saves:
            name, position, default = logger.saves
            if arguments[position] if position < len(arguments) else keywords.get(name, default):
                advice = f"Pass {name}=False and have the script save the model"
                refuse(f"{self.__name__}({name}=True)", advice)
        warn_once(f"{self.__name__} is not supported, and does nothing")
        return logger


class Nothing:
    """The result of a logger that did nothing. It is false and empty, and absorbs any call."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> Self:
        return self

    __getitem__ = __enter__ = __call__

    def __setitem__(self, *arguments: Any) -> None:
        pass

    __exit__ = __setitem__

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<the result of a call that runstore does not support>"


def _look_up(table: Mapping[str, _Entry], path: str) -> _Entry | None:
    for pattern, entry in table.items():
        if re.fullmatch(pattern.replace(".", r"\.(?:\w+\.)*"), path):
            return entry
    return None


def _load(home: str) -> Any:
    module, _, name = home.partition(":")
    return getattr(import_module(module), name)
