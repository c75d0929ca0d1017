"""Keeping known secrets out of what a run records unasked."""

from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from runstore import events
from runstore.events import Console, Ended

HIDDEN = "<hidden>"

_Text = TypeVar("_Text", str, str | None)


@dataclass(frozen=True)
class Mask:
    secrets: tuple[str, ...] = field(default=(), repr=False)  # longest first: one may hold another

    @classmethod
    def of(cls, secrets: list[str] | None) -> "Mask":
        return cls(tuple(sorted(filter(None, secrets or ()), key=len, reverse=True)))

    def text(self, text: _Text) -> _Text:
        for secret in self.secrets:
            text = text and text.replace(secret, HIDDEN)
        return text

    def content(self, content: bytes) -> bytes:
        for secret in self.secrets:
            content = content.replace(secret.encode(), HIDDEN.encode())
        return content

    def ending(self, ended: Ended) -> Ended:
        return replace(ended, error=self.text(ended.error), traceback=self.text(ended.traceback))

    def line(self, body: bytes) -> bytes:
        """An encoded line of the console."""
        if self.content(body) != body and isinstance(line := events.decode(body), Console):
            return events.encode(replace(line, text=self.text(line.text)))
        return body
