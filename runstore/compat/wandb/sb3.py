"""wandb.integration.sb3: the callback for Stable-Baselines3."""

import os
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from runstore.compat.unsupported import warn_once
from runstore.compat.wandb import current
from runstore.compat.wandb.watching import CHOICES
from runstore.errors import InvalidError


class WandbCallback(BaseCallback):
    """Records a model's settings as the config, logs histograms of its policy, and saves it.

    The model is saved as `model.zip`, in `model_save_path` and in the run: when training ends, and
    every `model_save_freq` calls. The metrics come through `init(sync_tensorboard=True)`.
    """

    def __init__(
        self,
        verbose: int = 0,
        model_save_path: str | os.PathLike[str] | None = None,
        model_save_freq: int = 0,
        gradient_save_freq: int = 0,
        log: str | None = "all",
    ) -> None:
        super().__init__(verbose)
        current.needed("integration.sb3.WandbCallback()")
        if model_save_freq and model_save_path is None:
            raise InvalidError("model_save_freq needs model_save_path, the folder to save in")
        if log not in CHOICES:
            warn_once(f"WandbCallback takes log={log!r} as 'all': it is none of {CHOICES}")
        self.log = log if log in CHOICES else "all"
        self.model_save_path, self.model_save_freq = model_save_path, model_save_freq
        self.gradient_save_freq = gradient_save_freq
        self._watched: tuple[Any, Any] | None = None  # the run and the policy
        if model_save_path is not None:
            os.makedirs(model_save_path, exist_ok=True)
            self.path = os.path.join(model_save_path, "model.zip")

    def save_model(self) -> None:
        """Save the model at `path`, and store that file in the run."""
        self.model.save(self.path)
        current.needed("save()").save(self.path, self.model_save_path, policy="now")

    def _init_callback(self) -> None:
        run = current.needed("integration.sb3.WandbCallback()")
        settings: dict[str, Any] = {"algo": type(self.model).__name__}
        settings |= {key: x for key, x in vars(self.model).items() if not key.startswith("_")}
        run.config.setdefaults(
            {key: x if type(x) in (int, float) else str(x) for key, x in settings.items()}
        )
        model, policy = self.model, self.model.policy

        def log(histograms: Mapping[str, Any]) -> None:
            run._record(histograms, model.num_timesteps)  # which is the step of the metrics

        if self.gradient_save_freq > 0 and not run.disabled and self._watched != (run, policy):
            run._watches.add([policy], self.log, self.gradient_save_freq, None, log)
            self._watched = run, policy

    def _on_step(self) -> bool:
        if self.model_save_freq > 0 and self.n_calls % self.model_save_freq == 0:
            self.save_model()
        return True  # false would stop the training

    def _on_training_end(self) -> None:
        if self.model_save_path is not None:
            self.save_model()
