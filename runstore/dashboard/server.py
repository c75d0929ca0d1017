"""Listening on an address, and serving the app there."""

import errno
import socket
import threading
from collections.abc import Iterable
from urllib.parse import quote

from runstore.errors import InvalidError, needs_extra
from runstore.store import Store

with needs_extra("ui", "runstore ui"):
    import plotly  # noqa: F401
    import uvicorn

    from runstore.dashboard import assets, routes, warming
    from runstore.dashboard.guard import Access

_PORTS = range(6116, 6136)  # tried in turn, when none is given


class Server:
    """It listens from the start, so `url` can be opened before `run` is called."""

    def __init__(
        self,
        store: Store,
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
        self._warming = threading.Thread(target=warming.warm_up, args=[store])

    def run(self) -> None:
        """Until Ctrl-C, or `stop`."""
        self._warming.start()
        try:
            with self._socket:
                self._server.run([self._socket])
        finally:
            self._warming.join()

    def stop(self) -> None:
        self._server.should_exit = True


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
