"""Listening to what Python code prints and logs, without changing where it goes.

The streams stay the same objects and only their `write` is wrapped, so isatty, pdb and Jupyter
see no change, and handlers that already hold a stream are heard too. Records are heard at
`Logger.callHandlers`: a handler of ours on the root logger would disable `basicConfig`.

Nothing tells us when a script assigns `sys.stdout`. A wrapper that passes text on to the old stream
is heard there. One that writes to the old stream's buffer is heard at that buffer, and has its own
`write` wrapped once it has flushed.
"""

import io
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from runstore import events
from runstore.events import Console
from runstore.progress import ipython_shell
from runstore.record.capture.screen import MAX_LINE, Screen
from runstore.values.scalars import as_text

Listener = Callable[[bytes], None]  # of encoded events


class _Tap:
    """Passes what is printed and logged to its listeners. The process has one, for all runs."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()
        self._thread = threading.local()  # `muted`, while a thread's output is not to be heard
        self._screens = {"stdout": Screen(), "stderr": Screen()}
        self._wrapped: list[tuple[Any, str, Any, Any]] = []  # owner, name, before, ours
        self._sink: int | None = None
        self._last_record: object = None
        self._hears_cells = False

    def add(self, listener: Listener) -> None:
        """Add a listener, and wrap the streams and loggers if they are not wrapped yet."""
        self._follow_streams()
        with self._lock:
            self._listeners = [*self._listeners, listener]
            self._wrap_streams()
            # IPython wraps `write` for one cell, and then puts back what it had found.
            if not self._hears_cells and (shell := getattr(ipython_shell(), "events", None)):
                shell.register("pre_execute", self._wrap_streams)
                self._hears_cells = True
            self._wrap(logging.Logger, "callHandlers", self._handling)
        if self._sink is None and hasattr(loguru := sys.modules.get("loguru"), "logger"):
            self._sink = loguru.logger.add(  # type: ignore[union-attr]
                lambda message: self._hear_loguru(message.record), level="INFO", format="{message}"
            )

    def remove(self, listener: Listener) -> None:
        """Remove a listener. The last one gets the unfinished lines, and the wrappers come off."""
        if listener not in self._listeners:
            return
        self._follow_streams()
        if len(self._listeners) == 1:
            self._drain(Screen.close)
            if (sink := self._sink) is not None:
                self._sink = None
                with suppress(ValueError):  # the script has removed all sinks
                    sys.modules["loguru"].logger.remove(sink)
        with self._lock:
            self._listeners = [other for other in self._listeners if other != listener]
            if not self._listeners:
                self._unwrap()

    def tick(self) -> None:
        """Pass on the redrawn lines that have come to rest. It is called every second."""
        self._find_new_buffers()  # flushing is left to the threads that write
        self._drain(Screen.tick)

    def after_fork(self) -> None:
        """Drop the listeners, which are the parent's."""
        self._listeners, self._lock = [], threading.RLock()

    def _wrap_streams(self) -> None:
        with self._lock:
            for name in self._screens if self._listeners else ():
                stream = getattr(sys, name)
                if self._hears_cells:  # ours may be gone. If not, the inner one is muted.
                    self._wrapped = [
                        entry
                        for entry in self._wrapped
                        if entry[0] is not stream or vars(stream).get(entry[1]) is entry[3]
                    ]
                self._wrap_stream(stream, name)
                with suppress(Exception):  # a wrapper from before, such as colorama's
                    if stream.buffer is (original := getattr(sys, f"__{name}__")).buffer:
                        self._wrap_stream(original, name)

    def _wrap_stream(self, stream: Any, name: str) -> None:
        self._wrap(stream, "write", self._writer_for(name))
        if isinstance(stream, io.TextIOWrapper):
            self._wrap(stream, "flush", self._unheard)  # what it holds has been heard
            self._wrap_buffer(stream.buffer, name)

    def _wrap_buffer(self, buffer: Any, name: str) -> None:
        def is_new() -> bool:
            muted = getattr(self._thread, "muted", False)
            return bool(self._listeners) and not (muted or self._is_wrapped(getattr(sys, name)))

        def around_write(write: Any) -> Any:
            def tapped(data: Any) -> Any:
                written = write(data)
                if is_new():
                    with suppress(Exception):
                        encoding = getattr(getattr(sys, name), "encoding", None) or "utf-8"
                        self._hear(name, bytes(data)[:written].decode(encoding, "replace"))
                return written

            return tapped

        def around_flush(flush: Any) -> Any:
            def tapped() -> None:
                flush()
                if is_new() and _buffer_of(stream := getattr(sys, name)) is buffer:
                    with self._lock:
                        self._wrap_stream(stream, name)

            return tapped

        self._wrap(buffer, "write", around_write)
        self._wrap(buffer, "flush", around_flush)

    def _find_new_buffers(self) -> None:
        """Listen to a console that was opened anew, as by `os.fdopen(1, "w")`."""
        for name, descriptor in (("stdout", 1), ("stderr", 2)):
            if (buffer := _buffer_of(getattr(sys, name))) and not self._is_wrapped(buffer):
                with suppress(OSError, ValueError):  # it is no file, or is closed
                    is_console = os.path.sameopenfile(buffer.fileno(), descriptor)
                    if is_console and self._listeners and self._lock.acquire(timeout=1):
                        try:
                            self._wrap_buffer(buffer, name)
                        finally:
                            self._lock.release()

    def _follow_streams(self) -> None:
        """Have streams that replaced ours pass on what they hold, so that it is heard."""
        for stream in (sys.stdout, sys.stderr) if self._listeners else ():
            if not self._is_wrapped(stream) and (buffer := _buffer_of(stream)):
                self._find_new_buffers()
                if self._is_wrapped(buffer):
                    with suppress(OSError, ValueError):
                        stream.flush()

    def _is_wrapped(self, owner: Any, name: str = "write") -> bool:
        return any(owner is entry[0] and name == entry[1] for entry in self._wrapped)

    def _wrap(self, owner: Any, name: str, around: Callable[[Any], Any]) -> None:
        if not self._is_wrapped(owner, name):
            with suppress(AttributeError, TypeError):  # no stream, or one that takes no attributes
                before, ours = vars(owner).get(name), around(getattr(owner, name))
                setattr(owner, name, ours)
                self._wrapped.append((owner, name, before, ours))

    def _unwrap(self) -> None:
        """Take our wrappers off. One that another has wrapped stays, and serves the next run."""
        for entry in list(self._wrapped):
            owner, name, before, ours = entry
            if vars(owner).get(name) is ours:
                self._wrapped.remove(entry)
                setattr(owner, name, before) if before else delattr(owner, name)

    def _writer_for(self, stream: str) -> Callable[[Any], Any]:
        def around(write: Any) -> Any:
            def tapped(text: Any) -> Any:
                if not self._listeners or getattr(self._thread, "muted", False):
                    return write(text)
                written = self._muted(write, text)  # it may pass on to another stream of ours
                if isinstance(record := getattr(text, "record", None), dict):
                    self._hear_loguru(record)
                elif isinstance(text, str):
                    self._hear(stream, text)
                return written

            return tapped

        return around

    def _unheard(self, flush: Any) -> Any:
        return lambda: flush() if getattr(self._thread, "muted", False) else self._muted(flush)

    def _hear(self, stream: str, text: str) -> None:
        with self._lock:
            lines = self._screens[stream].feed(text)
        self._emit(stream, lines)

    def _handling(self, call_handlers: Any) -> Any:
        @wraps(call_handlers)
        def tapped(logger: logging.Logger, record: logging.LogRecord) -> None:
            if not self._listeners or getattr(self._thread, "muted", False):
                call_handlers(logger, record)
                return
            self._follow_streams()  # or a handler would flush their lines unheard
            self._muted(call_handlers, logger, record)
            if _is_filtered_out(logger, record):
                return
            with suppress(Exception):  # bad arguments, which logging has reported
                text = record.getMessage() + _trace(record.exc_info)
                self._emit("log", [text], record.levelname, record.name)

        return tapped

    def _hear_loguru(self, record: Any) -> None:
        """A record comes through our sink, through a stream, or both."""
        seen = record.get("time"), record.get("message")
        if seen != self._last_record and not getattr(self._thread, "muted", False):
            self._last_record = seen
            with suppress(Exception):
                text = record["message"] + _trace(record["exception"])
                self._emit("log", [text], record["level"].name, record["name"])

    def _drain(self, take: Callable[[Screen], list[str]]) -> None:
        for stream, screen in self._screens.items():
            # Its holder may be what a signal handler has interrupted, to wait for this thread.
            if self._lock.acquire(timeout=1):
                try:
                    lines = take(screen)
                finally:
                    self._lock.release()
                self._emit(stream, lines)

    def _emit(self, stream: str, lines: list[str], *origin: str | None) -> None:
        """Give lines to the listeners. Not under our lock: a run may warn while it has its own."""
        for line in lines:
            text = as_text(line[: 4 * MAX_LINE])
            body = events.encode(Console(events.now(), stream, text, *origin))
            for listener in self._listeners:
                with suppress(Exception):  # a run that cannot write must not break print()
                    self._muted(listener, body)

    def _muted(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._thread.muted = True
            return call(*arguments)
        finally:
            self._thread.muted = False


def _buffer_of(stream: Any) -> Any:
    """Return a stream's binary buffer. None if it is no text file, or is detached."""
    return stream.buffer if isinstance(stream, io.TextIOWrapper) else None


def _is_filtered_out(logger: logging.Logger, record: logging.LogRecord) -> bool:
    """Some loggers, such as a notebook kernel's, take everything and leave it to their handlers."""
    handlers: list[logging.Handler] = []
    current: logging.Logger | None = logger
    while current:
        handlers += (h for h in current.handlers if not isinstance(h, logging.NullHandler))
        current = current.parent if current.propagate else None
    return bool(handlers) and all(record.levelno < handler.level for handler in handlers)


def _trace(exception: Any) -> str:
    lines = traceback.format_exception(*exception) if exception and exception[0] else []
    return ("\n" + "".join(lines)).rstrip()


tap = _Tap()
