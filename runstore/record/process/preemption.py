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
    """Keep processes that start in the block from dying of a signal that the run catches.

    A scheduler sends it to the whole job. SIGTERM is left alone: their parent ends them with it.
    """
    handlers = {n: signal.getsignal(n) for n in signal.valid_signals() if n != signal.SIGTERM}
    caught = [
        n for n, h in handlers.items() if isinstance(getattr(h, "__self__", None), Preemption)
    ]
    if not (caught and hasattr(signal, "pthread_sigmask")):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, caught)  # a child inherits the mask
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def highest_of_all_ranks(number: int) -> int:
    """Return the highest number that any rank of the process group gives, in a collective call."""
    distributed = process_group()
    # Such as "cuda:nccl" or "cpu:gloo,cuda:gloo". A bare "cuda" is the current GPU.
    devices = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    highest = sys.modules["torch"].tensor(number, device=device)
    distributed.all_reduce(highest, distributed.ReduceOp.MAX)
    return int(highest)


def _requeues(number: int, handler: Any) -> bool:
    """Whether a signal's handler is submitit's, which requeues the job and exits, or calls that."""
    if isinstance(other := getattr(handler, "__self__", None), Preemption):
        return _requeues(number, other._earlier.get(number))
    return getattr(handler, "__qualname__", "") == "SignalHandler.checkpoint_and_try_requeue"


class Preemption:
    """Catches a scheduler's signals, and remembers which one came."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}  # the handlers that ours stands in for
        self._caught = 0
        self._put_off = 0  # a signal whose earlier handler waits for the end of the run
        self._is_holding = False
        self.active = False

    def catch(self, signals: Sequence[Any]) -> None:
        """Install the handler for these signals, or for SIGTERM, SIGUSR1 and submitit's."""
        if threading.current_thread() is not threading.main_thread():
            raise StateError("only the main thread can catch signals")
        self.active = True
        only = signals[0] if len(signals) == 1 else None
        if isinstance(only, Iterable) and not isinstance(only, str):  # they came as one list
            signals = list(only)
        submitits = [n for n in signal.valid_signals() if _requeues(n, signal.getsignal(n))]
        for number in signals or [*_DEFAULTS, *submitits]:
            try:
                if signal.getsignal(number) != self._handle:
                    self._earlier[number] = signal.signal(number, self._handle)
            except (OSError, TypeError, ValueError) as error:
                raise InvalidError(f"cannot catch the signal {number!r}: {error}") from None

    def signal_caught(self) -> int:
        """Return the signal that has come, or 0."""
        if not self.active:
            raise StateError("no signal is being caught: call catch_preemption() first")
        return self._caught

    def release(self) -> None:
        """Put the earlier handlers back."""
        self.active = False
        for number in list(self._earlier):
            self._put_back(number)

    def cancel_requeue(self) -> None:
        """Forget that submitit's signal has come."""
        self._put_off = 0

    @property
    def will_requeue(self) -> bool:
        """Whether submitit's signal has come, and its handler waits."""
        return bool(self._put_off)

    @contextmanager
    def holding_requeue(self) -> Iterator[None]:
        """Put `requeue_if_due` off until the end of the block."""
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
            self.requeue_if_due()

    def requeue_if_due(self) -> None:
        """Call submitit's handler if its signal has come, unless the script is over anyway."""
        if self._is_holding:
            return
        number, self._put_off, main = self._put_off, 0, threading.main_thread()
        if number and threading.current_thread() is main and main.is_alive():
            self._earlier[number](number, None)

    def after_fork(self) -> None:
        """Put SIGTERM's handler back: a forked worker must die when its pool terminates it."""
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
        if self.active and _requeues(number, earlier):
            self._put_off = number
        elif callable(earlier):
            earlier(number, frame)
        elif not self.active and earlier != signal.SIG_IGN:  # `release` could not remove us
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
