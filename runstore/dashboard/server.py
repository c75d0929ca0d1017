"""Listening on an address, and serving the app there."""

import errno
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

from runstore.dashboard.questions import OfRuns
from runstore.dashboard.store import DashboardStore
from runstore.errors import Error, InvalidError, needs_extra

with needs_extra("ui", "runstore ui"):
    import plotly  # noqa: F401
    import uvicorn

    from runstore.dashboard import assets, listing, routes
    from runstore.dashboard.answers import charts
    from runstore.dashboard.guard import Access

_PORTS = range(6116, 6136)  # tried in order, when none is given
_CHOSEN_AT_FIRST = 10  # runs, as in the page


class Server:
    """Serves the dashboard. It listens from the start, so `url` can be opened before `run`."""

    def __init__(
        self,
        store: DashboardStore,
        host: str = "127.0.0.1",
        port: int | None = None,
        *,
        token: str | None = None,
        names: Iterable[str] = (),
        prefix: str = "",
    ) -> None:
        access = Access(host, token, names)
        app = routes.create_app(store, access, prefix)
        assets.load()
        self._socket = _listen(host, _PORTS if port is None else [port])
        name = socket.gethostname() if host in ("0.0.0.0", "::") else host
        place = f"{f'[{name}]' if ':' in name else name}:{self._socket.getsockname()[1]}"
        query = f"?token={quote(access.token, safe='')}" if access.token else ""
        self.url = f"http://{place}{routes.home_of(prefix)}/{query}"
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
        )
        self._server = uvicorn.Server(config)
        self._warming = threading.Thread(target=_warm_up, args=[store])

    def run(self) -> None:
        """Answer requests until Ctrl-C, or `stop`."""
        self._warming.start()
        try:
            with self._socket:
                self._server.run([self._socket])
        finally:
            self._warming.join()

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._server.should_exit = True


def _warm_up(store: DashboardStore) -> None:
    """Ask what a first visit will ask, so that its files are checked and cached when it comes."""
    with suppress(Error):  # the page will meet it too, and show it
        first = listing.runs(store, listing.Page(limit=_CHOSEN_AT_FIRST))["runs"]
        if run_ids := [run["run_id"] for run in first]:
            outline = charts.outline(store, charts.Outline(runs=run_ids, known={}))
            if keys := next(filter(None, (run["keys"] for run in outline)), None):
                charts.curves(store, charts.Curves(runs=run_ids, key=keys[0]["key"]))
            charts.marks(store, OfRuns(runs=run_ids))


def _listen(host: str, ports: Iterable[int]) -> socket.socket:
    if not host:
        raise InvalidError("the host is empty")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((host, port), family=family)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                raise InvalidError(f"cannot listen on {host}, port {port}: {error}") from None
        else:
            # asyncio sets it only on sockets that it made. Without it each answer waits 40 ms.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise InvalidError(f"port {port} is in use: choose another with --port")
