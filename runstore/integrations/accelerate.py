"""A tracker for Accelerate, and its checkpoints in the store."""

from collections.abc import Mapping
from typing import Any

import runstore
from runstore.errors import InvalidError, StateError, check_type, needs_extra

with needs_extra("accelerate", "the Accelerate tracker"):
    from accelerate import Accelerator, PartialState
    from accelerate.tracking import GeneralTracker

    from runstore.integrations import prepared


class RunstoreTracker(GeneralTracker):
    """For `Accelerator(log_with=RunstoreTracker(project="digits", id="lr3e-4"))`.

    It takes the arguments of `runstore.init`, or an open run. Only the main process records.
    After loading state from a folder, call `tracker.run.rewind(step)` with the updates completed.
    """

    name = "runstore"
    requires_logging_directory = False

    def __init__(self, run: runstore.Run | None = None, **arguments: Any) -> None:
        self._run = prepared.SharedRun(run, arguments)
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


def store_checkpoints(accelerator: Any) -> runstore.Run:
    """Have an Accelerator's `save_state` and `load_state` use the run, in place of folders.

    Every process must call it, after `init_trackers`. It returns the run. `save_state(step=...)`
    then takes the arguments of `Run.checkpoint`. `load_state()` takes those of `Run.restore`, and
    returns the step to go on from, which is 0 if there is no checkpoint.
    """
    check_type(accelerator, Accelerator, "accelerator must be an Accelerator")
    prepared.check(accelerator)
    # Only the main process has made the trackers that were given by name.
    trackers = [*accelerator.trackers, *accelerator.log_with]
    tracker = next((each for each in trackers if isinstance(each, RunstoreTracker)), None)
    if not tracker and (accelerator.is_main_process or "runstore" not in trackers):
        raise StateError("pass log_with='runstore', and call init_trackers() before this")
    run = prepared.open_on_every_process(tracker._run if tracker else prepared.SharedRun(None, {}))

    def save_state(output_dir: object = None, *, step: int | None = None, **options: Any) -> bool:
        if output_dir is not None or step is None:
            raise InvalidError(
                "checkpoints go into the store, so pass the updates completed and no folder: "
                "save_state(step=step)"
            )
        run.register(**prepared.objects_of(accelerator))
        options.setdefault("all_ranks", accelerator.num_processes > 1)
        is_saved = run.checkpoint(step, **options)
        save = run.flush if is_saved else None
        run.exit_if_stopped(step, all_ranks=options["all_ranks"], save=save)
        return is_saved

    def load_state(input_dir: object = None, **options: Any) -> int:
        if input_dir is not None:
            raise InvalidError(
                "checkpoints are in the store, so pass no folder: load_state() resumes, and the "
                "run's load_state('best') loads another checkpoint for testing"
            )
        run.register(**prepared.objects_of(accelerator))
        step = run.restore(**options)
        run.exit_if_stopped(step, all_ranks=accelerator.num_processes > 1, save=run.flush)
        return step

    accelerator.save_state, accelerator.load_state = save_state, load_state
    return run
