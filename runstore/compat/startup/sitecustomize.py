"""Python runs this as it starts, which is how child processes get the drop-ins."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    try:
        if find_spec("runstore"):  # a tool that the script starts may have a Python of its own
            import_module("runstore.compat").install()
        if find_spec(__name__):  # the one that this hides
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
