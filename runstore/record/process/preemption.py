"""Noting a scheduler's signal, so that training can stop at the end of its step."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from runstore.errors import InvalidError, StateError
from runstore.record.process.ranks import process_group

_DEFAULTS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes that start meanwhile do not die of a warning that is sent to the whole job.

    SIGTERM is left alone, since it is also how their parent ends them.
    """
    handlers = {n: signal.getsignal(n) for n in signal.valid_signals() if n != signal.SIGTERM}
    ours = [n for n, h in handlers.items() if isinstance(getattr(h, "__self__", None), Preemption)]
    if not (ours and hasattr(signal, "pthread_sigmask")):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ours)  # a child inherits the mask
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Preemption:
    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}  # the handlers that ours stands in for
        self._caught = 0
        self.active = False

    def catch(self, signals: Sequence[Any]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise StateError("only the main thread can catch signals")
        self.active = True
        if (
            len(signals) == 1
            and isinstance(signals[0], Iterable)
            and not isinstance(signals[0], str)
        ):
            signals = list(signals[0])
        for number in signals or _DEFAULTS:
            try:
                if signal.getsignal(number) != self._handle:
                    self._earlier[number] = signal.signal(number, self._handle)
            except (OSError, TypeError, ValueError) as error:
                raise InvalidError(f"cannot catch the signal {number!r}: {error}") from None

    def signal_caught(self, all_ranks: bool) -> int:
        """Its number, or 0. With `all_ranks`, one that any rank has caught."""
        if not self.active:
            raise StateError("no signal is being caught: call catch_preemption() first")
        if not (all_ranks and (distributed := process_group())):
            return self._caught
        # Such as "cuda:nccl" or "cpu:gloo,cuda:gloo". A bare "cuda" is the current GPU.
        devices = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
        device = "cpu" if "cpu" in devices else devices[0]
        caught = sys.modules["torch"].tensor(self._caught, device=device)
        distributed.all_reduce(caught, distributed.ReduceOp.MAX)
        return int(caught)

    def release(self) -> None:
        self.active = False
        for number in list(self._earlier):
            self._put_back(number)

    def after_fork(self) -> None:
        """A forked worker must still die when its pool terminates it."""
        if signal.SIGTERM in self._earlier:
            self._put_back(signal.SIGTERM)

    def _put_back(self, number: int) -> None:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(number) == self._handle:
            earlier = self._earlier[number]
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._caught, earlier = number, self._earlier.get(number)
        if earlier is signal.default_int_handler and self.active:
            return
        if callable(earlier):
            earlier(number, frame)
        elif not self.active and earlier != signal.SIG_IGN:  # we could not be taken out
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
