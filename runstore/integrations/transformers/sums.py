"""The running sums behind what the Trainer logs, which its own checkpoints leave out.

`loss` is a mean since the last log, and `train_loss` one over the call of `train()`. TRL has more
such means, and a count of tokens. All are private attributes, and any that is missing is skipped.
"""

import inspect
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from runstore.errors import StorageError
from runstore.values import output_files

_NUMBERS = ("_total_loss_scalar", "_globalstep_last_logged", "_total_train_tokens")


class Sums:
    """Takes one process's sums from a trainer, and puts them back."""

    def __init__(self, trainer: Any) -> None:
        """Make it as training begins."""
        self._trainer = trainer
        self._since = trainer.state.global_step  # the step from which the total counts
        self._earlier = 0.0  # the part of the total that the trainer does not have

    @classmethod
    def of_caller(cls, state: Any) -> "Sums | None":
        """Find the trainer that is calling a callback with `state`, as it does not pass itself."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self")
            if getattr(owner, "__dict__", {}).get("state") is state and hasattr(owner, "_tr_loss"):
                return cls(owner)
        return None

    def mean_loss(self) -> float:
        """Return `train_loss` over all attempts, once training is over."""
        steps = self._trainer.state.global_step - self._since
        return float((self._earlier + self._trainer._total_loss_scalar) / max(steps, 1))

    def take(self) -> dict[str, Any]:
        """Return the sums as plain data."""
        trainer = self._trainer
        numbers = {name: getattr(trainer, name) for name in _NUMBERS if hasattr(trainer, name)}
        numbers["_total_loss_scalar"] += self._earlier
        return {
            "since": self._since,
            "window": trainer._tr_loss.item(),
            "numbers": numbers,
            "metrics": {mode: dict(window) for mode, window in self._metrics().items()},
        }

    def put_back(self, saved: dict[str, Any]) -> None:
        """Go on from the sums that `take` gave."""
        self._since = saved["since"]
        self._trainer._tr_loss.fill_(saved["window"])
        for name in _NUMBERS & saved["numbers"].keys():
            setattr(self._trainer, name, saved["numbers"][name])
        for mode, window in saved["metrics"].items():
            self._metrics()[mode] = defaultdict(list, window)

    def write(self) -> None:
        """Add the sums to the folder that the Trainer has just saved, if they can be."""
        with suppress(StorageError, OSError, TypeError):  # they are not worth the training
            if (file := self._file()).parent.is_dir():
                content = json.dumps([self._identity(), self.take()], default=float)
                output_files.write(file, [content.encode()])

    def read(self) -> None:
        """Put back the sums in the folder that the Trainer has resumed from, if it has any."""
        try:
            identity, saved = json.loads(self._file().read_bytes())
        except (OSError, ValueError):
            return
        if identity == self._identity():
            self.put_back(saved)
            # The Trainer divides its total by the steps of this call, so it gets only theirs.
            self._earlier = self._trainer._total_loss_scalar + saved["window"]
            self._trainer._total_loss_scalar = -saved["window"]

    def _file(self) -> Path:
        args, step = self._trainer.args, self._trainer.state.global_step
        return Path(args.output_dir, f"checkpoint-{step}", f"runstore_{args.process_index}.json")

    def _identity(self) -> str:
        """What tells the folder that was resumed from, from another training's at that step."""
        history = self._trainer.state.log_history
        return str([row["loss"] for row in history if "loss" in row][-1:])

    def _metrics(self) -> Any:
        is_of_trl = any(kind.__module__.startswith("trl.") for kind in type(self._trainer).__mro__)
        metrics = getattr(self._trainer, "_metrics", None) if is_of_trl else None
        is_by_mode = isinstance(metrics, dict) and isinstance(metrics.get("train"), dict)
        return metrics if is_by_mode else {}
