"""A sweep that is killed, resumed and queried. `train.py` and `sweep.py` are made to be read."""

from importlib.util import find_spec

from runstore import naming
from runstore.errors import StateError
from runstore.storage import root


def run_demo(store: str | None) -> None:
    """Check that the demo's packages are installed, and run it in a store."""
    if missing := [name for name in ("torch", "sklearn") if not find_spec(name)]:
        raise StateError(
            f"the demo needs {' and '.join(missing)}: in a clone of runstore, "
            "run pip install '.[demo]'"
        )
    path = naming.locate(store)
    root.create(path)

    from runstore.demo.sweep import main

    main(path)
