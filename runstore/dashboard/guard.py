"""Who may talk to the dashboard, and what a browser may do with its answers."""

import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runstore.errors import InvalidError

# plotly.js adds an empty style element, and fills it through the object model.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; "
    "img-src 'self' data: blob:; media-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    """Say whether a name or an address can only mean this machine."""
    address = _address_of(host)
    return address.is_loopback if address else host.lower() == "localhost"


class Access:
    """The names under which a server that listens on `host` answers, and its token."""

    def __init__(
        self, host: str = "127.0.0.1", token: str | None = None, names: Iterable[str] = ()
    ) -> None:
        if token is not None and not (token.isascii() and token.isprintable() and token.strip()):
            raise InvalidError("a token is printable ASCII, and not empty")
        self._public = not is_loopback(host)
        self.token = token or (secrets.token_urlsafe(24) if self._public else None)
        own = [host, socket.gethostname()] if self._public else []
        self._names = {_name_in(name) for name in (*names, *own)} - {""}

    def answers_to(self, host_header: str) -> bool:
        """Say whether a request's Host names this server. A tunnel may change the port."""
        # An IP address is safe: a hostile page can rebind only a name to this server.
        name = _name_in(host_header)
        return is_loopback(name) or name in self._names or bool(self._public and _address_of(name))


class Guard:
    """Middleware that refuses what `access` does not allow, and adds the security headers."""

    def __init__(self, app: ASGIApp, access: Access, home: str) -> None:
        self._app, self._access, self._home = app, access, home

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if scope["type"] == "http":
            answer = self._refusal(Request(scope)) or self._app
            await answer(scope, receive, send_with_headers)
        elif scope["type"] == "lifespan":
            await self._app(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        """Return the answer to a request that must not reach the app, or else None."""
        headers = request.headers
        if not self._access.answers_to(host := headers.get("host", "")):
            advice = "If that is its proxy or its own name, start it with --allow-host."
            return PlainTextResponse(f"The dashboard does not answer as {host!r}. {advice}", 403)
        is_home = request.scope["path"].rstrip("/") == self._home
        is_link = is_home and headers.get("sec-fetch-dest") == "document"
        if _is_foreign(headers) and not (is_link and request.method == "GET"):
            return PlainTextResponse("The dashboard does not answer other sites.", 403)
        if self._home and request.scope["path"] == self._home:
            # First to the folder, or a cookie would be set on its parent.
            query = f"?{request.url.query}" if request.url.query else ""
            return RedirectResponse(f"./{self._home.rpartition('/')[2]}/{query}")
        return _sign_in(request, self._access.token) if self._access.token else None


def _is_foreign(headers: Headers) -> bool:
    # The browser's own verdict comes first, because a proxy may have rewritten Host.
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers["host"].lower()


def _sign_in(request: Request, token: str) -> Response | None:
    # Cookies ignore ports, so each dashboard on a host needs a name of its own.
    cookie = f"runstore-{hashlib.sha256(token.encode()).hexdigest()[:8]}"
    is_known = _same(request.cookies.get(cookie, ""), token)
    if is_known and not (request.method == "GET" and "token" in request.query_params):
        return None
    if is_known or _same(request.query_params.get("token", ""), token):
        page = "" if request.scope["path"].endswith("/") else request.scope["path"].split("/")[-1]
        answer = RedirectResponse(f"./{page}", 303)
        # With no path, it goes only to the folder that the browser sees, under a shared proxy too.
        answer.set_cookie(cookie, token, path=None, httponly=True, samesite="lax")
        return answer
    message = "This dashboard needs its token. Open the address that runstore ui printed."
    return PlainTextResponse(message, 401)


def _same(given: str, token: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), token.encode())


def _name_in(host: str) -> str:
    with suppress(ValueError):
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    return ""


def _address_of(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(name)
    return None
