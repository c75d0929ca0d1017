"""The app: which address leads where. The routes under api/ and download/ are internal."""

import asyncio
import gzip
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import Any, get_type_hints

import msgspec
import numpy as np
import polars as pl
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from runstore.dashboard import assets, downloads, listing
from runstore.dashboard.answers import (
    charts,
    comparison,
    console,
    details,
    histograms,
    influence,
    media,
    named_views,
)
from runstore.dashboard.guard import Access, Guard
from runstore.dashboard.store import DashboardStore, before_query
from runstore.errors import Error, InvalidError, NotFoundError, StorageError
from runstore.query import strict_json

_MAX_BODY = 1 << 20
_ZIP_FROM = 1 << 12  # bytes

Answerer = Callable[[DashboardStore, Any], Any]
Sender = Callable[[DashboardStore, Mapping[str, str]], Response]

# Each takes the store and a `Question`, whose type is that of its second parameter.
_API: dict[str, Answerer] = {
    "fields": listing.fields,
    "damage": listing.damage,
    "staleness": listing.staleness,
    "runs": listing.runs,
    "chosen": listing.chosen,
    "suggestions": listing.suggestions,
    "sweep": listing.sweep,
    "influence": influence.ranked,
    "influence-csv": influence.csv,
    "outline": charts.outline,
    "curves": charts.curves,
    "marks": charts.marks,
    "verdicts": charts.verdicts,
    "groups": charts.groups,
    "operands": charts.operands,
    "curves-call": charts.call,
    "curves-csv": charts.csv,
    "config-diff": comparison.config,
    "differences": comparison.differences,
    "code-diff": comparison.code,
    "environment-diff": comparison.environment,
    "parting": comparison.parting,
    "run": details.run,
    "origin": details.origin,
    "alerts": details.alerts,
    "consumers": details.consumers,
    "console": details.console,
    "system": details.system,
    "media": media.index,
    "value": media.value,
    "points-csv": media.points_csv,
    "histograms": histograms.heat_map,
    "sql": console.ask,
    "sql-csv": console.csv,
    "views": console.views,
    "named-views": named_views.every,
    "named-view": named_views.find,
    "save-view": named_views.save,
    "remove-view": named_views.remove,
}
_DOWNLOADS: dict[str, Sender] = {
    "file": downloads.file,
    "value": downloads.value,
    "preview": downloads.preview,
    "checkpoint": downloads.checkpoint,
}


def create_app(store: DashboardStore, access: Access, prefix: str = "") -> ASGIApp:
    """Return the dashboard as an ASGI app.

    `prefix` is for a proxy that passes its part of the path on. One that cuts it off needs none.
    """
    home = home_of(prefix)
    routes = [
        Route(f"{home}/", assets.serve),
        Route(f"{home}/static/{{name:path}}", assets.serve),
        *(_asking(f"{home}/api/{name}", store, each) for name, each in _API.items()),
        *(_sending(f"{home}/download/{name}", store, each) for name, each in _DOWNLOADS.items()),
    ]
    expected = dict.fromkeys((Error, msgspec.ValidationError, ClientDisconnect), _refusal)
    app = Starlette(routes=routes, exception_handlers=expected)
    app.router.redirect_slashes = False  # it would name a host that only the proxy knows
    return Guard(app, access, home)


def home_of(prefix: str) -> str:
    """Return a prefix as a path with a leading slash and no trailing one, or "" for none."""
    if not re.fullmatch(r"[\w.~@+/-]*", prefix, re.ASCII):
        raise InvalidError(f"the prefix {prefix!r} is not a plain path, such as /runs")
    return "".join(f"/{part}" for part in prefix.split("/") if part)


def _asking(path: str, store: DashboardStore, answerer: Answerer) -> Route:
    question = list(get_type_hints(answerer).values())[1]

    def answer(body: bytes, may_zip: bool, has_left: Callable[[], bool]) -> Response:
        def stop_if_left() -> None:
            if has_left():
                raise ClientDisconnect

        before_query.set(stop_if_left)  # in this call's own copy of the context
        try:
            asked = msgspec.json.decode(body, type=question)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidError(f"the request is malformed: {error}") from None
        if isinstance(result := answerer(store, asked), Response):
            return result
        content = msgspec.json.encode(strict_json.plain(result, _for_json))
        if may_zip and len(content) >= _ZIP_FROM:
            zipped = {"content-encoding": "gzip"}
            return Response(gzip.compress(content, 1), 200, zipped, "application/json")
        return Response(content, media_type="application/json")

    async def endpoint(request: Request) -> Response:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _MAX_BODY:
                raise HTTPException(413)
        may_zip = "gzip" in request.headers.get("accept-encoding", "")
        leaving = asyncio.ensure_future(request.receive())  # no other message can follow the body
        try:
            return await run_in_threadpool(answer, bytes(body), may_zip, leaving.done)
        finally:
            leaving.cancel()

    return Route(path, endpoint, methods=["POST"])


def _for_json(value: Any) -> Any:
    """Turn a frame into a list of rows, and a time into milliseconds since 1970."""
    if isinstance(value, np.ndarray):  # which is for drawing, so NaN and ±inf become null, not text
        return value.tolist()
    if isinstance(value, pl.DataFrame):
        return strict_json.plain(value.to_dicts(), _for_json)
    if is_dataclass(value) and not isinstance(value, type):
        return strict_json.plain(asdict(value), _for_json)
    return value.timestamp() * 1000 if isinstance(value, datetime) else value


def _sending(path: str, store: DashboardStore, sender: Sender) -> Route:
    return Route(path, lambda request: sender(store, dict(request.query_params)))


def _refusal(_: Request, error: Exception) -> Response:
    status = {NotFoundError: 404, StorageError: 500}
    code = next((code for kind, code in status.items() if isinstance(error, kind)), 400)
    return PlainTextResponse(str(error), code)
