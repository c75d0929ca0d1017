"""The run behind an adapter: the script's own, or one that is opened on first use."""

import inspect
from typing import Any

import runstore
from runstore.errors import (
    InvalidError,
    StateError,
    UnsupportedError,
    check_known,
    type_name,
    warn,
)

# By run id. A notebook's cell that is run again has no way to end the run that it opened.
_holders: dict[str, "LazyRun"] = {}
_ALONE: dict[str, Any] = {"rank": 0, "world_size": 1}


def check_arguments(arguments: dict[str, Any]) -> None:
    """Raise for a name that `init` does not take."""
    known = inspect.signature(runstore.init).parameters
    check_known("init() has no argument", arguments, known, UnsupportedError)


class LazyRun:
    """Opens a run on first use, since only then is it known which process is the main one."""

    def __init__(self, given: runstore.Run | None, arguments: dict[str, Any]) -> None:
        if given is not None and not isinstance(given, runstore.Run):
            raise UnsupportedError(
                f"the first argument is an open Run, not {type_name(given)}: name the arguments "
                "of init(), as in project='digits'"
            )
        if given is not None and arguments:
            raise InvalidError(f"the run is open already: pass {', '.join(arguments)} to init()")
        check_arguments(arguments)
        self.arguments = arguments
        self.current, self.is_given = given, given is not None
        self._idle: runstore.Run | None = None
        self._has_logged = False
        self.began_here = False  # whether this process has made the run

    def get(self, is_main: bool = True) -> runstore.Run:
        """Return the run, or on other processes one that writes nothing."""
        if not is_main:
            self._idle = self._idle or runstore.init(disabled=True)
            return self._idle
        self.current = self.current or self._open()
        return self.current

    def place(self, rank: int, world_size: int) -> None:
        """Have the run opened as that rank. If it is open as another, it is opened again."""
        place = {"rank": rank, "world_size": world_size}
        if not self.is_given and self.arguments | place != _ALONE | self.arguments:
            self.end()
            self.arguments = self.arguments | place

    def log(self, values: Any, step: int | None) -> None:
        """Log values, and skip invalid ones with a warning."""
        self._has_logged = True
        self.get().log(values, step, skip_invalid=True)

    def start_afresh(self) -> None:
        """Supersede what earlier attempts have logged, as training begins with no update made."""
        run = self.get()
        if self._has_logged or not run.resumed:
            return
        try:
            last = runstore.open(run.store_path).run(run.id).checkpoint()
        except KeyError:
            run.restore()
            return
        # Most likely the resume was forgotten, and a rewind would abandon the checkpoints.
        warn(
            f"training starts from the beginning, but run {run.id!r} has {last!r}. Its points are "
            "replaced as they are logged again. Resume from it, or pass resume='overwrite'."
        )

    def end(self, error: BaseException | None = None) -> None:
        """End the run, unless the script has given it."""
        if self.current is not None and not self.is_given:
            run, self.current = self.current, None
            run.__exit__(type(error) if error else None, error, None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process opens the run for itself."""
        if self.is_given:
            raise InvalidError("an open Run cannot go to another process: pass id= in its place")
        if self.arguments.get("resume") == "overwrite":
            raise InvalidError("each new process would overwrite the run: delete it beforehand")
        return {**vars(self), "current": None, "_idle": None}

    def _open(self) -> runstore.Run:
        arguments = _ALONE | self.arguments
        if arguments.get("resume") == "attach":
            return runstore.init(**arguments)
        try:
            run = runstore.init(**arguments)
        except StateError:
            if not (earlier := _holders.pop(str(arguments.get("id")), None)):
                raise
            earlier.end()
            run = runstore.init(**arguments)
        earlier = _holders.get(run.id)
        if earlier and earlier.current and not earlier.current.is_open:  # init() has ended it
            earlier.current = None
        _holders[run.id] = self
        self.began_here |= not run.resumed
        # If it is opened again, it is to go on, even if it began by overwriting.
        self.arguments = {**self.arguments, "id": run.id, "resume": "allow"}
        return run
