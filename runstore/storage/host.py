"""All that differs between Linux, macOS and Windows."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

OPEN_FLAGS: int = getattr(os, "O_BINARY", 0)
SYNC_FLAGS = os.O_WRONLY if sys.platform == "win32" else os.O_RDONLY

_MADV_HUGEPAGE = 14  # on Linux. Not every build of Python has the name.
_LOCAL = ("apfs", "btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
# Where a file that was synced has reached its disk or server, though it is still open.
_SYNCING = (
    *_LOCAL,
    *("bcachefs", "ext2", "hfs", "ntfs", "ntfs3", "ramfs", "refs", "ufs"),
    *("exfat", "fuseblk", "msdos", "vfat"),  # fuseblk is FUSE on a disk of this machine
    *("9p", "drvfs", "ecryptfs", "fuse.fuse-overlayfs", "virtiofs"),  # these pass it on
    *("beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "smb3", "smbfs", "wekafs"),
)


def sync_file(fd: int) -> None:
    """Make an open file's bytes durable."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # plain fsync leaves the drive's cache unflushed
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(fd)


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable, where the system has a way to."""
    if sys.platform == "win32":
        return  # folders cannot be opened, and NTFS journals their entries
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some FUSE and SMB mounts
            raise
    finally:
        os.close(fd)


def refresh(folder: Path) -> None:
    """Make NFS check the names that it has cached for a folder, by opening the folder."""
    if sys.platform != "win32":
        os.close(os.open(folder, os.O_RDONLY))


def is_local(path: Path) -> bool:
    """Whether its file system is known to have no cache that another host can leave stale."""
    return _file_system(path) in _LOCAL


def may_upload_late(path: Path) -> bool:
    """Whether its file system may keep a synced file in a cache until some time after its close.

    Mounts of cloud storage do, and so any file system that is not known is taken to.
    """
    return _file_system(path) not in _SYNCING


def _file_system(path: Path) -> str | None:
    import psutil

    real = Path(os.path.realpath(path))
    try:
        mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    except OSError:
        return None
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return mounts[-1].fstype.lower() if mounts else None


@contextmanager
def advisory_lock(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock a folder against this host's other processes, only to save doing work twice.

    Yields False if another has the lock. Where there are no such locks, it always yields True.
    """
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    fd, acquired = os.open(folder, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            acquired = not isinstance(error, BlockingIOError)
        yield acquired
    finally:
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # or a child that was forked meanwhile would keep it
        os.close(fd)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages in memory that is about to be filled. They are several times as quick."""
    if sys.platform == "linux":
        import ctypes
        import mmap

        skip = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip)
        ctypes.CDLL(None).madvise(start, length, _MADV_HUGEPAGE)  # a refusal does no harm


def detached() -> dict[str, Any]:
    """Return arguments for `subprocess.Popen` that keep the terminal's Ctrl-C from the child."""
    if sys.platform == "win32":
        import subprocess

        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def name() -> str:
    """Return this host's name."""
    if sys.platform == "win32":
        return os.environ.get("COMPUTERNAME", "")
    return os.uname().nodename


@cache
def scope() -> str:
    """Return a text that is equal for two processes only if a pid means the same to both."""
    if sys.platform != "linux":
        return name()
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.urandom(8).hex()  # matches nobody, which leaves the heartbeat to decide


def is_running(pid: int, started: int) -> bool | None:
    """Say whether the process with this pid and start time is running, or None if unknown."""
    try:
        actual = start_time(pid)
    except PermissionError:
        return None
    if actual in (None, started) or started < 0:  # a negative one stands for no process
        return actual == started
    # Elsewhere a start time is a time of day, which may move when the clock is set.
    return False if sys.platform == "linux" else None


def start_time(pid: int) -> int | None:
    """Return what tells a process from a later one with its pid, or None if it is dead.

    Raises PermissionError if the process exists and is hidden from this user.
    """
    if sys.platform == "linux":
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return None
            raise PermissionError(f"process {pid} is hidden") from None
        # Clock ticks since boot, which no change of the wall clock moves.
        return None if fields[0] in (b"Z", b"X") else int(fields[19])

    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else int(process.create_time())
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        raise PermissionError(f"process {pid} is hidden") from None


def boot_time() -> float:
    """Return when this host was started, in seconds since the epoch."""
    import psutil

    return psutil.boot_time()
