"""Answers that a real server cannot be made to give, from a scripted one on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import runstore
from runstore.remote.backends import s3


@pytest.fixture
def answers(monkeypatch):
    """The statuses and bodies still to be given. After them, all requests succeed."""
    waiting = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # which has "Expect: 100-continue"

        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            success = 200, b"content" * (self.command == "GET")
            status, body = waiting.pop(0) if waiting else success
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        monkeypatch.setattr(s3, "RETRY_DELAYS", (0, 0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield waiting
        server.shutdown()


def error(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
@pytest.mark.parametrize(
    "body",
    [error("TooManyRequests"), error("NoSuchKey"), error("PreconditionFailed"), b"<p>busy", b""],
)
def test_a_busy_server_is_asked_again_whatever_its_code(answers, status, body):
    bucket = s3.S3("s3://bucket")
    for request, expected in (
        (lambda: bucket.get("key")[0], b"content"),
        (lambda: bucket.has("key"), True),
        (lambda: bucket.create("key", b"data"), True),
    ):
        answers += [(status, body)] * 3
        assert (request(), answers) == (expected, [])


@pytest.mark.parametrize(("status", "tries"), [(429, 4), (400, 1), (403, 1), (501, 1)])
def test_it_gives_up_and_names_the_answer(answers, status, tries):
    answers += [(status, error("Refused"))] * 10
    with pytest.raises(runstore.Error, match="answers Refused"):
        s3.S3("s3://bucket").get("key")
    assert len(answers) == 10 - tries
