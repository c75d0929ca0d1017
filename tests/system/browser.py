"""Chromium from the PATH, kept off the network, and `runstore ui` in a process of its own."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from playwright.sync_api import sync_playwright

WEBGL_CONTEXTS = 3  # in place of 16, since each takes seconds to draw in with no GPU

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--enable-unsafe-swiftshader",  # WebGL with no GPU
    f"--max-active-webgl-contexts={WEBGL_CONTEXTS}",
]


@contextmanager
def chromium(profile=None):
    """With the folder of a `profile` it gives a context that caches as a user's browser does."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    assert path, "Chromium is not on the PATH"
    with sync_playwright() as playwright:
        kind = playwright.chromium
        launch = partial(kind.launch_persistent_context, profile) if profile else kind.launch
        browser = launch(executable_path=path, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def dashboard(store, *options):
    """Gives the address that the command prints."""
    command = [sys.executable, "-m", "runstore", "ui", "--port", "0", "--store", store, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line, "runstore ui did not start"
            yield line.split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()
    assert process.returncode == 0
