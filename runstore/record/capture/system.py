"""Readings of this process and its machine."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from runstore.record.capture import gpu


class Sampler:
    """Takes the readings for the view `system`."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._earlier: tuple[float, float] | None = None  # the clock, and the CPU time used

    def sample(self) -> dict[str, float]:
        """Read the use of memory, CPU, GPUs and disk. The CPU's is since the last call."""
        readings = memory() | gpu.readings()
        clock, used = now = time.monotonic(), time.process_time()
        if self._earlier:
            busy_cores = (used - self._earlier[1]) / (clock - self._earlier[0])
            readings["process/cpu_percent"] = 100 * busy_cores
        self._earlier = now
        with suppress(OSError):
            readings["host/load"] = psutil.getloadavg()[0]
            readings["disk/free_bytes"] = psutil.disk_usage(str(self._store)).free
        with suppress(AttributeError, OSError, psutil.Error):  # macOS has none
            counters = psutil.Process().io_counters()
            readings["process/read_bytes"] = counters.read_bytes
            readings["process/written_bytes"] = counters.write_bytes
        return readings


def memory() -> dict[str, float]:
    """Read the memory of the process and the host, and torch's on each GPU."""
    readings: dict[str, float] = {}
    with suppress(OSError, psutil.Error):
        readings["process/memory_bytes"] = psutil.Process().memory_info().rss
        readings["host/available_bytes"] = psutil.virtual_memory().available
    # By getattr, because the main thread may be in the middle of importing it.
    cuda = sys.modules.get("torch.cuda")
    if cuda and getattr(cuda, "is_initialized", bool)():
        for index in range(cuda.device_count()):
            if peak := cuda.max_memory_allocated(index):
                readings[f"gpu{index}/torch_bytes"] = cuda.memory_allocated(index)
                readings[f"gpu{index}/torch_peak_bytes"] = peak
    return readings
