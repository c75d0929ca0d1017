"""The page's own files, and plotly.js from the installed Plotly package."""

import gzip
import hashlib
from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"


class _Asset(NamedTuple):
    """A static file, plain and compressed, with its ETag."""

    content: bytes
    zipped: bytes
    tag: str


async def serve(request: Request) -> Response:
    """Send a static file, unless the browser has it already."""
    name = request.path_params.get("name", "index.html")
    if name not in (assets := load()):
        raise HTTPException(404)
    asset = assets[name]
    headers = {"etag": asset.tag, "cache-control": "private, no-cache", "vary": "accept-encoding"}
    if request.headers.get("if-none-match") == asset.tag:
        return Response(None, 304, headers)
    kind = _TYPES[PurePosixPath(name).suffix]
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(asset.zipped, 200, headers | {"content-encoding": "gzip"}, kind)
    return Response(asset.content, 200, headers, kind)


@cache
def load() -> dict[str, _Asset]:
    """Read and compress every static file, once."""
    own = sorted(files(__package__).joinpath("static").iterdir(), key=lambda file: file.name)
    plotly = files("plotly").joinpath("package_data").joinpath("plotly.min.js")
    # Or else the browser would learn of the modules in five round trips, one import at a time.
    scripts = (file.name for file in own if file.name.endswith(".js"))
    links = "".join(f'<link rel="modulepreload" href="static/{name}">' for name in scripts)
    assets = {}
    for file in (*own, plotly):
        if PurePosixPath(file.name).suffix in _TYPES:
            content = file.read_bytes()
            if file.name == "index.html":
                content = content.replace(b"</head>", f"{links}</head>".encode())
            tag = f'W/"{hashlib.sha256(content).hexdigest()[:16]}"'
            assets[file.name] = _Asset(content, gzip.compress(content, 3), tag)
    return assets
