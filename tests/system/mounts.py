"""Real FUSE file systems: rclone over a local folder, and exFAT in an image. They need root."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support import wait_until


def _need(program):
    assert shutil.which(program), f"{program} is not installed: .ci/run does that"
    return program


class Rclone:
    """A mount at `path`. What it has uploaded is in `cloud`, which is only another folder."""

    def __init__(self, top):
        self.path, self.cloud, self._top = top / "mount", top / "cloud", top
        self.path.mkdir()
        self.cloud.mkdir()
        self._process = None

    def start(self, cache_mode="writes", upload_delay="200ms"):
        """Mount it with an empty cache."""
        options = ["--config", os.devnull, "--cache-dir", tempfile.mkdtemp(dir=self._top)]
        options += ["--vfs-cache-mode", cache_mode, "--vfs-write-back", upload_delay]
        self._process = subprocess.Popen(
            [_need("rclone"), "mount", self.cloud, self.path, *options]
        )
        wait_until(lambda: self.path.is_mount() or self._process.poll() is not None)
        assert self.path.is_mount(), "rclone could not mount: it needs /dev/fuse"

    def wait_for_uploads(self):
        """Wait until all files have arrived but the segments that are still open."""

        def has_arrived(path):
            there = self.cloud / path.relative_to(self.path)
            return there.exists() and there.stat().st_size == path.stat().st_size

        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        held = {Path(file.path) for process in processes for file in process.open_files()}
        closed = [path for path in self.path.rglob("*") if path.is_file() and path not in held]
        wait_until(lambda: all(map(has_arrived, closed)))

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            subprocess.run(["umount", "--lazy", self.path], check=False)


@contextmanager
def exfat(top):
    """Mount a new exFAT disk, which ignores case and has no hard links, and give its folder."""
    image, path = top / "exfat.img", top / "exfat"
    path.mkdir()
    with image.open("wb") as file:
        file.truncate(256 << 20)
    subprocess.run([_need("mkfs.exfat"), image], check=True, capture_output=True)
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    try:
        subprocess.run([_need("mount.exfat-fuse"), device, path], check=True, capture_output=True)
        try:
            yield path
        finally:
            subprocess.run(["umount", "--lazy", path], check=True)
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)
