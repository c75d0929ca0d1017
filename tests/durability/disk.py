"""A model of a disk: what the primitives of `storage.fs` did, and what a power cut may leave.

A file's bytes are durable once the file was synced, and a name once its folder was. Until then
each change of a name is kept or lost on its own, and a rename is one change.
"""

import errno
import math
import os
import random
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from runstore.storage import fs

SECTOR = 512

# These only pass a sync on. The one who asked for it is their caller.
_PLUMBING = {
    "Segment.sync",
    "SegmentBuilder.publish",
    "LogWriter.sync",
    "LogWriter.flush",
    "DiskRecorder.sync",
    "Snapshot.sync_logs",
    "BlobWriter.sync",
    "_retried",
    "retry_if_stale",
}


class Killed(BaseException):
    """From here on, the process changes nothing."""


class Site(NamedTuple):
    """A line that asks for a sync, and what it syncs."""

    function: str
    target: str  # "file", or "folder" and its depth
    line: int


@dataclass(eq=False)
class Node:
    is_folder: bool


class Write(NamedTuple):
    node: Node
    data: bytes


class Naming(NamedTuple):
    changes: list[tuple[Node, str, Node | None]]  # a folder, a name, and what it now names


class Sync(NamedTuple):
    node: Node
    site: Site
    failed: bool = False  # then the kernel gives up on the bytes, and no later sync saves them


class Disk:
    """Records every change under `top`, an empty folder."""

    def __init__(self, top, monkeypatch):
        self.trace = []
        self.top = Node(is_folder=True)
        self._path = top
        self._nodes = {top.stat().st_ino: self.top}
        self._mishaps = {}  # by function and target: what the next such syncs raise
        self._dead = False
        for name in ("create", "mkdir", "write", "rename", "link", "unlink", "rmdir"):
            monkeypatch.setattr(fs, name, self._recording(name, getattr(fs, name)))
        monkeypatch.setattr(fs, "sync", lambda fd: self._sync(os.fstat(fd), "file"))
        monkeypatch.setattr(fs, "sync_folder", self._sync_folder)

    @contextmanager
    def dying(self, function, target, after=0):
        """Stop what runs inside as SIGKILL would, just before a sync that `function` asks for."""
        self._mishaps[function, target] = iter([None] * after + [Killed])
        with suppress(Killed):
            yield
        assert self._dead, f"{function} synced no {target}"
        self._dead = False

    def fail_sync(self, function, after=0):
        self._mishaps[function, "file"] = iter([None] * after + [OSError])

    def _recording(self, name, real):
        def call(*arguments):
            if self._dead:
                raise Killed
            result = real(*arguments)
            if name == "write":
                data = bytes(arguments[1][:result])
                self.trace.append(Write(self._nodes[os.fstat(arguments[0]).st_ino], data))
                return result
            path = Path(arguments[-1])
            if not is_traced(path):
                return result
            if name in ("create", "mkdir"):
                self._nodes[path.stat().st_ino] = Node(is_folder=name == "mkdir")
            changed = map(Path, arguments if name == "rename" else [path])
            self.trace.append(Naming([(self._at(p.parent), p.name, self._at(p)) for p in changed]))
            return result

        return call

    def _at(self, path):
        return self._nodes[path.stat().st_ino] if path.exists() else None

    def _sync_folder(self, path):
        if path.is_relative_to(self._path):
            self._sync(path.stat(), f"folder {len(path.relative_to(self._path).parts)}")

    def _sync(self, stat, target):
        frame = sys._getframe()
        while frame.f_code.co_qualname in _PLUMBING or frame.f_globals["__name__"] in (
            __name__,
            fs.__name__,
        ):
            frame = frame.f_back
        module = frame.f_globals["__name__"].rpartition(".")[2]
        site = Site(f"{module}.{frame.f_code.co_name}", target, frame.f_lineno)
        mishap = next(self._mishaps.get(site[:2], iter(())), None)
        if self._dead or mishap is Killed:
            self._dead = True
            raise Killed
        self.trace.append(Sync(self._nodes[stat.st_ino], site, failed=mishap is OSError))
        if mishap:
            raise OSError(errno.EIO, os.strerror(errno.EIO))


def is_traced(path):
    """The worklist is never synced, and no promise depends on it."""
    return "worklist" not in path.parts


def touched_by(change):
    return {change.node} if isinstance(change, Write) else {f for f, _, _ in change.changes}


class Luck(NamedTuple):
    """What becomes of the changes that were not durable. By default, all are lost."""

    names: float = 0  # the chance of each change of a name
    data: str = "lost"  # or "kept", "torn", "zeroed", "holes", or "mixed": any but the last
    seed: int = 0
    but: tuple[int, ...] = ()  # the places in the trace of changes that are lost all the same


class Cuts:
    """The images that a trace may leave, were the syncs of one site left `without`."""

    def __init__(self, disk, without=None):
        self._top, self.trace = disk.top, disk.trace
        # By a change's place in the trace: after how many steps it is durable, or given up.
        self._durable, self._given_up = {}, defaultdict(lambda: math.inf)
        waiting = defaultdict(list)
        for place, step in enumerate(self.trace):
            if not isinstance(step, Sync):
                self._durable[place] = math.inf
                for node in touched_by(step):
                    waiting[node].append(place)
            elif step.site != without:
                since = self._given_up if step.failed else self._durable
                for earlier in waiting.pop(step.node, ()):
                    since[earlier] = min(since[earlier], place + 1)

    def unsynced(self, cut):
        """The changes that are not durable after `cut` steps of the trace, by their places."""
        return {at: self.trace[at] for at, since in self._durable.items() if at < cut < since}

    def image(self, cut, luck):
        """The content of each file by its path, and None for a folder."""
        rng = random.Random(f"{cut} {luck.seed}")
        folders, safe, rest = defaultdict(dict), defaultdict(bytes), defaultdict(bytes)
        for place, change in enumerate(self.trace[:cut]):
            if isinstance(change, Sync):
                continue
            durable = self._durable[place] <= cut
            if not durable and (place in luck.but or self._given_up[place] <= cut):
                continue
            if isinstance(change, Write):
                (safe if durable else rest)[change.node] += change.data
            elif durable or rng.random() < luck.names:
                for folder, name, node in change.changes:
                    folders[folder][name] = node
        for node, data in rest.items():
            safe[node] += _what_lands(data, len(safe[node]), luck.data, rng)

        def walk(folder, prefix):
            for name, node in folders[folder].items():
                if node and node.is_folder:
                    yield prefix + name, None
                    yield from walk(node, f"{prefix}{name}/")
                elif node:
                    yield prefix + name, safe[node]

        return dict(walk(self._top, ""))


def _what_lands(data, offset, how, rng):
    """Of bytes that were appended at `offset`."""
    if how == "mixed":
        how = rng.choice(["lost", "kept", "torn", "zeroed"])
    if how == "torn":
        return data[: rng.randrange(len(data) + 1)]
    if how == "zeroed":  # the file has grown, and its sectors have landed up to some point
        landed = rng.choice([0, *range(-offset % SECTOR, len(data), SECTOR)])
        return data[:landed].ljust(len(data), b"\0")
    if how == "holes":  # later sectors have landed, and not the first
        edges = [0, *range(SECTOR - offset % SECTOR, len(data), SECTOR), len(data)]
        sectors = (data[start:end] for start, end in pairwise(edges))
        return b"".join(
            s if n and rng.random() < 0.8 else bytes(len(s)) for n, s in enumerate(sectors)
        )
    return data if how == "kept" else b""


def lay_out(image, top):
    top.mkdir()
    for name, content in image.items():
        if content is None:
            (top / name).mkdir()
        else:
            (top / name).write_bytes(content)
