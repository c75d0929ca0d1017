"""The page's own files, and plotly.js, for 3D, from the installed Plotly package."""

import gzip
import hashlib
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
_IMPORTS = re.compile(r'from "(\.[^"]+)";')
_STYLE_IDS = re.compile(rb'getElementById\("([0-9a-f]{32,})"\)')


class _Asset(NamedTuple):
    """A static file, plain and compressed, with its ETag and its Cache-Control."""

    content: bytes
    zipped: bytes
    tag: str
    caching: str = "private, no-cache"


async def serve(request: Request) -> Response:
    """Send a static file, unless the browser has it already."""
    name = request.path_params.get("name", "index.html")
    if name not in (assets := load()):
        raise HTTPException(404)
    asset = assets[name]
    headers = {"etag": asset.tag, "cache-control": asset.caching, "vary": "accept-encoding"}
    if request.headers.get("if-none-match") == asset.tag:
        return Response(None, 304, headers)
    kind = _TYPES[PurePosixPath(name).suffix]
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(asset.zipped, 200, headers | {"content-encoding": "gzip"}, kind)
    return Response(asset.content, 200, headers, kind)


@cache
def load() -> dict[str, _Asset]:
    """Read and compress every static file, once.

    The page names its files in a folder that is called after their content. So a browser keeps
    them, and need not ask after each of some fifty at every visit.
    """
    own = dict(_files_in(files(__package__).joinpath("static")))
    plotly = files("plotly").joinpath("package_data").joinpath("plotly.min.js").read_bytes()
    # Or else the browser would learn of the modules in five round trips, one import at a time.
    head = [f'<link rel="modulepreload" href="static/{n}">' for n in _needed("main.js", own)]
    # plotly.js adds the styles of its maps, which the policy refuses, unless their ids are taken.
    head += [f'<meta id="{name.decode()}">' for name in _STYLE_IDS.findall(plotly)]
    folder = hashlib.sha256(repr(own).encode()).hexdigest()[:16]
    page = own["index.html"].decode().replace("</head>", f"{''.join(head)}</head>")
    own["index.html"] = page.replace('="static/', f'="static/{folder}/').encode()
    assets = {}
    for name, content in (own | {"plotly.min.js": plotly}).items():
        tag = f'W/"{hashlib.sha256(content).hexdigest()[:16]}"'
        assets[name] = _Asset(content, gzip.compress(content, 3), tag)
    kept = "private, max-age=31536000, immutable"
    return assets | {f"{folder}/{name}": assets[name]._replace(caching=kept) for name in own}


def _needed(module: str, own: dict[str, bytes]) -> list[str]:
    """A module and all that it imports as it starts."""
    names = [module]
    for name in names:
        for path in _IMPORTS.findall(own[name].decode()):
            if (other := posixpath.normpath(f"{name}/../{path}")) not in names:
                names.append(other)
    return names


def _files_in(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _files_in(entry, f"{prefix}{entry.name}/")
        elif PurePosixPath(entry.name).suffix in _TYPES:
            yield prefix + entry.name, entry.read_bytes()
