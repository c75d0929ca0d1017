"""Real processes to write from and to kill, and ways to look at and damage a store."""

import multiprocessing
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import numpy as np
import psutil

import runstore
from runstore.history.maintenance import upkeep
from runstore.record.attempt import remote_sync
from runstore.record.checkpoints import pruner
from runstore.storage import layout
from runstore.storage.blobs import digest_of

HANG = 300  # seconds, after which a wait fails. No test may depend on anything being quicker.

# What a run puts off when the machine is slow, it always does here and in each `Remote`.
pruner.PATIENCE = upkeep.PATIENCE = remote_sync.CLAIM_PATIENCE = HANG

_forkserver = multiprocessing.get_context("forkserver")
_HEAVY = [
    "pandas",
    "runstore.history.maintenance.compaction",
    "runstore.history.checkpoints.results",
]
_forkserver.set_forkserver_preload(["pytest", "tests.support", *_HEAVY])


def _serve(pipe):
    scope = {"runstore": runstore}
    while True:
        source, variables = pipe.recv()
        scope.update(variables)
        try:
            try:
                code = compile(source, "<remote>", "eval")
            except SyntaxError:
                code = compile(source, "<remote>", "exec")
            pipe.send((True, eval(code, scope)))
        except Exception as error:
            pipe.send((False, error))


class Remote:
    """Another process, which runs the code that it is sent. Much quicker than a new Python."""

    def __init__(self):
        self._pipe, far_end = _forkserver.Pipe()
        self._process = _forkserver.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()
        self.pid = self._process.pid

    def start(self, source, **variables):
        self._pipe.send((textwrap.dedent(source).strip(), variables))

    def is_done(self):
        return self._pipe.poll()

    def result(self):
        assert self._pipe.poll(HANG), "the other process hangs"
        succeeded, outcome = self._pipe.recv()
        if not succeeded:
            raise outcome
        return outcome

    def __call__(self, source, **variables):
        self.start(source, **variables)
        return self.result()

    def init(self, **arguments):
        self(
            "run = runstore.init(quiet=True, **arguments)",
            arguments={"capture": False, **arguments},
        )
        return self

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def python(source, *arguments):
    """Run a script in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=HANG)


def kill_with_children(process):
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def curve(key, run="r"):
    """The live points of one key, as (step, value)."""
    return runstore.open().metrics(key, run).select("step", "value").rows()


def ours(caught):
    """The messages of runstore's warnings. Collecting another test's garbage may add others."""
    return [str(each.message) for each in caught if each.category is runstore.RunstoreWarning]


def blob_files(root, area="state"):
    files = set(root.glob(f"blobs/{area}/*/*")) - set(layout.references(root).glob("*"))
    return {path for path in files if not path.name.startswith(".")}


def blob_of(root, array):
    """The file of an array that is large enough to have one of its own."""
    return layout.blob(root, "state", digest_of(array.tobytes()))


def weights(seed):
    """An array of 1 MiB."""
    return np.random.default_rng(seed).standard_normal(1 << 18, np.float32)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def wait_until(condition):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def calls_in(work, *arguments):
    """How many functions `work` calls in this thread: a measure of work that load does not move."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work(*arguments)
    finally:
        sys.setprofile(None)
    return count
