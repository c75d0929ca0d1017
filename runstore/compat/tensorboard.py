"""A drop-in for torch.utils.tensorboard. It needs neither torch nor TensorBoard."""

import os
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import runstore
from runstore.compat import api_keys, log_dirs
from runstore.compat.entries import as_json
from runstore.compat.link import Link
from runstore.compat.unsupported import ignoring, missing, missing_member
from runstore.values.config.plain import plain_config

__all__ = ["SummaryWriter"]

Step = Any  # a number, a one-element tensor, or None for 0


class _Hparams(NamedTuple):
    """What `summary.hparams` returns here, for `add_summary` to put in the config."""

    values: Mapping[str, Any]


class SummaryWriter:
    """Takes the calls of torch's SummaryWriter, and records them as one run for each `log_dir`.

    The same `log_dir` again continues the run, and writers and ranks may share one. `purge_step`
    supersedes what was logged at that step and above. Nothing waits in a queue.
    """

    _disabled = False

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        own = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        self.log_dir = log_dir or os.path.join("runs", own)
        self.purge_step, self.max_queue = purge_step, max_queue
        self.flush_secs, self.filename_suffix = flush_secs, filename_suffix
        self._place = self.get_logdir()
        if "://" not in self._place:
            self._place = os.path.abspath(self._place)
        self._link: Link | None = None
        self._curves: set[str] = set()
        if purge_step is None:
            self._open()
        else:
            self._open().run.rewind(int(purge_step) - 1)

    def get_logdir(self) -> str:
        """Return `log_dir` as text."""
        return os.fspath(self.log_dir)

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log a number."""
        self._curves.add(tag)
        self._log({tag: scalar_value}, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """Log each value as the metric `main_tag/tag` of this run."""
        self._curves.update(f"{main_tag}/{tag}" for tag in tag_scalar_dict)
        self._log({main_tag: tag_scalar_dict}, global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: Step = None, walltime: float | None = None
    ) -> None:
        self._log({tag: text_string}, global_step, walltime)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Step = None, walltime: float | None = None
    ) -> None:
        self._log({tag: runstore.Arrays(tensor)}, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """Add to the run's config, and log the metrics at its latest step.

        A metric that has a curve goes to `summary/KEY`. With `run_name`, or if the config has other
        values already, they make a run of their own.
        """
        link, config = self._open(), api_keys.hidden(plain_config(hparam_dict))
        have = link.run.config
        if not run_name and any(as_json(have.get(k, v)) != as_json(v) for k, v in config.items()):
            run_name = str(time.time())
        if run_name and not link.disabled:
            with SummaryWriter(os.path.join(self._place, run_name)) as own:
                if own._link is link:  # as with run_name="."
                    own._curves = self._curves
                own._add_hparams(config, metric_dict, global_step)
        else:
            self._add_hparams(config, metric_dict, global_step)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log a histogram, by default with 64 bins of one width."""
        import numpy as np

        from runstore.compat import media

        data = media.as_array(values).astype(np.float64).ravel()
        if isinstance(bins, str) and bins == "tensorflow":
            histogram = runstore.Histogram(data, min(max_bins or 64, 64))
        else:
            histogram = media.histogram_of(*np.histogram(data[np.isfinite(data)], bins))
        self._log({tag: histogram}, global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        from runstore.compat import media

        edges = media.as_array([float(min), *map(float, bucket_limits)])
        histogram = media.histogram_of(bucket_counts, edges.clip(float(min), float(max)))
        self._log({tag: histogram}, global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image. uint8 goes from 0 to 255 and all else from 0 to 1. The rest is clipped."""
        from runstore.compat import media

        array = media.as_array(img_tensor)
        span = None if array.dtype == "uint8" else (0, 1)
        image = runstore.Image(array, range=span, layout=dataformats, columns=8)
        self._log({tag: image}, global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        if isinstance(img_tensor, list) and "N" not in dataformats:  # tensorboardX allows it
            dataformats = f"N{dataformats}"
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Step = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Any = None,
    ) -> None:
        """Log an image. The boxes are not drawn, but kept as `tag/boxes` and `tag/labels`."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)
        names = None if labels is None else as_json(labels)
        self._log({tag: {"boxes": box_tensor, "labels": names}}, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Step = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        self._log({tag: runstore.Image(figure, columns=8)}, global_step, walltime)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            for each in figure if isinstance(figure, list) else [figure]:
                pyplot.close(each)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Step = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        """Log an NTCHW array as an animation."""
        from runstore.compat import media

        clip = media.animation_of(media.as_array(vid_tensor), fps)
        self._log({tag: clip}, global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        from runstore.compat import media

        self._log({tag: media.sound_of(snd_tensor, sample_rate)}, global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """Log a batch as one mesh, or without faces as one point cloud."""
        from runstore.compat import media

        points = media.as_array(vertices)
        colors = None if colors is None else media.colors_of(colors)
        shape: object
        if faces is None:
            shape = runstore.PointCloud(points, colors)
        else:
            shape = runstore.Mesh(points, media.as_array(faces).astype("int64"), colors)
        self._log({tag: shape}, global_step, walltime)

    def flush(self) -> None:
        """Do nothing, since what was added has left the process already."""

    def close(self) -> None:
        """Finish the run, if this is its last writer. Adding more opens it again."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if link := self._link:
            log_dirs.leave(link, error)
            self._link = None

    def __getattr__(self, name: str) -> Any:
        return missing_member("SummaryWriter", name, r"add_\w+|export_scalars_to_json")

    @property
    def file_writer(self) -> "_FileWriter":
        return _FileWriter(self)

    @property
    def all_writers(self) -> dict[str, "_FileWriter"]:
        return {self.get_logdir(): self.file_writer}

    def _get_file_writer(self) -> "_FileWriter":
        return self.file_writer

    def _open(self) -> Link:
        if self._link is None:
            self._link, self._prefix = log_dirs.join(self._place, self._disabled)
        return self._link

    def _log(self, values: Mapping[str, Any], step: Step, walltime: float | None) -> None:
        link = self._open()
        if walltime is not None:
            ignoring("SummaryWriter.add_*", walltime=walltime)
        if self._prefix:
            values = {self._prefix: values}
        link.log(values, 0 if step is None else int(step))

    def _add_hparams(self, config: object, metrics: Mapping[str, Any], step: Step) -> None:
        link = self._open()
        link.configure(config)
        metrics = {f"summary/{k}" if k in self._curves else k: v for k, v in metrics.items()}
        self._log(metrics, link.run.step if step is None else step, None)


class _FileWriter:
    """Stands for torch's FileWriter, through which Lightning and others log hyperparameters."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer
        self.get_logdir, self.flush = writer.get_logdir, writer.flush

    def add_summary(self, summary: Any, global_step: Step = None, walltime: Any = None) -> None:
        if isinstance(summary, _Hparams):
            self._writer._open().configure(summary.values)
        else:
            missing("FileWriter", "add_summary")()

    def __getattr__(self, name: str) -> Any:
        return missing_member("FileWriter", name, r"add_\w+")


def _hparams(hparam_dict: Any = None, *rest: Any, **more: Any) -> tuple[_Hparams, ...]:
    return _Hparams({}), _Hparams(hparam_dict or {}), _Hparams({})


def __getattr__(name: str) -> Any:
    known = {"SummaryWriter": SummaryWriter, "hparams": _hparams}
    return missing("torch.utils.tensorboard", name, known)
