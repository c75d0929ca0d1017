"""Other tools' ids and file names as ones that a store takes."""

import hashlib
import os
import re

from runstore.naming import is_id


def digest(text: str) -> str:
    """Hash text to eight hex digits."""
    return hashlib.blake2s(os.fsencode(text), digest_size=4).hexdigest()


def slug(text: str) -> str:
    """Reduce text to the characters of an id."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[-100:].strip(".-")


def as_id(text: str) -> str:
    """Turn another tool's id, which may hold any character, into a valid one."""
    return text if is_id(text) else f"{slug(text)}-{digest(text)}"


def as_name(text: str) -> str:
    """Turn a key or a path into the name of a stored file, which cannot lead out of a folder."""
    parts = re.split(r"[/\\]", re.sub(r"[:\0]", "_", text))
    return "/".join(part for part in parts if part not in ("", ".", "..")) or "file"
