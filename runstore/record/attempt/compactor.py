"""Compacting an open run: in the background while it is written, and once more at its end."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from runstore.errors import warn
from runstore.record.process import background

if TYPE_CHECKING:
    from subprocess import Popen


class Compactor:
    """Compacts one open run, with at most one process at a time."""

    def __init__(self, root: Path, run_id: str) -> None:
        self._root, self._run_id = root, run_id
        self._process: Popen[bytes] | None = None

    def start(self) -> None:
        """Compact in another process, where it holds neither our GIL nor our memory."""
        if self._process is None or self._process.poll() is not None:  # else it will catch up
            self._process = self._spawn()

    def finish(self) -> None:
        """Compact what is left. A failure only warns, since the log has it all."""
        if self._process:
            self._process.wait()
        try:
            if threading.main_thread().is_alive():
                from runstore.history.maintenance.upkeep import tidy

                tidy(self._root, self._run_id)
            # Python is exiting, and some of what PyArrow imports no longer loads.
            elif self._spawn().wait():
                warn("the run is saved in its log, but was not compacted: try `runstore compact`")
        except (OSError, ImportError) as error:
            warn(f"the run is saved in its log, but was not compacted: {error}")

    def _spawn(self) -> Popen[bytes]:
        module = "runstore.history.maintenance.upkeep"
        return background.start_process(module, self._root, self._run_id)
