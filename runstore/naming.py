"""How users name runs and stores: what a valid id is, and which folder a path stands for."""

import os
import re
from pathlib import Path

from runstore import hydra_jobs
from runstore.errors import InvalidError, UnsupportedError, check_type, type_name

MAX_ID = 128
DEFAULT_STORE = "runstore-data"
MARKER = "runstore.json"  # the file that makes a folder a store

StorePath = str | os.PathLike[str] | None

_ID = re.compile(r"[A-Za-z0-9._-]+")


def check_id(run_id: object) -> str:
    """Return `run_id`, or raise if it cannot be a run's id."""
    if not isinstance(run_id, str):
        raise UnsupportedError(f"a run id is text, not {type_name(run_id)}: {run_id!r}")
    if not is_id(run_id):
        raise InvalidError(
            f"invalid run id {run_id!r}: use 1 to {MAX_ID} letters, digits, '.', '_' or '-', "
            "and not only dots"
        )
    return run_id


def is_id(text: str) -> bool:
    """Whether the text can be a run's id."""
    return bool(_ID.fullmatch(text) and text.strip(".")) and len(text) <= MAX_ID


def locate(path: StorePath) -> Path:
    """Return the store's absolute path, so that a later chdir does not move it.

    In a Hydra job's folder, a relative path starts where the command was given, unless it leads to
    a store as it is.
    """
    if path is None:
        path = os.environ.get("RUNSTORE_DIR") or DEFAULT_STORE
    check_type(path, str | os.PathLike, "a store's path is text or a Path")
    text = os.fsdecode(path)
    if "://" in text:  # which is not repeated, since it may hold credentials
        raise InvalidError(
            "invalid store path: name a folder, not a URL. A store in a bucket is reached "
            "by push, pull, open and init(remote=...)"
        )
    if not text or "\0" in text:
        raise InvalidError(f"invalid store path {text!r}: name a folder")
    whole = os.path.expanduser(text)
    if not os.path.isabs(whole) and not os.path.exists(os.path.join(whole, MARKER)):
        whole = os.path.join(hydra_jobs.command_folder() or "", whole)
    root = Path(os.path.abspath(whole))
    if os.path.exists(root) and not os.path.isdir(root):
        raise InvalidError(f"invalid store path {text!r}: it is a file, and a store is a folder")
    return root
