import re
import socket
import sys
from importlib.resources import files

import pytest

from runstore.dashboard import assets
from runstore.dashboard.guard import Access
from runstore.dashboard.server import Server
from runstore.errors import InvalidError, MissingError

PUBLIC = "192.0.2.1"  # an address for documentation: nothing listens on it, or connects to it


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:6116"])
def test_it_answers_as_loopback_on_any_port_as_a_tunnel_needs(client, host):
    assert client.get("/", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "a@localhost", PUBLIC, "[", ""]
)
def test_it_answers_to_no_other_name(client, host):
    for response in (
        client.get("/", headers={"host": host}),
        client.post("/api/runs", json={}, headers={"host": host}),
    ):
        assert response.status_code == 403
        assert "--allow-host" in response.text


def test_a_proxys_name_can_be_allowed(connect):
    client = connect(Access(names=["Hub.example:443"]), address="https://hub.example")
    origin = {"origin": "https://hub.example"}
    assert client.post("/api/runs", json={}, headers=origin).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "http://localhost:9999"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
    ],
)
def test_other_sites_get_no_data(client, headers):
    assert client.post("/api/runs", json={}, headers=headers).status_code == 403
    assert client.get("/download/file?run=r&path=a", headers=headers).status_code == 403


def test_a_link_from_another_site_opens_the_page_but_a_frame_does_not(client):
    def status(destination):
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}
        return client.get("/", headers=headers).status_code

    assert (status("document"), status("iframe")) == (200, 403)


def test_a_proxy_may_rewrite_the_host(client):
    headers = {"origin": "https://hub.example", "sec-fetch-site": "same-origin"}
    assert client.post("/api/runs", json={}, headers=headers).status_code == 200


@pytest.mark.parametrize("host", [PUBLIC, "0.0.0.0", "::", "node7"])
def test_any_address_but_loopback_gets_a_token_of_its_own(host):
    assert Access().token is None
    assert len(Access(host).token) >= 32
    assert Access(host).token != Access(host).token


def test_the_token_is_needed_everywhere_and_moves_from_the_address_into_a_cookie(connect):
    access = Access(PUBLIC)
    client = connect(access, address=f"http://{PUBLIC}")
    for path in ("/", "/static/main.js", "/download/file", "/?token=wrong", "/?token=é"):
        assert client.get(path).status_code == 401
    assert client.post("/api/runs", json={}).status_code == 401

    entered = client.get(f"/?token={access.token}", follow_redirects=False)
    assert entered.headers["location"] == "./"
    assert "HttpOnly" in entered.headers["set-cookie"]
    assert "Path" not in entered.headers["set-cookie"]
    assert client.post("/api/runs", json={}).status_code == 200
    assert client.get("/", headers={"host": "other.example"}).status_code == 403


def test_a_token_can_be_asked_for_on_loopback(connect):
    client = connect(Access(token="a b;c"), prefix="/runs")
    assert client.get("/runs/").status_code == 401
    assert client.get("/runs", params={"token": "a b;c"}).url.path == "/runs/"
    assert client.get("/runs/").status_code == 200
    assert [cookie.path for cookie in client.cookies.jar] == ["/runs"]
    assert client.get("/runs/", params={"token": "a b;c"}).url.query == b""
    with pytest.raises(InvalidError, match="not empty"):
        Access(PUBLIC, token="")


def test_every_answer_carries_the_policy(client):
    refused = client.get("/", headers={"host": "other.example"})
    for response in (client.get("/"), client.get("/no"), client.post("/api/runs"), refused):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy
        assert "unsafe" not in policy
        assert response.headers["x-content-type-options"] == "nosniff"


def test_plotly_comes_from_its_package_and_is_not_sent_twice(client):
    first = client.get("/static/plotly.min.js")
    assert first.content == (files("plotly") / "package_data/plotly.min.js").read_bytes()
    again = client.get("/static/plotly.min.js", headers={"if-none-match": first.headers["etag"]})
    assert again.status_code == 304


def test_a_browser_keeps_the_pages_files_until_one_of_them_changes(client, monkeypatch):
    page = client.get("/")
    (script,) = re.findall(r'src="(static/.*main\.js)"', page.text)
    assert "no-cache" in page.headers["cache-control"]
    assert "immutable" in client.get(f"/{script}").headers["cache-control"]
    changed = dict(assets._files_in(files("runstore.dashboard") / "static")) | {"sql.js": b""}
    monkeypatch.setattr(assets, "_files_in", lambda _: changed.items())
    assert script.removeprefix("static/") not in assets.load.__wrapped__()


def test_only_the_pages_own_files_are_served(client):
    assert client.get("/static/main.js").headers["content-type"].startswith("text/javascript")
    for name in ("..%2Fguard.py", "%2E%2E", "missing.js"):
        assert client.get(f"/static/{name}").status_code == 404


def test_the_page_parses_no_markup_and_names_no_other_host():
    for file in (files("runstore.dashboard") / "static").rglob("*.*"):
        text = file.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"https?://|(inner|outer|Adjacent)HTML|[\"`]/(api|static)", text), file


def test_a_prefix_is_a_plain_path(connect):
    assert connect(prefix="node/7/").get("/node/7/static/main.js").status_code == 200
    assert connect(prefix="node/7/").get("/").status_code == 404
    with pytest.raises(InvalidError, match="plain path"):
        connect(prefix="/{name}")


def test_a_port_in_use_is_a_clear_error(store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InvalidError, match=f"port {port} is in use"):
            Server(store, port=port)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "runstore.dashboard.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(MissingError, match=r"needs uvicorn.*\[ui\]"):
        __import__("runstore.dashboard.server")
