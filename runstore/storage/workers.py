"""Spreading hashing, compression and I/O over a few threads. All three release the GIL."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

# Each has up to 60 MB in memory. More threads than cores hide the waits for fsync.
THREADS = 6

_Item = TypeVar("_Item")


def each(work: Callable[[_Item], object], items: Iterable[_Item], *, alone: bool = False) -> None:
    """Do all the work, or raise its first failure. No thread outlives the call.

    Items are drawn one at a time as threads come free. Not a ThreadPoolExecutor, which takes no
    work once the main thread has ended, when a background save may be under way.
    """
    source, lock, failures = iter(items), threading.Lock(), list[BaseException]()

    def serve() -> None:
        try:
            while not failures:
                with lock:
                    try:
                        item = next(source)
                    except StopIteration:
                        return
                work(item)
                del item
        except BaseException as error:
            failures.append(error)

    helpers: list[threading.Thread] = []
    try:
        for _ in range(0 if alone else THREADS - 1):
            helper = threading.Thread(target=serve, name="runstore-worker", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # a limit on threads, or Python is exiting
                break
            helpers.append(helper)
        serve()
    except BaseException as error:
        failures.append(error)
    for helper in helpers:
        helper.join()
    if failures:
        raise next((f for f in failures if not isinstance(f, Exception)), failures[0])
