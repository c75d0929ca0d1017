"""A real SLURM with one node, in namespaces that have no network but loopback. It needs root."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support import HANG, kill_with_children, wait_until

_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=100
KillWait={hang}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_BOOT = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # without a second address, getaddrinfo gives SLURM none
mkdir state spool
mungekey --create --keyfile key
munged --force --key-file "$PWD/key" --socket "$PWD/munge" --pid-file "$PWD/munged.pid" \\
    --log-file "$PWD/munged.log" --seed-file "$PWD/seed"
slurmctld -D &
slurmd -D &
touch booted
wait
"""


class Slurm:
    """Runs commands beside the cluster. `close` ends its daemons, and all that is left of a job."""

    def __init__(self, folder):
        assert shutil.which("slurmctld"), "SLURM is not installed: .ci/run does that"
        self._conf, log = folder / "slurm.conf", folder / "log"
        self._conf.write_text(_CONF.format(folder=folder, hang=HANG))
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        with log.open("w") as output:
            self._unshare = subprocess.Popen(
                ["unshare", *namespaces, "bash", "-c", _BOOT],
                cwd=folder,
                env=self._environment(),
                stdout=output,
                stderr=output,
            )
        try:
            wait_until(lambda: (folder / "booted").exists() or self._unshare.poll() is not None)
            (self._first,) = psutil.Process(self._unshare.pid).children()
            wait_until(lambda: self("sinfo", "--noheader", "--format=%T") == "idle")
        except BaseException as error:
            error.add_note(log.read_text())
            self.close()
            raise

    def start(self, *command, **environment):
        """Start a command in the cluster's namespaces, with the tests' Python on the PATH."""
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--uts", "--pid", "--mount"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={os.getcwd()}", *map(str, command)],
            env=self._environment() | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def __call__(self, *command, **environment):
        """Run a command that must succeed, and return what it prints."""
        process = self.start(*command, **environment)
        output = process.communicate(timeout=HANG)[0]
        assert process.returncode == 0, output
        return output.strip()

    def state(self, job):
        time.sleep(0.2)  # it is polled, and the jobs need the cores
        return self("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    def update(self, job, setting):
        self("scontrol", "update", f"JobId={job}", setting)

    def close(self):
        if self._unshare.poll() is None:
            kill_with_children(self._unshare)

    def _environment(self):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return os.environ | {"SLURM_CONF": str(self._conf), "PATH": path, "PWD": os.getcwd()}
