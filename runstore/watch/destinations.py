"""Where alerts go: the terminal, a command, or a service that Apprise knows.

A URL or a command may hold a secret. So a destination has a label for messages and a slow hash for
its file, and no message of Apprise's is passed on.
"""

import hashlib
import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from typing import Protocol

import msgspec

from runstore.errors import Error, InvalidError, needs_extra
from runstore.printing import inert
from runstore.watch.alert import Alert

TIMEOUT = 60.0  # seconds for one delivery
URL_VARIABLE = "RUNSTORE_NOTIFY"

_MAX_TITLE, _MAX_TEXT = 250, 4000  # characters; the system limits the size of an environment


class DeliveryError(Error):
    """A destination has not taken an alert. The message holds no secret."""


class Destination(Protocol):
    """Takes alerts."""

    id: str
    label: str

    def deliver(self, alert: Alert) -> None:
        """Hand the alert over, or raise `DeliveryError`."""


class Terminal:
    """Prints each alert as one line."""

    id, label = "terminal", "standard output"

    def deliver(self, alert: Alert) -> None:
        """Print the alert. If nobody reads the output any more, that ends the command."""
        line = ". ".join(filter(None, (alert.title, alert.text)))
        print(f"{alert.time:%Y-%m-%d %H:%M:%S %Z}  {inert(line)}", flush=True)


class Command:
    """Runs a line of shell for each alert, which it gets in the environment and on stdin."""

    def __init__(self, line: str, number: int) -> None:
        if not line.strip():
            raise InvalidError(f"--exec {number} is empty")
        self._line, self.id, self.label = line, _slow_hash("exec", line), f"--exec {number}"

    def deliver(self, alert: Alert) -> None:
        """Run the command, which has to exit with 0 in time."""
        facts = {"ID": alert.id, "KIND": alert.kind, "RUN_ID": alert.run_id, "STEP": alert.step}
        named = {k: _shown("" if v is None else str(v), _MAX_TITLE) for k, v in facts.items()}
        named |= {"TITLE": _shown(alert.title, _MAX_TITLE), "TEXT": _shown(alert.text, _MAX_TEXT)}
        env = {name: value for name, value in os.environb.items() if name != URL_VARIABLE.encode()}
        env |= {f"RUNSTORE_ALERT_{name}".encode(): text.encode() for name, text in named.items()}
        whole = json.dumps(msgspec.to_builtins(alert)).encode() + b"\n"  # in ASCII
        try:
            process = subprocess.Popen(
                ["sh", "-c", self._line], stdin=subprocess.PIPE, env=env, start_new_session=True
            )
        except OSError as error:
            raise DeliveryError(f"it cannot be started: {error.strerror}") from None
        with process:
            try:
                process.communicate(whole, TIMEOUT)
            except subprocess.TimeoutExpired:
                raise DeliveryError(f"it has not ended in {TIMEOUT:.0f} s") from None
            finally:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise DeliveryError(f"it has ended with the exit code {process.returncode}")


class Service:
    """Sends each alert to one URL, through Apprise."""

    def __init__(self, url: str, number: int) -> None:
        with needs_extra("notify", "--notify"):
            import apprise

        self._apprise, service = apprise.Apprise(), None
        with suppress(Exception):  # whose message may quote the URL
            service = apprise.Apprise.instantiate(url.strip())
        if service is None or not self._apprise.add(service):
            raise InvalidError(
                f"Apprise does not take the URL of --notify {number}, which is not shown as it may "
                "hold a secret. For a plain webhook, write jsons:// in place of https://"
            )
        self.id = _slow_hash("notify", url.strip())
        self.label = f"--notify {number} ({service.service_name})"

    def deliver(self, alert: Alert) -> None:
        """Send the alert as plain text, which Apprise escapes for services that take markup."""
        title = _shown(alert.title, _MAX_TITLE)
        with self._apprise.notify(
            title=title,
            body=_shown(alert.text, _MAX_TEXT).strip() or title,
            notify_type="failure" if alert.kind in ("crashed", "failed") else "warning",
            body_format="text",
            timeout=TIMEOUT,
        ) as result:
            if not result:
                said = " ".join(entry.message for entry in result.logs())
                status = re.search(r"\berror=([1-5]\d\d)\b", said)
                raise DeliveryError(
                    f"the server has answered with the status {status[1]}"
                    if status
                    else "the server cannot be reached, or has refused it"
                )


def _shown(text: str, most: int) -> str:
    """Cut text to a length, and spell out its control characters but for the ends of lines."""
    shown = "\n".join(map(inert, text[: most + 1].split("\n")))
    return shown if len(shown) <= most else shown[: most - 3] + "..."


def _slow_hash(kind: str, secret: str) -> str:
    """A quick hash would let a short password be guessed from a file's name."""
    return hashlib.scrypt(os.fsencode(secret), salt=kind.encode(), n=2**13, r=8, p=1).hex()[:20]
