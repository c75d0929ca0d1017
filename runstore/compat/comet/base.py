"""What all of Comet's kinds of experiment can do."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import runstore
from runstore.compat import api_keys
from runstore.compat.entries import as_json
from runstore.compat.link import Link
from runstore.compat.names import as_id
from runstore.compat.unsupported import ignoring, missing, missing_member, warn_once
from runstore.values.config.plain import plain_config

_OTHERS = r"(create|disable|display|get|log|register|send|set|stop|unregister)_\w+"

_latest: "CometExperiment | None" = None


class CometExperiment:
    """Takes the calls of Comet's experiments, and records them as a run whose id is the key.

    Metrics go to the latest step that was given, else to the epoch, and else are numbered in
    turn. Parameters are the config, and assets are files.
    """

    def __init__(
        self,
        api_key: str | None,
        project: str | None,
        key: str | None,
        resume: str,
        options: Mapping[str, Any],
    ) -> None:
        global _latest
        api_keys.note(api_key)
        if before := running():
            before.end()
        disabled = options.get("disabled")
        self.disabled = bool(_is_set("COMET_AUTO_LOG_DISABLE") if disabled is None else disabled)
        key = key or os.environ.get("COMET_EXPERIMENT_KEY")
        self.id: str = key or os.urandom(16).hex()
        project = project or os.environ.get("COMET_PROJECT_NAME")
        name = options.get("name") or os.environ.get("COMET_START_EXPERIMENT_NAME")
        self._link = Link(
            project,
            as_id(self.id),
            alone=not key,
            by_id_alone=True,
            resume=resume,
            name=name,
            capture=_capture_of(options),
            disabled=self.disabled,
        )
        self.project_name, self.workspace = self._link.project, options.get("workspace")
        self.url, self.run_id = "", self.id
        self.context: str | None = None
        self.curr_step: int | None = None
        self.curr_epoch: Any = None
        self.ended = False
        self.params: dict[str, Any] = {}  # these three have what this object was last given
        self.metrics: dict[str, Any] = {}
        self.others: dict[str, Any] = {}
        self._counts: dict[str, int] = {}  # by key, the next step for values that have none
        self._tags: list[str] = []
        if self._link.run.resumed:
            self._tags += runstore.open(self._link.store).run(self._link.id).tags
        self.add_tags(options.get("tags") or ())
        _latest = self

    @property
    def alive(self) -> bool:
        """Whether it records."""
        return not (self.ended or self.disabled)

    @property
    def name(self) -> str:
        """The run's name."""
        return self._link.name

    @property
    def tags(self) -> set[str]:
        """The run's tags."""
        return set(self._tags)

    def get_key(self) -> str:
        return self.id

    def get_name(self) -> str:
        return self.name

    def set_name(self, name: str) -> None:
        self._link.edit(name=str(name))

    def add_tag(self, tag: str) -> None:
        self.add_tags([tag])

    def add_tags(self, tags: Iterable[str]) -> None:
        if new := [str(tag) for tag in ([tags] if isinstance(tags, str) else tags)]:
            self._tags = list(dict.fromkeys([*self._tags, *new]))
            self._link.edit(tags=self._tags)

    def get_tags(self) -> list[str]:
        return list(self._tags)

    def set_step(self, step: Any) -> None:
        if step is not None:
            self.curr_step = int(step)

    def set_epoch(self, epoch: Any) -> None:
        """Set the current epoch, and log it as `epoch` if it has changed."""
        if epoch is not None and epoch != self.curr_epoch:
            self.curr_epoch = epoch
            self._log({"epoch": epoch})

    def log_current_epoch(self, value: Any) -> None:
        self.set_epoch(value)

    def log_epoch_end(self, epoch_cnt: Any, step: Any = None) -> None:
        self.set_step(step)
        self.set_epoch(epoch_cnt)

    def log_metric(
        self,
        name: str,
        value: Any,
        step: Any = None,
        epoch: Any = None,
        include_context: bool = True,
    ) -> None:
        """Log one value."""
        self.log_metrics({name: value}, None, step, epoch, include_context)

    def log_metrics(
        self,
        dic: Mapping[str, Any],
        prefix: str | None = None,
        step: Any = None,
        epoch: Any = None,
        include_context: bool = True,
    ) -> None:
        """Log values, and make `step` and `epoch` the current ones."""
        values = dic if prefix is None else {f"{prefix}_{k}": v for k, v in dic.items()}
        if epoch is not None and "epoch" in values and not (include_context and self.context):
            self.curr_epoch = epoch  # the script logs it itself
        self.log_epoch_end(epoch, step)
        if include_context and self.context:
            values = {self._in_context(name): value for name, value in values.items()}
        self.metrics.update(values)
        self._log(values)

    def get_metric(self, name: str) -> Any:
        for key in (self._in_context(name), name):
            if (value := self._link.last(key)) is not None:
                return value
        raise KeyError(name)

    def log_parameter(self, name: str, value: Any, step: Any = None) -> None:
        self.log_parameters({name: value}, step=step)

    def log_parameters(
        self,
        parameters: Any,
        prefix: str | None = None,
        step: Any = None,
        nested_support: Any = True,
    ) -> None:
        """Add to the run's config."""
        self.set_step(step)
        before = prefix + "_" * (prefix[-1] not in "_:-+./|") if prefix else ""
        values = {self._in_context(before + k): v for k, v in plain_config(parameters).items()}
        self.params.update(values)
        self._link.configure(values)

    def get_parameter(self, name: str) -> Any:
        return self._link.run.config[self._in_context(name)]

    def log_other(self, key: str, value: Any) -> None:
        self.log_others({key: value})

    def log_others(self, dictionary: Mapping[str, Any]) -> None:
        """Add the values to the config, under `other`."""
        self.others.update(dictionary)
        if "Name" in dictionary:
            self.set_name(dictionary["Name"])
        if others := {key: value for key, value in dictionary.items() if key != "Name"}:
            self._link.configure({"other": others})

    def get_other(self, name: str) -> Any:
        return self.name if name == "Name" else self._link.run.config["other"][name]

    def log_text(self, text: Any, step: Any = None, metadata: Any = None) -> None:
        """Log text under the key `text`."""
        self._log_value("text", str(text), step, metadata)

    def log_html(self, html: str, clear: bool = False) -> None:
        self._log({"html": html})

    def log_image(
        self,
        image_data: Any,
        name: str | None = None,
        overwrite: bool = False,
        image_format: str = "png",
        image_scale: float = 1.0,
        image_shape: Any = None,
        image_colormap: Any = None,
        image_minmax: Any = None,
        image_channels: str = "last",
        copy_to_tmp: bool = True,
        step: Any = None,
        annotations: Any = None,
        metadata: Any = None,
    ) -> None:
        """Log an image under `name`, or else under its file's name."""
        from runstore.compat import media

        ignoring("Experiment.log_image", image_colormap=image_colormap, annotations=annotations)
        name = name or (Path(image_data).name if media.is_path(image_data) else "image")
        if image_shape is not None:
            image_data = media.as_array(image_data).reshape(image_shape)
        picture = media.picture_of(image_data, image_channels == "first", image_minmax)
        self._log_value(name, picture, step, metadata)

    def log_figure(
        self,
        figure_name: str | None = None,
        figure: Any = None,
        overwrite: bool = False,
        step: Any = None,
        metadata: Any = None,
        format: str = "auto",
    ) -> None:
        if figure is None and not isinstance(figure_name, str | None):
            figure_name, figure = None, figure_name
        figure = sys.modules.get("matplotlib.pyplot") if figure is None else figure
        self._log_value(figure_name or "figure", figure, step, metadata)

    def log_histogram_3d(
        self,
        values: Any,
        name: str | None = None,
        step: Any = None,
        epoch: Any = None,
        metadata: Any = None,
        **ignored: Any,
    ) -> None:
        """Log a histogram of the values."""
        self.log_epoch_end(epoch, step)
        self._log_value(name or "histogram", runstore.Histogram(values), step, metadata)

    def log_asset(
        self,
        file_data: Any,
        file_name: str | None = None,
        overwrite: bool = False,
        copy_to_tmp: bool = True,
        step: Any = None,
        metadata: Any = None,
    ) -> None:
        """Store a file, or what an open file holds."""
        from runstore.compat import media

        own = file_data if media.is_path(file_data) else getattr(file_data, "name", "asset")
        source = file_data if media.is_path(file_data) else media.content_of(file_data)
        self._save(source, file_name or Path(str(own)).name, overwrite, step, metadata)

    def log_asset_data(
        self,
        data: Any,
        name: str | None = None,
        overwrite: bool = False,
        step: Any = None,
        metadata: Any = None,
        file_name: str | None = None,
        epoch: Any = None,
    ) -> None:
        if not isinstance(data, bytes):
            data = api_keys.hidden(data if isinstance(data, str) else as_json(data)).encode()
        self._save(data, name or file_name or "data", overwrite, step, metadata)

    def log_asset_folder(
        self,
        folder: str | os.PathLike[str],
        step: Any = None,
        log_file_name: bool | None = None,
        recursive: bool = False,
        metadata: Any = None,
        copy_to_tmp: bool = True,
    ) -> None:
        for file in sorted(Path(folder).glob("**/*" if recursive else "*")):
            if file.is_file():
                name = file.relative_to(Path(folder).parent).as_posix()
                self._save(file, name if log_file_name else file.name, False, step, metadata)

    def log_model(
        self,
        name: str,
        file_or_folder: Any,
        file_name: str | None = None,
        overwrite: bool = False,
        metadata: Any = None,
        copy_to_tmp: bool = True,
        prepend_folder_name: bool = True,
    ) -> None:
        """Store a file or folder under `models/NAME/`."""
        own = Path(file_or_folder).name if isinstance(file_or_folder, str | Path) else "model"
        self.log_asset(
            file_or_folder, f"models/{name}/{file_name or own}", overwrite, True, None, metadata
        )

    def get_callback(self, framework: str, *arguments: Any, **keywords: Any) -> Any:
        """Warn, and give a callback that logs nothing and lets training go on."""
        return missing("comet_ml.callbacks", framework)()

    def get_keras_callback(self) -> Any:
        return self.get_callback("keras")

    @contextmanager
    def context_manager(self, context: str) -> Iterator[Self]:
        """Begin the names of metrics and parameters with `context` and "_" inside the block."""
        outer, self.context = self.context, context
        try:
            yield self
        finally:
            self.context = outer

    def train(self) -> Any:
        """Enter the context "train"."""
        return self.context_manager("train")

    def validate(self) -> Any:
        """Enter the context "validate"."""
        return self.context_manager("validate")

    def test(self) -> Any:
        """Enter the context "test"."""
        return self.context_manager("test")

    def flush(self, timeout: float | None = None) -> bool:
        """Make all that was logged durable."""
        if self._link.is_open:
            self._link.run.flush()
        return True

    def end(self) -> None:
        """Finish the run. Logging more opens it again."""
        self._link.finish()
        self.ended = True

    def __internal_api__log_parameters__(self, parameters: Any, **more: Any) -> None:
        """This and the next two are what Lightning and Transformers call."""
        self.log_parameters(parameters, more.get("prefix"), more.get("step"))

    def __internal_api__log_metrics__(self, dic: Mapping[str, Any], **more: Any) -> None:
        self.log_metrics(dic, more.get("prefix"), more.get("step"), more.get("epoch"))

    def __internal_api__set_model_graph__(self, graph: Any, **more: Any) -> None:
        self.set_model_graph(graph)

    def __getattr__(self, name: str) -> Any:
        return missing_member("Experiment", name, _OTHERS)

    def _in_context(self, name: str) -> str:
        return f"{self.context}_{name}" if self.context else name

    def _log(self, values: Mapping[str, Any]) -> None:
        if (step := self.curr_epoch if self.curr_step is None else self.curr_step) is not None:
            self._link.log(values, int(step))
            return
        for name, value in values.items():
            if (key := str(name)) not in self._counts:
                past = self._link.run.history(key) if self._link.run.resumed else []
                self._counts[key] = max((step + 1 for step, _ in past), default=0)
            self._link.log({key: value}, self._counts[key])
            self._counts[key] += 1

    def _log_value(self, key: str, value: Any, step: Any, metadata: Any) -> None:
        self.set_step(step)
        self._log({key: value, f"{key}/metadata": as_json(metadata) if metadata else None})

    def _save(self, source: Any, name: str, overwrite: bool, step: Any, metadata: Any) -> None:
        """Store an asset. As in Comet, it replaces one of its name only with `overwrite`."""
        self.set_step(step)
        if not isinstance(source, bytes) and not os.path.exists(source):
            warn_once(f"the asset {os.fspath(source)!r} does not exist")
            return
        name = self._link.free_name(name, overwrite)
        self._link.save(source, name)
        if metadata:
            self._link.save(api_keys.hidden(as_json(metadata)).encode(), f"{name}.metadata.json")


def running() -> CometExperiment | None:
    """The experiment that this process started last, unless it has ended."""
    return _latest if _latest and _latest._link.is_owner else None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _capture_of(options: Mapping[str, Any]) -> list[str]:
    """Choose what to capture. What a script keeps from Comet is kept from the store too."""
    switches = {
        "provenance": ("log_git_patch", "log_git_metadata"),
        "source": ("log_code",),
        "console": ("auto_output_logging",),
        "system": ("log_env_details",),
    }
    return [name for name, own in switches.items() if all(options.get(x) is not False for x in own)]
