"""Starting one of runstore's modules in a process of its own."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runstore.storage import host

if TYPE_CHECKING:
    from subprocess import Popen


def start(module: str, *arguments: object, **streams: Any) -> Popen[bytes]:
    """The standard streams that are not given lead nowhere."""
    import subprocess

    package = str(Path(__file__).parents[2])  # the script may have put us on sys.path itself
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package]))
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        bufsize=0,
        **(options | streams),
        **host.detached(),
    )
