"""A real Linux NFS server and two clients, in a User-Mode Linux guest with no network device.

The guest sees this machine's files read-only, and one export at /mnt/a and at /mnt/b. Each of the
two mounts has its own caches, host name and server address. With one name and address, NFS 4 would
take them for one client, and would not recall a reader's delegation when the other writes.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support import HANG, kill_with_children

REPO = Path(__file__).parents[2]

_MOUNTS = {"3": "-o vers=3,nolock,nosharecache $1:/mnt/export"}
_MOUNTS["4.2"] = "-o vers=4.2,nosharecache $1:/"
VERSIONS = list(_MOUNTS)

_BOOT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 HOME=/mnt/tmp TMPDIR=/mnt/tmp
(
    set -e
    mount -t proc proc /proc
    mount -t sysfs sys /sys
    for folder in /mnt /run /var/lib/nfs; do mount -t tmpfs tmpfs $folder; done
    mkdir -p /mnt/a /mnt/b /mnt/export /mnt/tmp /run/rpcbind /run/uml/lib/modules
    mkdir /var/lib/nfs/v4recovery
    touch /var/lib/nfs/etab /var/lib/nfs/rmtab
    ln -s /usr/lib/uml/modules/$(uname -r) /run/uml/lib/modules
    modprobe --all --dirname /run/uml nfsd nfsv3 nfsv4
    ip link set lo up
    mount -t tmpfs tmpfs /mnt/export
    mount -t nfsd nfsd /proc/fs/nfsd
    rpcbind
    exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check 127.0.0.1:/mnt/export
    rpc.mountd
    rpc.nfsd --grace-time 10 --lease-time 10 4
    unshare --uts sh -c 'hostname $0; mount -t nfs {mount} /mnt/$0' a 127.0.0.1
    unshare --uts sh -c 'hostname $0; mount -t nfs {mount} /mnt/$0' b 127.0.0.2
    cd {repo}
    {command}
)
echo "guest exit code: $?"
sleep 1
echo o > /proc/sysrq-trigger
sleep 60
"""


def run_in_guest(command, version, folder):
    """Boot a guest with that version of NFS, run the command in it, and return its lines."""
    assert shutil.which("linux.uml"), "User-Mode Linux is not installed: .ci/run does that"
    init, console = folder / "init", folder / "console"
    repo, words = shlex.quote(str(REPO)), shlex.join(command)
    init.write_text(_BOOT.format(mount=_MOUNTS[version], repo=repo, command=words))
    init.chmod(0o755)
    options = ["mem=2G", "rootfstype=hostfs", "rootflags=/", "ro", "con=null", "con0=null,fd:1"]
    guest = subprocess.Popen(
        ["linux.uml", *options, f"init={init}", f"uml_dir={folder}", "quiet"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": os.environ["PATH"], "HOME": str(folder)},
        start_new_session=True,  # it signals its whole process group as it halts
    )
    try:
        console.write_bytes(guest.communicate(timeout=2 * HANG)[0])
    finally:
        if guest.poll() is None:
            kill_with_children(guest)
    lines = console.read_text(errors="replace").splitlines()
    assert "guest exit code: 0" in lines, "\n".join(lines)
    return lines
