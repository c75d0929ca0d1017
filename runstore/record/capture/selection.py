"""Which files of a project go into its source snapshot, and why the others do not."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from runstore.storage import layout
from runstore.values.scalars import as_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILE = 1 << 20
MAX_TOTAL = 20 << 20
MAX_FOLDER = 1000  # entries; of a folder with more, only code is looked at
MAX_ENTRIES = 50_000
MAX_ALIKE = 1000  # files with one suffix under a folder; more are a data set, unless they are code

_HEAD = 4096  # bytes that show most binary files to be so
_CODE = re.compile(r".*\.(py|pyi|pyx|sh|bash|sbatch|slurm|c|cc|cpp|cu|cuh|h|hpp|rs|jl|lua|r)", re.I)
_SETTINGS = re.compile(r".*\.(ya?ml|toml|cfg|ini|gin|jsonnet)", re.I)
_DATA = re.compile(r".*\.(csv|tsv|jsonl|ndjson|log|out|err|obj|ply|fasta|arff)", re.I)
# Closing a file ends all POSIX locks that the process has on it, and SQLite relies on those.
_LOCKED = re.compile(r".*\.((db|sqlite)3?(-wal|-shm|-journal)?|duckdb|mdb|lck)", re.I)
_DATA_FOLDERS = {"data", "dataset", "datasets", "outputs", "logs", "checkpoints"}
_TOOL_FOLDERS = {"node_modules", "site-packages", "wandb", "mlruns", "lightning_logs"}
_NOISE = re.compile(
    r"\.(git|hg|svn|DS_Store|ipynb_checkpoints|.*_cache)|__pycache__|runstore-\w+\.id"
)
_SHARED_DOT_FOLDERS = {".github", ".ci", ".devcontainer"}
_SECRET = re.compile(
    r"\.env.*|.*\.env|.*\.(pem|key|p12|pfx|tfvars)|id_(rsa|dsa|ecdsa|ed25519).*|[._]netrc"
    r"|\.(pypirc|npmrc|pgpass|s3cfg|boto|comet\.config|git-credentials|.*history|.*shrc|.*profile)"
    r"|(.*[._-])?(credentials?|secrets?|token|api[_-]?keys?|service[_-]account)"
    r"(\.(json|ya?ml|toml|ini|txt|cfg|sh))?",
    re.I,
)

_Rules = tuple[tuple[str, "GitIgnoreSpec"], ...]  # .gitignore files, each with its folder


class Selection:
    """Chooses the source files under `top`. `left_out` has the reason for each other path."""

    def __init__(self, top: Path, patterns: Sequence[str], by_git: set[str] | None) -> None:
        """`by_git` is what git ignores. Without it, the .gitignore files are read."""
        self._top, self._by_git = top, by_git
        self._unwanted = _spec(patterns) if patterns else None
        self.left_out: dict[str, str] = {}

    def read(self, in_use: Container[str] = ()) -> dict[str, tuple[bytes, bool]]:
        """Read the chosen files: code first, and then the smallest, until the snapshot is full.

        It returns each one's content, and whether it is executable. `in_use` has the paths of the
        files that the script has open.
        """
        files, total = {}, 0
        for _, size, name in sorted(self._sized(self._without_data_sets(self._candidates()))):
            if total + size > MAX_TOTAL:
                self.left_out[name] = f"past the limit of {MAX_TOTAL >> 20} MiB in all"
                continue
            if _priority(name) == 2 and os.path.realpath(self._top / name) in in_use:
                self.left_out[name] = "open in the script, which may have a lock on it"
                continue
            with self._unless_unreadable(name), open(self._top / name, "rb", buffering=0) as file:
                if b"\0" in (head := file.read(_HEAD)) or b"\0" in (rest := file.read()):
                    self.left_out[name] = "binary"
                else:
                    is_executable = bool(os.fstat(file.fileno()).st_mode & 0o100)
                    files[name], total = (head + rest, is_executable), total + size
        return files

    def may_show(self, name: str) -> bool:
        """Whether nothing in a file's path speaks against storing it."""
        folders = PurePosixPath(name).parents[:-1]
        return not (any(self._against_folder(str(f)) for f in folders) or self._against_file(name))

    @contextmanager
    def _unless_unreadable(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.left_out[name] = f"unreadable: {error.strerror}"

    def _sized(self, names: Iterable[str]) -> Iterator[tuple[int, int, str]]:
        """Yield the priority, size and name of each file that is not too large."""
        for name in names:
            with self._unless_unreadable(name):
                if (size := (self._top / name).stat().st_size) > MAX_FILE:
                    self.left_out[name] = f"over {MAX_FILE >> 20} MiB"
                else:
                    yield _priority(name), size, name

    def _without_data_sets(self, names: Iterable[str]) -> set[str]:
        """Leave out data sets by their names alone, each at the deepest folder that holds it."""
        kept, alike = set(names), defaultdict[tuple[str, str], set[str]](set)
        for path in map(PurePosixPath, kept):
            for parent in path.parents[:-1] if _priority(path.name) == 2 else ():
                alike[str(parent), path.suffix].add(str(path))
        for folder, suffix in sorted(alike, key=lambda key: -key[0].count("/")):
            if len(data := alike[folder, suffix] & kept) > MAX_ALIKE:
                self.left_out[f"{folder}/**/*{suffix}"] = f"data: {len(data)} such files"
                kept -= data
        return kept

    def _candidates(self) -> Iterator[str]:
        pending, seen = deque[tuple[str, _Rules]]([("", ())]), 0
        while pending:
            folder, rules = pending.popleft()
            if seen > MAX_ENTRIES:
                self.left_out[folder] = f"past the limit of {MAX_ENTRIES} files to look at"
                continue
            entries = []
            with self._unless_unreadable(folder or "."):
                entries, rules = self._entries(folder), self._with_own_rules(folder, rules)
            seen += len(entries)
            for entry in entries:
                name = folder + entry.name + "/" * entry.is_dir(follow_symlinks=False)
                if reason := self._against(entry, name, rules):
                    self.left_out[as_text(name)] = reason
                elif name.endswith("/"):
                    pending.append((name, rules))
                else:
                    yield name

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with os.scandir(self._top / folder) as scan:
            entries = list(islice(scan, MAX_ENTRIES))
        if len(entries) > MAX_FOLDER:
            self.left_out[f"{folder}*"] = "data: of so many files, only code is kept"
            entries = [entry for entry in entries if _priority(entry.name) < 2]
        return sorted((e for e in entries if not _NOISE.fullmatch(e.name)), key=lambda e: e.name)

    def _with_own_rules(self, folder: str, rules: _Rules) -> _Rules:
        file = self._top / folder / ".gitignore"
        # git says nothing of the inside of a repository within its own.
        nested = rules or (folder and (self._top / folder / ".git").exists())
        if (self._by_git is None or nested) and file.is_file():
            lines = file.read_text("utf-8-sig", errors="replace").splitlines()
            return (*rules, (folder, _spec(lines)))
        return rules

    def _against(self, entry: os.DirEntry[str], name: str, rules: _Rules) -> str | None:
        """Return the reason to leave an entry out, or None if there is none."""
        path = Path(entry.path)
        if as_text(name) != name:
            return "its name is not UTF-8"
        if name.endswith("/"):
            if os.path.exists(path / layout.MARKER):
                return "a runstore store"
            if os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta"):
                return "an environment"
        verdicts = (spec.check_file(name.removeprefix(base)).include for base, spec in rules[::-1])
        innermost = next((verdict for verdict in verdicts if verdict is not None), False)
        if innermost or name.rstrip("/") in (self._by_git or ()):
            return "in .gitignore"
        if name.endswith("/"):
            is_ours = entry.name in layout.TOP_LEVEL and (path.parent / layout.MARKER).exists()
            return "a runstore store" if is_ours else self._against_folder(name[:-1])
        if entry.is_symlink():
            target = Path(os.path.realpath(path))
            is_inside = target.is_relative_to(self._top) and target.is_file()
            if not (is_inside and self.may_show(target.relative_to(self._top).as_posix())):
                return "a link"
        return self._against_file(name) if entry.is_file() else "not a file"

    def _against_folder(self, name: str) -> str | None:
        last = name.rpartition("/")[2]
        if self._unwanted and self._unwanted.match_file(name + "/"):
            return "in source_ignore"
        hidden = last.startswith(".") and last not in _SHARED_DOT_FOLDERS
        return "a tool's folder" if hidden or last in _TOOL_FOLDERS else None

    def _against_file(self, name: str) -> str | None:
        *folders, last = name.split("/")
        if self._unwanted and self._unwanted.match_file(name):
            return "in source_ignore"
        if _SECRET.fullmatch(last):
            return "may hold secrets"
        if _LOCKED.fullmatch(last):
            return "a database"
        among_data = _DATA_FOLDERS.intersection(folders) and _priority(last) == 2
        return "data" if among_data or _DATA.fullmatch(last) else None


def _spec(lines: Iterable[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # which takes longer than reading a small project

    return GitIgnoreSpec.from_lines(lines)


def _priority(name: str) -> int:
    return 0 if _CODE.fullmatch(name) else 1 if _SETTINGS.fullmatch(name) else 2
