"""Queries on large stores, each beside DuckDB on the bare Parquet files. Name stores to choose."""

import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import duckdb
import psutil
import stores
from common import median_ms, print_machine, print_table

import runstore
from runstore.cli import listing

KEY = "val/metric1"
BEST = f"select run_id, max(value) from BARE where key = '{KEY}' and live group by all"
CURVE = "select step, value from {} where run_id = '{}' and key = '" + KEY + "'"
MEAN = "select run_id, avg(value) from {} where key = '" + KEY + "' group by all"
JOIN = f"""select r.config.lr::double, avg(s.max) from summary s join runs r using (run_id)
           where s.key = '{KEY}' group by all"""
LIVE = "(from BARE where live)"

# What is asked of the store, and the baseline.
Query = tuple[Callable[[runstore.Store], object], str | None]
QUERIES: dict[str, Query] = {
    "`runs()`": (lambda store: store.runs(), None),
    "`best`": (lambda store: store.best(KEY), BEST),
    "`summary` joined with `runs`": (lambda store: store.sql(JOIN), BEST),
    "One curve, `metrics()`": (
        lambda store: store.metrics(KEY, "run0"),
        CURVE.format(LIVE, "run0"),
    ),
    "One curve, SQL": (
        lambda store: store.sql(CURVE.format("metrics", "run0")),
        CURVE.format(LIVE, "run0"),
    ),
    "One key of all runs, aggregated": (
        lambda store: store.sql(MEAN.format("metrics")),
        MEAN.format(LIVE),
    ),
}
USUAL = ("large", "many", "wide")

FILTERS = {"project": "bench", "status": "finished", "config": {"lr": 0.01, "opt.name": "adam"}}
# What reads every run: in a process that has asked before, and as arguments of a new Python.
OF_ALL_RUNS: dict[str, tuple[Callable[[runstore.Store], object], list[str]]] = {
    "`ls`": (lambda _: listing.ls(), ["-m", "runstore", "ls"]),
    "`best`, the command": (lambda _: listing.best(KEY), ["-m", "runstore", "best", KEY]),
    "`best`": (
        lambda store: store.best(KEY),
        ["-c", f"import runstore; runstore.open().best({KEY!r})"],
    ),
    "A filtered `runs()`": (
        lambda store: store.runs(**FILTERS),
        ["-c", f"import runstore; runstore.open().runs(**{FILTERS!r})"],
    ),
}


def first_query(folder: Path, label: str) -> list[float]:
    """Milliseconds from open() to the answer, and the peak megabytes, in a new process."""
    command = [sys.executable, __file__, "--first", str(folder), label]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def measure_first(folder: str, label: str) -> None:
    runstore.Store  # noqa: B018  (the imports are not counted)
    start = time.perf_counter()
    QUERIES[label][0](runstore.open(folder))
    took = time.perf_counter() - start
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([took * 1e3, int(status["VmHWM"].split()[0]) / 1e3]))


def measure(name: str) -> None:
    folder, size = stores.get(name), stores.SIZES[name]
    store, bare, rows = runstore.open(folder), duckdb.connect(), []
    files = f"read_parquet('{folder}/runs/*/*.metrics.parquet')"
    time.sleep(2)  # a folder that has just changed is listed anew by each query
    for label, (ask, baseline) in QUERIES.items():
        if size.runs == 1 and "curve" not in label:
            continue
        warm, base = median_ms(lambda ask=ask: ask(store)), None
        if baseline:
            query = baseline.replace("BARE", files)
            base = median_ms(lambda query=query: bare.sql(query).to_arrow_table(), repeats=3)
        rows.append([label, warm, base, base and warm / base, *first_query(folder, label)])
    print_table([str(size), "Warm, ms", "Bare DuckDB, ms", "Ratio", "First, ms", "Peak, MB"], rows)


def seconds(work: Callable[[], object]) -> list[float]:
    """The least of three wall times, and of three CPU times, with those of child processes."""

    def clocks() -> tuple[float, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    times = []
    for _ in range(3):
        before = clocks()
        work()
        times.append([end - start for start, end in zip(before, clocks(), strict=True)])
    return list(map(min, zip(*times, strict=True)))


def measure_all_runs(name: str) -> None:
    """A new process is timed from its start to its exit, with its output going to a pipe."""
    folder, rows = stores.get(name), []
    store, variables = runstore.open(folder), os.environ | {"RUNSTORE_DIR": str(folder)}
    time.sleep(2)
    store.runs()  # which brings the index up to date
    for label, (ask, arguments) in OF_ALL_RUNS.items():
        with patch.object(runstore, "open", lambda _: store), redirect_stdout(io.StringIO()):
            warm = seconds(partial(ask, store))
        command = [sys.executable, *arguments]
        start = partial(subprocess.run, command, env=variables, stdout=subprocess.PIPE, check=True)
        rows.append([label, *warm, *seconds(start)])
    header = [f"{stores.SIZES[name].runs:,} runs", "Warm, s", "CPU", "New process, s", "CPU"]
    print_table(header, [*rows, ["Target, at 100,000 runs", 1, None, 5, None]])


def measure_live(runs: int = 20, steps: int = 20_000, more: int = 100) -> None:
    row, rows = dict.fromkeys(stores.keys_of(10), 0.5), []
    with tempfile.TemporaryDirectory() as folder:
        opened = [runstore.init(store=folder, capture=False, quiet=True) for _ in range(runs)]
        store, process = runstore.open(folder), psutil.Process()
        for count in (steps, more, more, 0):
            before = process.io_counters().write_chars
            for run in opened:
                for _ in range(count):
                    run.log(row)
            counters, start = process.io_counters(), time.perf_counter()
            store.best(KEY)
            took = (time.perf_counter() - start) * 1e3
            read = process.io_counters().read_chars - counters.read_chars
            label = f"`best` after {count:,} more steps each"
            rows.append([label, (counters.write_chars - before) / 1e3, read / 1e3, took])
        for run in opened:
            run.finish()
    print_table([f"{runs} live runs", "Written, kB", "Read, kB", "ms"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first"]:
        measure_first(*sys.argv[2:])
    else:
        print_machine("duckdb", "polars", "pyarrow")
        for wanted in sys.argv[1:] or [*USUAL, "live"]:
            if wanted == "live":
                measure_live()
                continue
            if wanted != "many-x10":  # which has too many files to time bare DuckDB on
                measure(wanted)
            if wanted.startswith("many"):
                measure_all_runs(wanted)
