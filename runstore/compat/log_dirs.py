"""Which run a TensorBoard log folder stands for, and who in this process writes to it."""

import os
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from runstore import naming
from runstore.compat.link import Link
from runstore.compat.names import digest, slug
from runstore.values import output_files

_lock = threading.RLock()
_links: dict[tuple[Path, str], Link] = {}
_writers: Counter[Link] = Counter()
_synced: tuple[Link, dict[str, str]] | None = None  # a wandb run, and each folder's prefix in it


def sync_to(link: Link) -> None:
    """Send new writers' logs to this run, for as long as it is open."""
    global _synced
    _synced = link, {}


def join(log_dir: str, disabled: bool = False) -> tuple[Link, str]:
    """Return a writer's run, and the group that its tags go in. Call `leave` when done."""
    if disabled:
        return Link(None, None, disabled=True), ""
    place = log_dir if "://" in log_dir else os.path.realpath(log_dir)
    run_id = _id_of(place)
    with _lock:
        if _synced and _synced[0].is_open:
            link, prefixes = _synced
            return link, prefixes.setdefault(place, Path(place).name if prefixes else "")
        if not (known := _links.get((naming.locate(None), run_id))):
            name = log_dir if "://" in log_dir else Path(place).as_posix()
            known = Link(None, run_id, name=name.removeprefix(f"{Path.cwd().as_posix()}/"))
            _links[known.store, run_id] = known
        _writers[known] += 1
        return known, ""


def leave(link: Link, error: BaseException | None = None) -> None:
    """Count a writer out. The last one finishes the run."""
    with _lock:
        if _writers[link] == 1:
            link.end_with(error)
            del _writers[link], _links[link.store, link.id]
        elif link in _writers:
            _writers[link] -= 1
        elif not (_synced and _synced[0] is link):  # disabled, or it came from another process
            link.end_with(error)


def _id_of(place: str) -> str:
    """Return the id of a log folder's run.

    It is noted in the folder, so that deleting the folder starts a new run, as in TensorBoard.
    The note's name comes from the path, so that a copy of the folder is another run too.
    """
    store = os.path.realpath(naming.locate(None).parent)
    suffix = digest(place.removeprefix(store + os.sep))  # a project may move, with its store
    readable = slug(Path(place).name) or "run"
    note = Path(place, f"runstore-{suffix}.id")
    if "://" not in place:
        with suppress(OSError):
            new = f"{readable}-{os.urandom(4).hex()}\n".encode()
            if noted := output_files.write_once(note, new).decode().strip():
                return noted
    return f"{readable}-{suffix}"


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _links.clear()
    _writers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
