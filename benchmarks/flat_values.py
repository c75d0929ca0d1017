"""What much text, many keys and many small arrays cost, at the usual size and at ten times that.

Arguments choose among the tables `text`, `readers`, `keys` and `arrays`. Each figure of memory is
the peak of a new process, as Linux reports it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

from common import WORK, print_machine, print_table

from runstore.history.format import commit as commits

Figures = dict[tuple[str, str], float]  # by label and target

_SCRIPT = """
import json, random, resource, sys, psutil, runstore
from pathlib import Path
root, steps = sys.argv[1], int(sys.argv[2])
def init():
    run = runstore.init(id="r", store=root, quiet=True, capture=False)
    run.register(state={{}})
    return run
{code}
process, children = psutil.Process(), resource.getrusage(resource.RUSAGE_CHILDREN)
peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(json.dumps({{
    "peak": int(peak) * 1024 / 1e6,
    "child": children.ru_maxrss * 1024 / 1e6,
    "read": process.io_counters().read_chars / 1e6,
    "cpu": sum(process.cpu_times()[:2]),
}}))
"""
_WRITE_TEXT = """
    random.seed(0)
    words = ["".join(random.choices("etaoinshrdlu", k=random.randint(2, 9))) for _ in range(5000)]
    corpus = " ".join(random.choices(words, k=2_000_000))
    with init() as run:
        for step in range(steps):
            start = step * 32_000 % (len(corpus) - 32_000)
            run.log({"sample": corpus[start : start + 32_000], "loss": 1 / (step + 1)}, step)
            if step == steps - 10:
                run.checkpoint(step)
"""
_WRITE_KEYS = """
    keys = [f"gradients/model.layers.{n // 100}.expert{n % 100}/norm" for n in range(10_000)]
    with init() as run:
        for step in range(steps):
            run.log({key: random.random() for key in keys}, step)
            if step == steps - 10:
                run.checkpoint(step)
"""
_RESUME = "with init() as run: assert run.restore() == steps - 10"


def measure(code: str, root: Path, steps: int) -> dict[str, float]:
    script = _SCRIPT.format(code=textwrap.dedent(code))
    output = subprocess.check_output([sys.executable, "-c", script, str(root), str(steps)])
    figures: dict[str, float] = json.loads(output)
    return figures


def commit_in(root: Path) -> Path:
    (path,) = root.glob("runs/r/*.commit")
    return path


def parquet_written(root: Path) -> float:
    """In MB. Replaced parts stay for an hour, so the folder has all that was written."""
    return sum(path.stat().st_size for path in root.glob("runs/r/*.parquet")) / 1e6


def amplification(root: Path) -> float:
    kept = (root / "runs/r" / part.name for part in commits.read(commit_in(root)).parts)
    return parquet_written(root) * 1e6 / sum(path.stat().st_size for path in kept)


def text(root: Path, steps: int) -> Figures:
    writer, ratio = measure(_WRITE_TEXT, root, steps), amplification(root)
    load = measure("runstore.open(root).run('r').load('sample', steps // 2)", root, steps)
    before = parquet_written(root)
    resume = measure(_RESUME, root, steps)
    rewritten = parquet_written(root) - before
    finish = measure("with init() as run: run.log({'sample': 'x' * 32_000})", root, steps)
    return {
        ("Compactor, peak MB", "< 400"): writer["child"],
        ("Trainer with `finish`, peak MB", ""): writer["peak"],
        ("Parquet written / kept", "≤ 3"): ratio,
        ("`load` of one text, peak MB", "< 300"): load["peak"],
        ("`load` of one text, MB read", "flat"): load["read"],
        ("A resume that supersedes 9 texts, peak MB", "flat"): resume["peak"],
        ("A resume that supersedes 9 texts, MB written", "flat"): rewritten,
        ("One more text and `finish`, peak MB", "flat"): finish["peak"],
        ("One more text and `finish`, MB read", "flat"): finish["read"],
        ("One more text and `finish`, CPU s", "flat"): finish["cpu"],
    }


def readers(root: Path, steps: int) -> Figures:
    measure(_WRITE_TEXT, root, steps)
    garbage = """
        with runstore.init(id="garbage", store=root, quiet=True, capture=False) as run:
            run.log({"array": [0.5] * 1000})
    """
    measure(garbage, root, steps)
    calls = {
        "`verify`": "assert not store.verify()",
        "`gc`": "store.delete('garbage'); assert store.gc().files",
        "`push`": "store.push(Path(root).with_name('copy'))",
        "`export`": "store.run('r').export(Path(root).with_name('export'))",
        "A scan of the view `texts`": "store.sql('select sum(strlen(text)) from texts')",
    }
    return {
        (f"{label}, peak MB", "flat"): figures["peak"]
        for label, call in calls.items()
        for figures in [measure(f"store = runstore.open(root); {call}", root, steps)]
    }


def keys(root: Path, steps: int) -> Figures:
    writer, ratio = measure(_WRITE_KEYS, root, steps), amplification(root)
    size, resume = commit_in(root).stat().st_size, measure(_RESUME, root, steps)
    return {
        ("The commit, MB", "< 4"): size / 1e6,
        ("Parquet written / kept", "≤ 3"): ratio,
        ("Compactor, peak MB", "flat"): writer["child"],
        ("A resume that supersedes 9 steps, MB read", "flat"): resume["read"],
        ("A resume that supersedes 9 steps, CPU s", "flat"): resume["cpu"],
    }


def arrays(root: Path, steps: int) -> Figures:
    code = """
        with init() as run:
            for step in range(steps):
                run.log({"array": [random.random() for _ in range(100)]}, step)
    """
    measure(code, root, steps)
    return {
        ("Blobs", "0"): sum(path.is_file() for path in root.glob("blobs/**/*")),
        ("Files of the run", ""): len(list(root.glob("runs/r/*"))),
    }


TABLES: dict[str, tuple[str, Callable[[Path, int], Figures], int]] = {
    "text": ("32 kB of text a step", text, 10_000),
    "readers": ("Reading all of that text", readers, 3_000),
    "keys": ("10,000 keys a step", keys, 300),
    "arrays": ("An array of 100 floats a step", arrays, 2_000),
}


def figures_of(case: Callable[[Path, int], Figures], steps: int) -> Figures:
    folder = Path(tempfile.mkdtemp(dir=WORK))
    try:
        return case(folder / "store", steps)
    finally:
        shutil.rmtree(folder)


def main() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    print_machine("pyarrow", "duckdb")
    for name in sys.argv[1:] or TABLES:
        title, case, steps = TABLES[name]
        usual, tenfold = figures_of(case, steps), figures_of(case, 10 * steps)
        header = [title, f"{steps:,} steps", f"{10 * steps:,} steps", "Target"]
        print_table(header, [[row[0], usual[row], tenfold[row], row[1]] for row in usual])


if __name__ == "__main__":
    main()
