"""Where the benchmarks keep what is slow to make, and how they time and print."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

WORK = Path(os.environ.get("BENCH_DIR") or Path(__file__).parents[1] / ".bench").absolute()


def median_ms(work: Callable[[], object], repeats: int = 9) -> float:
    """After one call that is not counted."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def print_machine(*packages: str) -> None:
    versions = "".join(f", {name} {version(name)}" for name in packages)
    print(
        f"Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores{versions}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, with three significant digits."""
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
