"""Each tracker, used the usual way. `peers.py` runs this in the tracker's own environment.

trackers.py NAME write STEPS     one run, in the working directory
trackers.py NAME start STEPS     the same, timed from the moment that the run is open
trackers.py NAME stop STEPS      a run at a trainer's pace, whose process then stops to be killed
trackers.py NAME count KEY       how many values of the key that run has left
trackers.py NAME fill FILE       the runs in a JSON file
trackers.py NAME best KEY        each run's highest value and config, the tracker's fastest way
"""

import json
import os
import random
import signal
import sqlite3
import statistics
import struct
import sys
import time
from collections.abc import Callable
from glob import glob
from typing import Any

Config = dict[str, Any]
Log = Callable[[dict[str, float], int], object]
Opened = tuple[Log, Callable[[], object]]  # and what ends the run
Best = list[tuple[float, Any]]

KEYS = [f"train/metric{n}" for n in range(10)]
PACE = 0.005  # seconds between the steps of a run that is to be killed


def open_runstore(name: str, config: Config) -> Opened:
    import runstore

    run = runstore.init("bench", name, config, store="data", quiet=True)
    return run.log, run.finish


def open_expman(name: str, config: Config) -> Opened:
    import expman

    run = expman.Experiment("bench", name, base_dir="data")
    run.log_params(config)
    return run.log_vector, run.close


def open_trackio(name: str, config: Config) -> Opened:
    import trackio

    trackio.init(project="bench", name=name, config=config)
    return trackio.log, trackio.finish


def open_wandb(name: str, config: Config) -> Opened:
    import wandb

    os.makedirs("data", exist_ok=True)
    run = wandb.init(project="bench", name=name, config=config, dir="data")
    return run.log, run.finish


def open_tensorboard(name: str, config: Config) -> Opened:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(f"data/{name}")
    with open(f"data/{name}/config.json", "w") as file:
        json.dump(config, file)

    def log(values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return log, writer.close


def open_mlflow(name: str, config: Config) -> Opened:
    import mlflow

    os.makedirs("data", exist_ok=True)
    mlflow.set_tracking_uri("sqlite:///data/mlflow.db")
    mlflow.start_run(run_name=name)
    mlflow.log_params(config)
    return mlflow.log_metrics, mlflow.end_run


def open_aim(name: str, config: Config) -> Opened:
    import aim

    run = aim.Run(repo="data", experiment="bench")
    run["config"] = config
    return lambda values, step: run.track(values, step=step), run.close


def open_jsonl(name: str, config: Config) -> Opened:
    os.makedirs("data", exist_ok=True)
    file = open(f"data/{name}.jsonl", "w")  # noqa: SIM115
    file.write(json.dumps(config) + "\n")

    def log(values: dict[str, float], step: int) -> None:
        file.write(json.dumps({"step": step, "time": time.time(), **values}) + "\n")
        file.flush()

    return log, file.close


def open_bare(name: str, config: Config) -> Opened:
    os.makedirs("data", exist_ok=True)
    fd, line = os.open("data/bare", os.O_WRONLY | os.O_CREAT | os.O_APPEND), bytes(256)
    return lambda values, step: os.write(fd, line), lambda: os.close(fd)


def count_of_runstore(key: str) -> int:
    import runstore

    return len(runstore.open("data").metrics([key]))


def count_of_expman(key: str) -> int:
    import expman

    return sum(row.get(key) is not None for row in expman.read_metrics("data/bench/run"))


def count_of_trackio(key: str) -> int:
    from trackio.sqlite_storage import SQLiteStorage

    return len(SQLiteStorage.get_metric_values("bench", "run", key))


def count_of_wandb(key: str) -> int:
    """Offline, wandb has no reader. So this runs in runstore's environment, with its importer."""
    import runstore

    os.mkdir("imported")
    (store := runstore.open("imported")).import_("data")
    return len(store.metrics([key]))


def count_of_tensorboard(key: str) -> int:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = EventAccumulator("data/run", {"scalars": 0}).Reload()
    return len(run.Scalars(key)) if key in run.Tags()["scalars"] else 0


def count_of_mlflow(key: str) -> int:
    query = "select count(*) from metrics where key = ?"
    return sqlite3.connect("data/mlflow.db").execute(query, [key]).fetchone()[0]


def count_of_aim(key: str) -> int:
    from aim.storage.context import Context

    metrics = (run.get_metric(key, Context({})) for run in indexed_aim().iter_runs())
    return sum(len(metric.values.values_list()) for metric in metrics if metric)


def count_of_jsonl(key: str) -> int:
    with open("data/run.jsonl") as file:
        return sum(key in json.loads(line) for line in file)


def count_of_bare(key: str) -> int:
    return os.path.getsize("data/bare") // 256


def best_of_expman(key: str) -> Callable[[], Best]:
    import expman

    def one(path: str) -> tuple[float, Any]:  # load_runs has only the latest values
        return max(row[key] for row in expman.read_metrics(path)), expman.load_config(path)

    return lambda: [one(run["path"]) for run in expman.load_runs("data")]


def best_of_trackio(key: str) -> Callable[[], Best]:
    database = sqlite3.connect("data/bench.db")
    query = f"""
        select best, config from configs join (
            select run_id, max(json_extract(cast(metrics as text), '$."{key}"')) as best
            from metrics group by run_id
        ) using (run_id)
    """
    return lambda: database.execute(query).fetchall()


def best_of_mlflow(key: str) -> Callable[[], Best]:
    database = sqlite3.connect("data/mlflow.db")  # search_runs has only the latest values
    query = """
        select best, (select json_group_object(key, value) from params where run_uuid = m.run_uuid)
        from (select run_uuid, max(value) as best from metrics where key = ? group by run_uuid) m
    """
    return lambda: database.execute(query, [key]).fetchall()


def indexed_aim() -> Any:
    import aim
    from aim.sdk.index_manager import RepoIndexManager

    repo = aim.Repo("data")
    for run in repo.list_all_runs():
        RepoIndexManager.get_index_manager(repo).index(run)
    return aim.Repo("data")


def best_of_aim(key: str) -> Callable[[], Best]:
    from aim.storage.context import Context

    repo, context = indexed_aim(), Context({}).idx
    return lambda: [  # from the maximum that it keeps for each metric
        (run.meta_run_tree["traces", context, key, "max"], run["config"])
        for run in repo.iter_runs()
    ]


def best_of_tensorboard(key: str) -> Callable[[], Best]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loaded = {path: EventAccumulator(path, {"scalars": 0}) for path in glob("data/*")}

    def one(path: str) -> tuple[float, Any]:
        with open(f"{path}/config.json") as file:  # Reload reads only what is new
            return max(e.value for e in loaded[path].Reload().Scalars(key)), json.load(file)

    return lambda: list(map(one, loaded))


def best_of_jsonl(key: str) -> Callable[[], Best]:
    def one(path: str) -> tuple[float, Any]:
        with open(path) as file:
            config, *rows = map(json.loads, file)
        return max(row[key] for row in rows), config

    return lambda: list(map(one, glob("data/*.jsonl")))


def best_of_runstore(key: str) -> Callable[[], Any]:
    import runstore

    store = runstore.open("data")
    return lambda: store.best(key)


def rows_of(steps: str) -> list[dict[str, float]]:
    draw, as_float32 = random.Random(0).random, struct.Struct("f")
    return [
        {key: as_float32.unpack(as_float32.pack(draw()))[0] for key in KEYS}
        for _ in range(int(steps))
    ]


def write(name: str, steps: str, pause: float = 1) -> dict[str, float]:
    """`pause` is the seconds for what opening the run has left to the background."""
    if name == "tensorboard":
        import torch  # noqa: F401  (which the script has loaded anyway)
    rows = rows_of(steps)
    began = time.perf_counter()
    log, finish = globals()[f"open_{name}"]("run", {"lr": 0.1})
    opened = time.perf_counter()
    time.sleep(pause)
    first = time.perf_counter()
    for step, row in enumerate(rows):
        log(row, step)
    logged = time.perf_counter()
    finish()
    finished = time.perf_counter()
    paths = [os.path.join(at, file) for at, _, files in os.walk("data") for file in files]
    size = sum(os.path.getsize(path) for path in paths if not os.path.islink(path))
    return {
        "step": (logged - first) / len(rows) * 1e6,
        "open": (opened - began) * 1e3,
        "finish": (finished - logged) * 1e3,
        "bytes": size / len(rows) / len(KEYS),
    }


def start(name: str, steps: str) -> dict[str, float]:
    return write(name, steps, pause=0)


def stop(name: str, steps: str) -> None:
    log, _ = globals()[f"open_{name}"]("run", {"lr": 0.1})
    for step, row in enumerate(rows_of(steps)):
        time.sleep(PACE)
        log(row, step)
    os.kill(os.getpid(), signal.SIGSTOP)


def count(name: str, key: str) -> int:
    return globals()[f"count_of_{name}"](key)


def fill(name: str, path: str) -> None:
    with open(path) as file:
        runs = json.load(file)
    for number, (config, rows) in enumerate(runs):
        log, finish = globals()[f"open_{name}"](f"run{number}", config)
        if name == "mlflow":  # the same rows, without a transaction for each step
            import mlflow

            points = [(k, v, 0, step) for step, row in enumerate(rows) for k, v in row.items()]
            batch = [mlflow.entities.Metric(*point) for point in points]
            mlflow.MlflowClient().log_batch(mlflow.active_run().info.run_id, batch)
        else:
            for step, row in enumerate(rows):
                log(row, step)
        finish()


def best(name: str, key: str) -> dict[str, Any]:
    ask, times = globals()[f"best_of_{name}"](key), []
    for _ in range(22):
        began = time.perf_counter()
        found = ask()
        times.append((time.perf_counter() - began) * 1e3)
    values = list(found["value"]) if name == "runstore" else [value for value, _ in found]
    return {"first": times[0], "warm": statistics.median(times[1:]), "values": values}


if __name__ == "__main__":
    tracker, task, argument = sys.argv[1:]
    tasks = {each.__name__: each for each in (write, start, stop, count, fill, best)}
    result = tasks[task](tracker, argument)
    with open("result.json", "w") as out:
        json.dump(result, out)
