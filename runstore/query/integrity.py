"""Verifying and repairing a whole store, its index included, even if the store does not open."""

import os
from contextlib import suppress

from runstore import naming
from runstore.errors import DamageError, StateError, storage_errors
from runstore.history.integrity import repair as repairing
from runstore.history.integrity import store_log_checks, verification
from runstore.history.integrity.verification import Problem
from runstore.query.cache import summary_index
from runstore.storage import root as roots


def verify(path: str | os.PathLike[str] | None, repair: bool, progress: bool) -> list[Problem]:
    """Return the problems of the store at `path`. With `repair`, mend what can be mended."""
    root = naming.locate(path)
    if url := roots.bucket_of(root):
        raise StateError(f"{url} is no folder: pull it into one, and verify that")
    with suppress(DamageError):  # of the marker, which is among the problems
        roots.check(root)
    with verification.verifying(root, "Repairing" if repair else "Verifying", progress) as verifier:
        problems = (repairing.repair if repair else verification.verify)(root, verifier)
        problems += store_log_checks.problems(root, verifier, repair=repair)
    with storage_errors(f"verify the index of {root}"):
        for file, what in summary_index.damaged_files(root):
            problems.append(Problem(None, file, what, None, repair))
        if repair and problems:
            summary_index.discard(root)
    return problems
