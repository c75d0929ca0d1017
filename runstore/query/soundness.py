"""Verifying and repairing a whole store, its index included. It need not open."""

import os
from contextlib import suppress

from runstore.errors import DamageError, StateError, storage_errors
from runstore.history import repair as repairing
from runstore.history import verification
from runstore.history.verification import Problem
from runstore.query import index
from runstore.storage import root as roots


def verify(path: str | os.PathLike[str] | None, repair: bool, progress: bool) -> list[Problem]:
    root = roots.locate(path)
    if url := roots.bucket_of(root):
        raise StateError(f"{url} is no folder: pull it into one, and verify that")
    with suppress(DamageError):  # of the marker, which is among the problems
        roots.check(root)
    problems = (repairing.repair if repair else verification.verify)(root, progress)
    with storage_errors(f"verify the index of {root}"):
        faults = index.faults(root)
        problems += [
            Problem(None, file, what.split("; ")[0], None, repair) for file, what in faults
        ]
        if repair and problems:
            index.discard(root)
    return problems
