"""A tracker for Accelerate."""

from collections.abc import Mapping
from typing import Any

import runstore
from runstore.errors import needs_extra
from runstore.integrations.opening import LazyRun

with needs_extra("accelerate", "the Accelerate tracker"):
    from accelerate import PartialState
    from accelerate.tracking import GeneralTracker


class RunstoreTracker(GeneralTracker):
    """For `Accelerator(log_with=RunstoreTracker(project="digits", id="lr3e-4"))`.

    It takes the arguments of `runstore.init`, or an open run. Only the main process records.
    After `accelerator.load_state()`, call `tracker.run.rewind(step)` with the updates completed.
    """

    name = "runstore"
    requires_logging_directory = False

    def __init__(self, run: runstore.Run | None = None, **arguments: Any) -> None:
        self._run = LazyRun(run, arguments)
        super().__init__()

    @property
    def run(self) -> runstore.Run:
        """The run. On other processes than the main one, it writes nothing."""
        return self._run.get(PartialState().is_main_process)

    @property
    def tracker(self) -> runstore.Run:
        """The run, for `accelerator.get_tracker(unwrap=True)`."""
        return self.run

    def start(self) -> None:
        """Open the run, on the main process."""
        self._run.get(PartialState().is_main_process)

    def store_init_configuration(self, values: object) -> None:
        self.run.config.update(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """Log values. One that cannot be logged is skipped with a warning."""
        self.run.log(values, step, **{"skip_invalid": True, **options})

    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, **options: Any
    ) -> None:
        """Log each list or batch of pictures. `options` are those of `runstore.Image`."""
        self.log({key: runstore.Image(batch, **options) for key, batch in values.items()}, step)

    def finish(self) -> None:
        """Finish the run, unless the script has opened it."""
        self._run.end()
