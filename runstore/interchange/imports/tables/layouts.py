"""The layouts that runstore knows. The first that recognises a file gets it."""

from datetime import UTC

from runstore.interchange.imports.tables import reshaping
from runstore.interchange.imports.tables.layout import Layout

_SPLITS = "train|training|val|valid|validation|eval|test"

PLAIN = Layout(
    "any", is_a_tool=False, restarts="split"
)  # a table that none of the others recognises

LAYOUTS = (
    Layout(
        "DVCLive",
        subfolder="plots/metrics",
        parts=r"plots/metrics/(?P<key>.+)\.tsv",
        columns=("step",),
        summary="metrics.json",
        files=r"plots/(images|sklearn|custom)/.+",
    ),
    Layout(
        "Sacred",
        parts=r"(metrics|info)\.json",
        unparsed="info.json",
        accepts=reshaping.has_series,
        marks=("run.json", "config.json", "cout.txt"),
        reshape=reshaping.by_series,
        zone=UTC,
        files=r"cout\.txt|info\.json",
        details="run.json",
        labels={
            "group": "experiment.name",
            "notes": "meta.comment",
            "status": "status",
            "began": "start_time",
            "ended": "stop_time",
            "traceback": "fail_trace",
            "result": "result",
            "files": "artifacts",
        },
    ),
    Layout(
        "mmengine",
        log=(r"scalars\.json", r"\d{8}_\d{6}\.json"),
        columns=("step",),
        reshape=reshaping.with_validation_times,
        config=("config.py",),
        wrapper="vis_data",
    ),
    Layout(
        "Ray Tune",
        log=(r"result\.json", r"progress\.csv"),
        columns=("training_iteration", "trial_id"),
        marks=("result.json", "params.json", "params.pkl"),
        event_tags="ray/tune/",
        step="training_iteration",
        omit=(
            *("config", "date", "done", "hostname", "node_ip", "pid", "trial_id", "warmup_time"),
            *("experiment_id", "experiment_tag", "checkpoint_dir_name", "should_checkpoint"),
            *("iterations_since_restore", "time_since_restore", "timesteps_since_restore"),
        ),
        details=reshaping.last_failure,
        labels={"group": "parent", "status": "status", "traceback": "traceback"},
    ),
    Layout(
        "Stable-Baselines3",
        log=(r"progress\.csv", r"progress\.json"),
        parts=r"(.+\.)?monitor\.csv",
        columns=("time/total_timesteps|l",),
        reshape=reshaping.by_episode,
        step="time/total_timesteps",
    ),
    Layout(
        "Spinning Up",
        log=(r"progress\.txt",),
        columns=("epoch",),
        labels={"group": "config.exp_name"},
    ),
    Layout("timm", log=(r"summary\.csv",), columns=("epoch", "train_loss"), restarts="split"),
    Layout(
        "fastai",
        log=(r"history\.csv",),
        columns=("epoch", "train_loss", "time"),
        reshape=reshaping.with_seconds,
        restarts="continue",  # each fit counts from 0, as the two of fine_tune() do
    ),
    Layout(
        "TensorBoard's downloads",
        parts=r"run-(?P<run>.+)-tag-(?P<key>.+)\.csv",
        columns=("wall_time", "step", "value"),
        only_given=True,
        are_downloads=True,
    ),
    Layout(
        "W&B's downloads",
        parts=r".+\.[ct]sv",
        accepts=reshaping.is_from_wandb,
        only_given=True,
        are_downloads=True,
        reshape=reshaping.by_wandb_run,
        labels={
            "group": "group",
            "notes": "notes",
            "tags": "tags",
            "status": "state",
            "began": "created",
            "seconds": "runtime",
        },
    ),
    Layout(
        "a table for training, and one for validation",
        parts=rf"(?P<run>.+[_.-])?(?P<prefix>{_SPLITS})(?P<run_>[_.-].+)?\.([ct]sv|jsonl?)",
        is_a_tool=False,
        min_files=2,
        only_given=True,
        columns=("(global.)?step|iter|iteration|epoch",),
        restarts="split",
    ),
)
