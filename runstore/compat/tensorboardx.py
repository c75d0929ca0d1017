"""A drop-in for tensorboardX, whose arguments differ a little from torch's."""

import json
import os
import time
from collections.abc import Mapping
from typing import Any

from runstore.compat import tensorboard
from runstore.compat.tensorboard import Step
from runstore.compat.unsupported import missing

__all__ = ["SummaryWriter"]
__version__ = "2.6.5"  # whose interface this follows


class SummaryWriter(tensorboard.SummaryWriter):
    """As `runstore.compat.tensorboard.SummaryWriter`, with tensorboardX's arguments."""

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        comet_config: Any = None,
        **ignored: Any,
    ) -> None:
        self._disabled = not write_to_disk
        folder = logdir or log_dir
        super().__init__(folder, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self.logdir = self.log_dir
        self.scalar_dict: dict[str, list[list[Any]]] = {}  # what `add_scalars` was given

    def add_scalar(  # type: ignore[override]
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: float | None = None,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        """Log a number."""
        super().add_scalar(tag, scalar_value, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """Log the values, and remember them for `export_scalars_to_json`."""
        super().add_scalars(main_tag, tag_scalar_dict, global_step, walltime)
        step = None if global_step is None else int(global_step)
        for tag, value in tag_scalar_dict.items():
            points = self.scalar_dict.setdefault(os.path.join(self.get_logdir(), main_tag, tag), [])
            number = float(value.item() if hasattr(value, "item") else value)
            points.append([time.time() if walltime is None else walltime, step, number])

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Write what `add_scalars` was given since the last export, as [time, step, value]."""
        with open(path, "w") as file:
            json.dump(self.scalar_dict, file)
        self.scalar_dict = {}

    def add_hparams(  # type: ignore[override]
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """Add to the run's config, or with `name` make a run of their own."""
        super().add_hparams(hparam_dict, metric_dict, None, name, global_step)

    def add_image_with_boxes(  # type: ignore[override]
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
        labels: Any = None,
        **ignored: Any,
    ) -> None:
        """Log an image, and its boxes beside it."""
        arguments = tag, img_tensor, box_tensor, global_step, walltime
        super().add_image_with_boxes(*arguments, dataformats=dataformats, labels=labels)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Step = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """Log an array of that layout as an animation."""
        from runstore.compat import media

        clips = media.as_array(vid_tensor).transpose([dataformats.index(x) for x in "NTCHW"])
        super().add_video(tag, clips, global_step, fps, walltime)


def __getattr__(name: str) -> Any:
    known = {"SummaryWriter": SummaryWriter, "hparams": tensorboard.hparams}
    return missing("tensorboardX", name, known)
