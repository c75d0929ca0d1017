"""A whole import of TensorBoard scalars beside TensorBoard's own reader, which only reads them."""

import importlib.util
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.scalar import metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

import runstore

POINTS = int(sys.argv[1]) if sys.argv[1:] else 200_000
KEYS = 10
REPEATS = 3


def write(folder: Path, in_tensors: bool) -> None:
    folder.mkdir()
    draw, start = random.Random(0).random, time.time()
    about = metadata.create_summary_metadata("", "")
    with (folder / f"events.out.tfevents.{int(start)}.host").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
        for n in range(POINTS):
            content = {"simple_value": draw()}
            if in_tensors:
                content = {"tensor": make_tensor_proto(draw()), "metadata": about}
            summary = Summary(value=[Summary.Value(tag=f"train/metric{n % KEYS}", **content)])
            event = Event(wall_time=start + n / 1000, step=n // KEYS, summary=summary)
            writer.write(event.SerializeToString())


def accumulate_scalars(folder: Path) -> int:
    found = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return sum(len(found.Scalars(tag)) for tag in found.Tags()["scalars"])


def accumulate_tensors(folder: Path) -> int:
    found = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return sum(len(found.Tensors(tag)) for tag in found.Tags()["tensors"])


def import_all(folder: Path) -> int:
    return runstore.open(tempfile.mkdtemp(dir=folder.parent)).import_(folder).points


def timed(read: Callable[[Path], int], folder: Path) -> tuple[float, float]:
    """Median seconds by the clock and on the CPU."""
    times = []
    for _ in range(REPEATS):
        start, cpu = time.perf_counter(), time.process_time()
        assert read(folder) == POINTS
        times.append((time.perf_counter() - start, time.process_time() - cpu))
    clock, cpu = map(statistics.median, zip(*times, strict=True))
    return clock, cpu


def main() -> None:
    beside = "with" if importlib.util.find_spec("tensorflow") else "without"
    print(f"{POINTS:,} scalars; TensorBoard {beside} TensorFlow; µs a point\n")
    print("| Written as | EventAccumulator | Import | Ratio | Ratio of CPU time |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as top:
        for name, reader in (("PyTorch", accumulate_scalars), ("TF2", accumulate_tensors)):
            write(folder := Path(top, name), in_tensors=name == "TF2")
            theirs, ours = timed(reader, folder), timed(import_all, folder)
            costs = " | ".join(f"{clock / POINTS * 1e6:.1f}" for clock, _ in (theirs, ours))
            print(f"| {name} | {costs} | {theirs[0] / ours[0]:.1f} | {theirs[1] / ours[1]:.1f} |")


if __name__ == "__main__":
    main()
