"""Asking git about a working tree. Without git or a repository, every answer is empty."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from runstore.values.scalars import as_text

TIMEOUT = 20  # seconds for each command
MAX_DIFF = 1 << 20  # characters
_MAX_DIFF_FILES = 500

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://\S*?)\?\S*")


def without_credentials(text: str) -> str:
    """Remove the user, password and query from each URL in a text."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def top_of(folder: Path) -> Path | None:
    """Return the top of the working tree that a folder is in."""
    top = _ask(folder, "rev-parse", "--show-toplevel")
    return Path(top.removesuffix("\n")) if top else None


def facts(top: Path) -> dict[str, str | None]:
    """Return the commit, branch and remote, as the fields of an `Inspected` event."""
    remotes = (_ask(top, "remote") or "").split()
    chosen = ["origin"] if "origin" in remotes else remotes[:1]
    remote = chosen and _ask(top, "remote", "get-url", *chosen)
    answers = {
        "git_commit": _ask(top, "rev-parse", "--verify", "HEAD"),
        "git_branch": _ask(top, "branch", "--show-current"),
        "git_remote": without_credentials(remote) if remote else None,
    }
    return {name: as_text((text or "").strip()) or None for name, text in answers.items()}


def ignored(top: Path) -> set[str] | None:
    """Return the untracked files and folders that git ignores, by all of its rules."""
    names = _ask(
        top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    return None if names is None else {name.rstrip("/") for name in names.split("\0") if name}


def diff(top: Path, may_show: Callable[[str], bool]) -> tuple[bool, str | None]:
    """Return whether tracked files differ from the commit, and the diff of those to be shown."""
    names = _ask(top, "diff", "HEAD", "--name-only", "--no-renames", "-z") or ""
    shown = [name for name in names.split("\0") if name and may_show(name)]
    plain = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--submodule=short")
    text = shown and _ask(top, "diff", "HEAD", *plain, "--", *shown[:_MAX_DIFF_FILES])
    if not text:
        return bool(names), None
    cut = len(text) > MAX_DIFF or len(shown) > _MAX_DIFF_FILES
    return True, as_text(text[:MAX_DIFF]) + "\n[the rest is left out]\n" * cut


def _ask(folder: Path, *arguments: str) -> str | None:
    # To search for a bare name, subprocess swaps the warning filters, which is not thread-safe.
    if not (program := shutil.which("git")):
        return None
    try:
        result = subprocess.run(
            [os.path.abspath(program), "--no-optional-locks", "--literal-pathspecs", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else os.fsdecode(result.stdout)
