"""`runstore watch --notify`, with Apprise, against servers on loopback."""

import email
import email.policy
import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support import python
from tests.system.offline import ONLY_LOOPBACK

SECRET = "hunter2"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.status == 200:
            self.server.taken.append((self.path, json.loads(body)))
        self.send_response(self.server.status, f"of {self.path}")
        self.end_headers()
        self.wfile.write(b"ok" if self.server.status == 200 else self.path.encode())


class Mail(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.taken.append(
                    email.message_from_bytes(content, policy=email.policy.default)
                )
            self.wfile.write(b"250 ok\r\n")


@contextmanager
def serving(kind, handler):
    with kind(("127.0.0.1", 0), handler) as server:
        server.status, server.taken, server.at = 200, [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hook():
    with serving(HTTPServer, Webhook) as server:
        yield server


def watch(*arguments, code=0, before=""):
    """Look once, and check that the secret is in no output and no file."""
    source = f"{ONLY_LOOPBACK}\n{before}\nfrom runstore.cli import main\nmain()"
    done = python(source, "watch", "--once", *arguments)
    assert done.returncode == code, done.stderr
    assert SECRET not in done.stdout + done.stderr
    for path in filter(Path.is_file, Path().rglob("*")):
        assert SECRET.encode() not in bytes(path) + path.read_bytes()
    return done.stderr


def test_a_webhook_that_was_down_gets_the_alert_later_and_the_mail_comes_once(run, hook):
    run.alert("Look\r\nBcc: other@example.org", "<b>é</b>")
    with serving(socketserver.TCPServer, Mail) as mail:
        urls = ["--notify", f"json://me:{SECRET}@{hook.at}/{SECRET}"]
        urls += ["--notify", f"mailto://{mail.at}?from=a@example.org&to=b@example.org"]
        hook.status = 503
        assert "answered with the status 503. It will be tried again" in watch(*urls, code=1)
        hook.status = 200
        assert watch(*urls) == ""
    ((path, posted),), (message,) = hook.taken, mail.taken
    assert (path, posted["message"]) == (f"/{SECRET}", "<b>é</b>")
    assert message["Subject"].startswith("Run r: Look")
    assert message["Bcc"] is None
    assert (message.get_content_type(), message.get_content().strip()) == ("text/plain", "<b>é</b>")


def test_logged_text_is_no_markup_in_slack(run, hook):
    run.alert("<!channel>", "<!channel> <https://example.org|click>")
    moved = "from apprise.plugins.slack import NotifySlack\n"
    moved += f"NotifySlack.webhook_url = 'http://{hook.at}'"
    watch("--notify", f"slack://T1/B2/{SECRET}", before=moved)
    ((path, posted),) = hook.taken
    assert path == f"/T1/B2/{SECRET}"
    assert ("channel" in str(posted), "<" in str(posted)) == (True, False)


def test_urls_from_the_environment_do_not_reach_a_command(hook, monkeypatch):
    with serving(HTTPServer, Webhook) as closed:
        monkeypatch.setenv("RUNSTORE_NOTIFY", f"json://{closed.at}/{SECRET} json://{hook.at}/a")
    said = watch("--when", "select 'It works' as title", "--exec", "env", code=1)
    assert "--notify 1 (JSON) did not take 'It works': the server cannot be reached" in said
    assert [posted["title"] for _, posted in hook.taken] == ["It works"]


@pytest.mark.parametrize(
    "url", [f"https://127.0.0.1/{SECRET}", f"json://127.0.0.1?method={SECRET}"]
)
def test_a_url_that_is_refused_is_not_shown(url):
    assert "does not take the URL of --notify 1" in watch("--notify", url, code=1)
