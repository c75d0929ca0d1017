"""The path from log() to the log, and what the run remembers of it: its step and last values."""

import struct
import threading
from collections.abc import Callable, Container, Mapping
from functools import partial
from time import time_ns
from typing import Any, Protocol

from msgspec import Raw

from runstore import events
from runstore.errors import InvalidError, warn_once
from runstore.events import Media, Metrics, Text
from runstore.printing import say
from runstore.record.attempt.backlog import BufferedBlobWriter
from runstore.record.attempt.recorder import Recorder
from runstore.record.logging import display
from runstore.record.logging.flatten import Flattened, plain_numbers
from runstore.storage.blobs import Blobs
from runstore.values.scalars import (
    MAX_EXACT,
    MAX_STEP,
    PLAIN_NUMBERS,
    WIDE_INTEGERS,
    as_step,
    as_text,
    check_event_size,
    checked_text,
)

_MAX_SHAPES = 1024
_LEAST_EXACT = -MAX_EXACT

_Keys = tuple[str, ...]
# Keys that have passed the checks, the same encoded, and what packs that many numbers.
_Shape = tuple[_Keys, Any, Callable[..., bytes]]
_Stored = tuple[str, dict[str, Any], str | None]  # kind, meta, blob
_NO_SHAPE: _Shape = (), None, bytes
_encode = events.encode
_are_plain = PLAIN_NUMBERS.issuperset


class Observer(Protocol):
    """Looks at the numbers of each log() call for a while, after they are written."""

    @property
    def is_done(self) -> bool:
        """Whether it needs no more calls."""

    def observe(self, step: int, numbers: Mapping[str, float]) -> None:
        """Take one call's numbers."""


class Logger:
    """Turns log() calls into events, and remembers the highest step and the last values."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._write = recorder.write
        self._lock = recorder.lock
        self._shapes: dict[_Keys, _Shape] = {}
        self._shape = _NO_SHAPE  # the last call's
        self._latest: dict[str, Any] = {}  # a number, or a function that loads the value
        self._loaded: dict[str, Callable[[], Any] | None] = {}  # the same, from before
        self._previous: tuple[_Keys, int] = (), 0  # the last call's keys of numbers, and its step
        self._top: int | None = None
        self._skipped: set[str] = set()
        self._changed: set[str] = set()
        self._warned: set[str] = set()
        self.echoes = recorder.request.echo and recorder.request.speaks
        # The keys with live records from before; None until somebody needs to know.
        self._past: set[str] | None = None if recorder.has_past else set()
        self.observe_with(None)

    def log(self, values: Any, step: Any, prefix: str, suffix: str) -> None:
        """Log values, on a fast path if they are numbers under keys that an earlier call had."""
        # Every operation here shows in the benchmarks. Small integers are quicker to compare with.
        if type(values) is dict and (
            step is None or (type(step) is int and (0 <= step < 1 << 29 or abs(step) <= MAX_STEP))
        ):
            numbers: Any = values
            if prefix != "" or suffix != "":
                numbers = plain_numbers(values, prefix, suffix) or ()
            elif not _are_plain(map(type, values.values())):
                for value in values.values():
                    if (kind := type(value)) not in PLAIN_NUMBERS and not (
                        kind in WIDE_INTEGERS and _LEAST_EXACT <= value <= MAX_EXACT
                    ):
                        numbers = plain_numbers(values, prefix, suffix) or ()
                        break
            if (keys := tuple(numbers)) != (shape := self._shape)[0]:
                shape = self._shape = self._shapes.get(keys, _NO_SHAPE)
            if shape is not _NO_SHAPE:
                try:
                    packed = shape[2](*numbers.values())
                except struct.error:  # a complex tensor, which is named below
                    pass
                else:
                    return self._log_quickly(numbers, shape, packed, step)
        return self.log_anything(values, step, prefix, suffix)

    def log_anything(
        self,
        values: Any,
        step: Any,
        prefix: str,
        suffix: str,
        skip_invalid: bool = False,
        progress: bool = False,
    ) -> None:
        """Log values of any kind, with every check. This is the slow path."""
        call = Flattened(values, checked_text(prefix, "prefix"), checked_text(suffix, "suffix"))
        if step is not None and not (type(step) is int and -MAX_STEP <= step <= MAX_STEP):
            step = as_step(step)
        recorder = self._recorder
        blob_writer = recorder.blob_writer_for_log() if call.others else None
        try:
            self._log_flattened(call, step, blob_writer, progress and not recorder.request.quiet)
        finally:
            if blob_writer:
                recorder.release(blob_writer)
        if self.echoes and (call.numbers or call.others):
            say(display.echo(self._previous[1], call.numbers, call.others))
        try:
            call.report(self._skipped if skip_invalid else None, self._changed)
            if recorder.key_names:
                keys = [*call.numbers, *(key for key, _ in call.others)]
                for message in recorder.key_names.surprises(keys):
                    warn_once(self._warned, message)
        finally:
            self._tell_observer(self._previous[1], call.numbers)

    def observe_with(self, observer: Observer | None) -> None:
        """Show each call to `observer` until it is done. From then on it costs log() nothing."""
        self._observer = observer
        self._log_quickly = self._log_observed if observer else self._log_numbers

    def history(self, key: str) -> list[tuple[int, Any]]:
        """Return each step and live value that this rank has logged under `key`."""
        from runstore.history.checkpoints.results import history

        key, snapshot = checked_text(key, "key"), self._recorder.read()
        shown = self._recorder.key_names.shown(key)
        return history(snapshot, shown, self._recorder.request.rank) if snapshot and shown else []

    @property
    def top(self) -> int | None:
        """The highest live step."""
        self._load_past()
        return self._top

    @property
    def has_logged(self) -> bool:
        """Whether anything was logged since the attempt began, or since history last changed."""
        return bool(self._previous[0] or self._latest)

    def last(self, key: str, default: Any) -> Any:
        """Return this rank's latest live value under `key`, or else `default`."""
        key = checked_text(key, "key")
        if self._recorder.request.resume == "attach":
            self.forget()  # the training may have logged since
        own = self._synonyms_among(key, self._latest)
        value = self._latest.get(own[0]) if own else self._loaded.get(key)
        if len(own) > 1:  # only the log knows which of them came last
            value = self._read_last(key) or value
        elif not own and key not in self._loaded and self._synonyms_among(key, self._load_past()):
            value = self._loaded[key] = self._read_last(key)
        if value is None:
            return default
        return value() if callable(value) else float(value)

    def last_call(self, key: str) -> tuple[object, int, float | None]:
        """Return a token for the last log() call, its step, and its number for `key`, if any."""
        keys, step = call = self._previous
        logged = self._synonyms_among(key, keys)
        return call, step, self.last(key, None) if logged else None

    def forget(self) -> None:
        """Forget the step and the last values, since history has changed."""
        with self._lock:
            self._latest.clear()
            self._loaded.clear()
            self._previous, self._top, self._past = ((), 0), None, None

    def after_fork(self) -> None:
        """Take a new lock: a thread of the parent may have held the old one."""
        self._lock = threading.RLock()

    def _synonyms_among(self, key: str, keys: Container[str]) -> list[str]:
        """List those of `keys` that are this key, or that a correction has made one with it."""
        return [each for each in self._recorder.key_names.synonyms(key) if each in keys]

    def _read_last(self, key: str) -> Callable[[], Any] | None:
        from runstore.history.checkpoints.results import latest

        run, rank = self._recorder.read(), self._recorder.request.rank
        shown = self._recorder.key_names.shown(key)
        record = latest(run, shown, rank=rank) if run and shown else None
        return partial(record.value, run.blobs) if run and record else None

    def _log_numbers(self, numbers: Any, shape: _Shape, packed: bytes, step: int | None) -> None:
        with self._lock:
            if step is None:
                step = self._next_step()
            self._write(_encode(Metrics(time_ns() // 1000, step, shape[1], packed)))
            if self._top is None or step > self._top:
                self._top = step
            self._latest.update(numbers)
            self._previous = shape[0], step

    def _log_observed(self, numbers: Any, shape: _Shape, packed: bytes, step: int | None) -> None:
        with self._lock:
            self._log_numbers(numbers, shape, packed, step)
            step = self._previous[1]
        self._tell_observer(step, numbers)

    def _tell_observer(self, step: int, numbers: Mapping[str, float]) -> None:
        if (observer := self._observer) and numbers:
            try:
                observer.observe(step, numbers)
            finally:
                if observer.is_done:
                    self.observe_with(None)

    def _log_flattened(
        self,
        call: Flattened,
        step: int | None,
        blob_writer: BufferedBlobWriter | None,
        progress: bool,
    ) -> None:
        # Blobs first, and outside the lock, which the background sync needs too.
        others = []
        for key, value in display.tracked(call.others) if progress and blob_writer else call.others:
            with call.refusing(key, value):
                others.append((key, value, self._store(value, blob_writer)))
        with self._lock:
            if others and step is None:
                step = self._next_step()
            if call.numbers:
                self._pack_and_log(call.numbers, step)
            if others and step is not None:
                for key, value, stored in others:
                    with call.refusing(key, value):
                        self._log_other(key, value, stored, step, blob_writer)
                self._previous = tuple(call.numbers), step

    def _pack_and_log(self, numbers: dict[str, float], step: int | None) -> None:
        keys = tuple(numbers)
        if not (shape := self._shapes.get(keys)):
            if len(self._shapes) >= _MAX_SHAPES:
                self._shapes.clear()
            pack = struct.Struct(f"<{len(keys)}d").pack
            shape = self._shapes[keys] = keys, Raw(_encode(keys)), pack
        self._log_numbers(numbers, shape, shape[2](*numbers.values()), step)

    def _store(self, value: Any, blob_writer: BufferedBlobWriter | None) -> _Stored | None:
        """Store a value's blob. Returns None if it needs none."""
        if isinstance(value, str):
            check_event_size(len(value), "the text")
        if isinstance(value, float | str):
            return None
        from runstore.values.media import kinds

        kind = kinds.kind_of(value)
        self._recorder.check_open()
        return kinds.store(kind, value, blob_writer) if blob_writer else None

    def _log_other(
        self,
        key: str,
        value: Any,
        stored: _Stored | None,
        step: int,
        blob_writer: BufferedBlobWriter | None,
    ) -> None:
        if stored and blob_writer:
            event = Media(events.now(), step, key, *stored)
            blob_writer.write(_encode(event))
            self._latest[key] = partial(self._load, event, blob_writer.blobs)
        elif isinstance(value, float):
            self._pack_and_log({key: value}, step)
        else:
            if isinstance(value, str):
                value = as_text(value)
                self._write(_encode(Text(events.now(), step, key, value)))
            self._latest[key] = lambda: value
        self._top = step if self._top is None else max(self._top, step)

    def _load(self, event: Media, blobs: Blobs) -> Any:
        from runstore.values.media.kinds import value_of

        self._recorder.catch_up()
        return value_of(event, blobs)

    def _next_step(self) -> int:
        if self._past is None:
            self._load_past()
        if self._top == MAX_STEP:
            raise InvalidError("there is no step after the highest one: pass step=")
        return 0 if self._top is None else self._top + 1

    def _load_past(self) -> set[str]:
        """Read the highest step and the keys from the run, once, and return the keys."""
        with self._lock:
            if self._past is None:
                past, rank = set[str](), self._recorder.request.rank
                if snapshot := self._recorder.read():
                    past = snapshot.records.logged_keys
                    tops = (self._top, snapshot.records.top_step(rank, as_logged=True))
                    self._top = max((top for top in tops if top is not None), default=None)
                self._past = past
            return self._past
