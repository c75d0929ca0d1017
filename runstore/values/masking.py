"""Keeping known secrets out of what a run records unasked."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from runstore import events
from runstore.events import Console, Ended

HIDDEN = "<hidden>"
SHORTEST_KEY = 6  # a shorter API key is a placeholder, which would be found inside ordinary words

_API_KEY = re.compile(r"api[-_]?key$|(wandb|comet)[-_.]?(key|token)$", re.I)
_SECRET_NAME = re.compile(
    r"(?!(.*[-_.+])?(pad|[be]os|unk|sep|cls|mask)[-_]token$)"  # a tokenizer's are no secrets
    r"(.*[-_.+])?(api[-_]?key|access[-_]?key|secret|token|password)",
    re.I,
)
_AWS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_AWS = 16  # local servers take words such as "testing"
_Text = TypeVar("_Text", str, str | None)


def is_secret_name(name: str) -> bool:
    """Whether an argument or a setting of this name is likely to hold a secret."""
    return bool(_SECRET_NAME.fullmatch(name))


def api_keys_in(value: Any, name: str = "") -> Iterator[str]:
    """Yield the texts of a plain config that are named as API keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from api_keys_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from api_keys_in(item, name)
    elif isinstance(value, str) and _API_KEY.search(name) and len(value.strip()) >= SHORTEST_KEY:
        yield value.strip()


def aws_credentials() -> list[str]:
    """List AWS's keys in the environment, which a script may print and a push would then share."""
    values = (os.environ.get(name, "").strip() for name in _AWS)
    return [value for value in values if len(value) >= _SHORTEST_AWS and value.isascii()]


@dataclass(frozen=True)
class Mask:
    """Replaces known secrets with a placeholder."""

    secrets: tuple[str, ...] = field(default=(), repr=False)  # longest first: one may hold another

    @classmethod
    def of(cls, secrets: list[str] | None) -> "Mask":
        """Make the mask for these secrets."""
        return cls(tuple(sorted(filter(None, secrets or ()), key=len, reverse=True)))

    def text(self, text: _Text) -> _Text:
        """Hide the secrets in text."""
        for secret in self.secrets:
            text = text and text.replace(secret, HIDDEN)
        return text

    def config(self, value: Any, name: str = "") -> Any:
        """Hide the secrets in a plain config, and whatever is named as an API key."""
        if isinstance(value, dict):
            return {key: self.config(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.config(item, name) for item in value]
        if isinstance(value, str):
            return HIDDEN if value and _API_KEY.search(name) else self.text(value)
        return value

    def content(self, content: bytes) -> bytes:
        """Hide the secrets in a file's bytes."""
        for secret in self.secrets:
            content = content.replace(secret.encode(), HIDDEN.encode())
        return content

    def ending(self, ended: Ended) -> Ended:
        """Hide the secrets in an attempt's error and traceback."""
        return replace(ended, error=self.text(ended.error), traceback=self.text(ended.traceback))

    def line(self, body: bytes) -> bytes:
        """Hide the secrets in an encoded line of the console."""
        if self.content(body) != body and isinstance(line := events.decode(body), Console):
            return events.encode(replace(line, text=self.text(line.text)))
        return body
