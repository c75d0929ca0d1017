"""Where another store is: a folder, or an s3:// URL. It loads nothing heavy."""

import os
import re
from pathlib import Path

from runstore import naming
from runstore.errors import InvalidError, UnsupportedError

Address = Path | str

_S3 = re.compile(r"s3://[A-Za-z0-9][A-Za-z0-9._-]*(/[^/\x00-\x1f\ud800-\udfff]+)*")
_SCP = re.compile(r"[^/\\:]{2,}:(?!//)")  # one letter is a drive


def locate(where: naming.StorePath) -> Address:
    """Check where a store is, and return a folder as a Path or a URL as text."""
    where = (os.environ.get("RUNSTORE_DIR") or None) if where is None else where
    text = os.fspath(where) if isinstance(where, str | os.PathLike) else None
    if isinstance(where, Path) and where.parts[:1] == ("s3:",):
        raise InvalidError("give an s3:// URL as text: a Path loses its double slash")
    if not (isinstance(text, str) and "://" in text):
        return naming.locate(where)
    if "@" in text or "?" in text:  # so it must not be repeated
        raise InvalidError(
            "a store's URL takes no credentials or options: set AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or AWS_PROFILE"
        )
    url = text.rstrip("/")
    if not _S3.fullmatch(url) or {".", ".."} & set(url.split("/")):
        raise InvalidError(f"invalid store {text!r}: name a folder, or s3://BUCKET/PREFIX")
    return url


def other_than(own: Address, where: naming.StorePath) -> Address:
    """Locate the other store of a copy, which must not be the store at `own`."""
    if where is None:
        raise UnsupportedError("name the other store: a folder, or s3://BUCKET/PREFIX")
    if isinstance(where, str) and _SCP.match(where):
        raise InvalidError(
            "a store is a folder or s3://BUCKET/PREFIX, and not HOST:PATH. Mount the other "
            "machine's folder, or for a local one with a colon in its name, begin with ./"
        )
    other = locate(where)
    if _real(other) == _real(own):
        raise InvalidError(f"{other} is this very store: name another")
    return other


def _real(address: Address) -> str:
    return os.path.realpath(address) if isinstance(address, Path) else address
