"""What happens inside the guest of `nfs.py`. It prints each outcome as a line of JSON.

A job on one host has many runs open, and is suspended. The other host does something else to each
run. Then the job wakes, and makes a call on each. Python starts slowly here, so it is done once,
and the same two processes then play `nfs_race.py`.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
import warnings

import runstore
from runstore.storage import regular
from runstore.storage.log import background_sync, lease
from tests.system import nfs_race

DEEDS = ["finished", "resumed", "overwritten", "deleted", "purged"]
CALLS = ["checkpoint", "flush", "finish", "log"]
CASES = [f"{deed}-{call}" for deed, call in itertools.product(DEEDS, CALLS)]

_PATIENCE = 60  # seconds for which a job logs before it is taken to go on for ever


class Host:
    """A process with its own host name, process ids and mount. It runs this class's methods."""

    def __init__(self, name):
        self.root, self.runs = f"/mnt/{name}/store", {}
        self._racer = nfs_race.Racer(name)

    def race(self, method):
        with warnings.catch_warnings():
            warnings.simplefilter("error", runstore.RunstoreWarning)
            return getattr(self._racer, method)()

    def open(self, run_id, **arguments):
        run = runstore.init(id=run_id, store=self.root, quiet=True, capture=False, **arguments)
        self.runs[run_id] = run
        run.register(state={"n": 0})
        return run

    def train(self, run_id, tended):
        """Without its sync thread, a run's next call is always the first to look at the disk."""
        real = background_sync._loop
        background_sync._loop = real if tended else lambda writer, lease: None
        run = self.open(run_id)
        background_sync._loop = real
        run.log({"x": 1}, 1)
        return run.checkpoint(1)

    def do(self, run_id, deed):
        lease.LEASE, store = 0, runstore.open(self.root)
        if deed in ("finished", "resumed", "overwritten"):
            run = self.open(run_id, resume="overwrite" if deed == "overwritten" else "must")
            run.log({"x": -2}, run.restore() + 1)
            run.finish() if deed == "finished" else run.flush()
        elif deed == "compacted":
            from runstore.history.maintenance.compaction import compact

            compact(store.path, run_id)
        else:
            store.delete(run_id)
            if deed == "purged":
                from runstore.history.maintenance.deletion import purge

                purge(store.path, run_id)

    def call(self, run_id, call):
        run, deadline = self.runs[run_id], time.monotonic() + _PATIENCE
        try:
            run.log({"x": 2}, 2)
            while call == "log" and time.monotonic() < deadline:
                run.log({"x": 2}, 2)
                time.sleep(0.05)
            return f"returned {getattr(run, call)()}"
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def read(self, run_id):
        from runstore.history.checkpoints.results import latest
        from runstore.history.state.reader import RunReader

        if run := RunReader(runstore.open(self.root).path, run_id).read():
            saved = [found.leader.event.step for found in run.assembly.whole]
            return {"last": latest(run, "x").stats.last, "checkpoints": saved}
        return None

    def read_as_the_other_compacts(self, run_id):
        """Stop between opening the log and reading it, until the next line comes."""
        real = regular._open

        def pausing(path):
            file = real(path)
            if str(path).endswith(".wal"):
                regular._open = real
                print(json.dumps("paused"), flush=True)
                input()
            return file

        regular._open = pausing
        return self.read(run_id)


class Link:
    """Calls the methods of a `Host`."""

    def __init__(self, name):
        command = ["unshare", "--uts", "--pid", "--fork", "--mount-proc", sys.executable]
        self.process = subprocess.Popen(
            [*command, "-m", __spec__.name, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(self, *call):
        self.send(*call)
        return self.receive()

    def send(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def signal(self, number):
        os.killpg(self.process.pid, number)


def serve(name):
    subprocess.run(["hostname", name], check=True)
    warnings.simplefilter("ignore")
    host = Host(name)
    while line := sys.stdin.readline():
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(host, method)(*arguments)), flush=True)


def main():
    job, other, outcomes = Link("a"), Link("b"), {}
    cases = {case: case.split("-") for case in [*CASES, "compacted-checkpoint"]}
    for case, (_, call) in cases.items():
        assert job("train", case, call == "log")
    job.signal(signal.SIGSTOP)
    for case, (deed, _) in cases.items():
        other("do", case, deed)
    job.signal(signal.SIGCONT)
    for case, (_, call) in cases.items():
        outcomes[case] = {"call": job("call", case, call), "run": other("read", case)}

    job("train", "stale", False)
    assert other("read_as_the_other_compacts", "stale") == "paused"
    job("call", "stale", "finish")
    outcomes["stale"] = other("go on")
    outcomes["race"] = nfs_race.play([job, other])
    for case, outcome in outcomes.items():
        print("outcome:", json.dumps([case, outcome]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
