"""A SeaweedFS server on loopback, and the settings that lead boto3 to it and nowhere else."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "runstore-tests"
KEY, SECRET = "KEYOFTHETESTS", "secret-of-the-tests"

_INSTALLED = Path(__file__).parents[2] / ".seaweedfs" / "bin"
_PORTS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class Server:
    def __init__(self, folder):
        self._program = shutil.which("weed") or shutil.which("weed", path=_INSTALLED)
        assert self._program, "SeaweedFS is not installed: make test-all does that"
        self._folder, self._process = folder, None
        self._ports = dict(zip(_PORTS, _free_ports(), strict=False))
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"

    def use(self, setenv, delenv):
        """Replace this process's AWS settings."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            setenv(name, value)

    def client(self):
        config = Config(retries={"total_max_attempts": 1}, read_timeout=10)
        return boto3.session.Session().client("s3", config=config)

    def start(self):
        """Call `use` first."""
        assert os.environ["AWS_ENDPOINT_URL"] == self.endpoint
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        identities = {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (self._folder / "s3.json").write_text(json.dumps(identities))
        command = [
            *(self._program, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=32", "-volume.minFreeSpace=100MiB", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        with (log := self._folder / "log").open("ab") as file:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=file, stderr=file)
        client, deadline = self.client(), time.monotonic() + 180
        while not _takes_writes(client):
            is_coming = self._process.poll() is None and time.monotonic() < deadline
            assert is_coming, log.read_text()[-3000:]
            time.sleep(0.2)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        for port in self._ports.values():  # no flag says where these go
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink(missing_ok=True)


def _free_ports():
    """Below those that the system hands out, so that none is taken while the server is down."""
    for port in range(20_000 + os.getpid() % 1000 * 10, 32_000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def _takes_writes(client):
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)
        client.get_object(Bucket=BUCKET, Key="ready")["Body"].read()
    except (BotoCoreError, ClientError):
        return False
    return True
