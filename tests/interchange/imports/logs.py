"""Small logs in the layout of each tool. tests/golden/imported was made of these, so they stay."""

import json

from tests.interchange.imports.files import event_file, scalar, write


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def ray_row(n):
    usual = {"done": False, "trial_id": "a1", "date": f"2024-05-01_09-00-0{n}", "pid": 7}
    return {"loss": n / 4, "training_iteration": n, "timestamp": 1714554000 + n, **usual}


MMENGINE = lines({"loss": 1.5, "step": 50}, {"accuracy/top1": 40.0, "step": 1})
SERIES = {"steps": [10, 20], "timestamps": ["2024-05-01T09:00:00", "2024-05-01T09:01:00"]}
LOGS = {
    "dvclive": {
        "plots/metrics/train/loss.tsv": "step\tloss\n0\t0.9\n1\t0.7\n",
        "plots/metrics/eval/loss.tsv": "step\tloss\n0\t1.1\n1\t0.8\n",
        "metrics.json": '{"train": {"loss": 0.7}, "eval": {"loss": 0.8}, "step": 1, "best": 3}',
        "params.yaml": "batch: 4\n",
    },
    "sacred": {
        "metrics.json": json.dumps({"loss": SERIES | {"values": [0.9, 0.6]}}),
        "config.json": '{"betas": {"py/tuple": [1, 2]}}',
    },
    "mmengine": {
        "vis_data/scalars.json": MMENGINE,
        "vis_data/20240501_090000.json": MMENGINE,
        "vis_data/config.py": "model = dict(depth=50, sizes=(1, 2), made=open('made', 'w'))\n",
    },
    "sb3": {
        "progress.csv": "rollout/ep_rew_mean,time/total_timesteps\n10.5,512\n14.0,1024\n",
        "0.monitor.csv": '#{"t_start": 1700000000.0, "env_id": "A"}\nr,l,t\n1.0,10,1\n3.0,30,3\n',
        "1.monitor.csv": '#{"t_start": 1700000000.5, "env_id": "A"}\nr,l,t\n2.0,20,1\n',
    },
    "spinningup": {
        "progress.txt": "Epoch\tAverageEpRet\n0\t-10.5\n1\t-8.25\n",
        "config.json": '{"exp_name": "ppo"}',
    },
    "ray": {
        "result.json": lines(*(ray_row(n) | {"config": {"lr": 0.1}} for n in (1, 2))),
        "progress.csv": "loss,training_iteration,trial_id\n0.25,1,a1\n0.5,2,a1\n",
        "params.json": '{"lr": 0.1}',
    },
    "timm": {"summary.csv": "epoch,train_loss\n0,2\nepoch,train_loss\n1,1\n"},
    "fastai": {"history.csv": "epoch,train_loss,time\n0,3,00:05\n1,2,01:05\n0,1,1:00:00\n"},
    "chart": {
        "export.csv": (
            '"Step","red - loss","red - loss__MIN","red - loss__MAX","blue - loss"\n'
            '"0","2","2","2","3"\n"1","1","1","1",""\n'
        )
    },
    "runs": {
        "export.csv": (
            '"Name","State","Notes","Tags","Created","Runtime","lr","acc"\n'
            '"red","finished","-","a, b","2024-05-01T09:00:00.000Z","60","0.1","0.7"\n'
            '"blue","failed","Hm","","2024-05-02T09:00:00.000Z","5","0.01","0.8"\n'
        )
    },
    "downloads": {
        f"run-base-tag-{key}.csv": f"Wall time,Step,Value\n1700000000.5,1,{value}\n"
        for key, value in (("loss", 2), ("acc", 0.5))
    },
    "pair": {"train_log.csv": "epoch,loss\n0,2\n1,1\n", "val_log.csv": "epoch,loss\n1,3\n"},
    "seeds": {"metrics.csv": "seed,epoch,loss\n1,0,5\n2,0,7\n1,1,4\n2,1,6\n"},
    "again": {"metrics.csv": "epoch,loss\n0,5\n1,4\n0,7\n1,6\n"},
    "dates": {"metrics.csv": "step,timestamp,loss\n1,2024/03/04 10:00:00,2.5\n"},
    "updates": {"loss.csv": "num_updates,loss\n10,2\n20,1\n"},
    "twice": {"metrics.csv": "step,loss\n0,0.1\n1,0.2\n"},
    "spaces": {},
}
EVENTS = {
    "ray": {".": [scalar(n, n, n / 4, "ray/tune/loss") for n in (1, 2)]},
    "twice": {".": [scalar(1, 0, 0.1), scalar(2, 1, 0.2), scalar(2, 0, -1, "hp_metric")]},
    "spaces": {
        ".": [scalar(1, 0, 0.5, "lr")],
        "my loss/a": [scalar(1, 0, 1, "my_loss")],
        "my loss/b": [scalar(1, 0, 2, "my_loss")],
    },
}


def write_logs(*names):
    """Write the logs with these names, or all, each into a folder under `logs`."""
    for name in names or LOGS:
        for path, content in LOGS[name].items():
            write(f"logs/{name}/{path}", content)
        for folder, events in EVENTS.get(name, {}).items():
            event_file(f"logs/{name}/{folder}", 0, events)


def shape(store):
    """The steps and values of each key, by the run's name."""
    runs = {name: {} for name in store.runs()["name"]}
    query = "select name, key, m.step, value from metrics m join runs using (run_id) order by seq"
    for name, key, step, value in store.sql(query).rows():
        runs[name].setdefault(key, []).append((step, round(value, 6)))
    assert len(runs) == len(store.runs()), "two runs have one name"
    return runs
