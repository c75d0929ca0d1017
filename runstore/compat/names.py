"""Other tools' ids and file names as ones that a store takes."""

import hashlib
import os
import re

from runstore.storage.layout import is_id


def digest(text: str) -> str:
    return hashlib.blake2s(os.fsencode(text), digest_size=4).hexdigest()


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[-100:].strip(".-")


def as_id(text: str) -> str:
    """Other tools allow more in an id."""
    return text if is_id(text) else f"{slug(text)}-{digest(text)}"


def as_name(text: str) -> str:
    """A key or a path as the name of a stored file, which cannot lead out of a folder."""
    parts = re.split(r"[/\\]", re.sub(r"[:\0]", "_", text))
    return "/".join(part for part in parts if part not in ("", ".", "..")) or "file"
