"""`wandb.init`: its arguments, settings and variables as those of a run."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runstore.compat import api_keys, log_dirs
from runstore.compat.link import Link, stored
from runstore.compat.names import as_id
from runstore.compat.unsupported import ignoring, refuse, warn_once
from runstore.compat.wandb import current
from runstore.compat.wandb.live_run import Labels, Run
from runstore.compat.wandb.run_config import readable
from runstore.errors import InvalidError

# Each argument's name among the settings, and its variable.
_SOURCES = {
    "entity": ("entity", "WANDB_ENTITY"),
    "project": ("project", "WANDB_PROJECT"),
    "dir": ("root_dir", "WANDB_DIR"),
    "id": ("run_id", "WANDB_RUN_ID"),
    "name": ("run_name", "WANDB_NAME"),
    "notes": ("run_notes", "WANDB_NOTES"),
    "tags": ("run_tags", "WANDB_TAGS"),
    "group": ("run_group", "WANDB_RUN_GROUP"),
    "job_type": ("run_job_type", "WANDB_JOB_TYPE"),
    "mode": ("mode", "WANDB_MODE"),
    "resume": ("resume", "WANDB_RESUME"),
    "reinit": ("reinit", "WANDB_REINIT"),
    "save_code": ("save_code", "WANDB_SAVE_CODE"),
    "console": ("console", "WANDB_CONSOLE"),
    "disabled": ("disabled", "WANDB_DISABLED"),
    "disable_code": ("disable_code", "WANDB_DISABLE_CODE"),
    "disable_git": ("disable_git", "WANDB_DISABLE_GIT"),
    "silent": ("silent", "WANDB_SILENT"),
    "quiet": ("quiet", "WANDB_QUIET"),
}
_RESUME = {"allow": "allow", "auto": "allow", "must": "must", "never": "never", None: "allow"}

_opened: list[Run] = []


class Settings:
    """wandb.Settings. Only those count that repeat an argument of `init` or stop capturing."""

    def __init__(self, **settings: Any) -> None:
        api_keys.note(settings.pop("api_key", None))
        vars(self).update(settings)

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def generate_id(length: int = 8) -> str:
    """Make a random id, in W&B's style."""
    return "".join("abcdefghijklmnopqrstuvwxyz0123456789"[byte % 36] for byte in os.urandom(length))


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Iterable[str] | None = None,
    config: Any = None,
    config_exclude_keys: Iterable[str] | None = None,
    config_include_keys: Iterable[str] | None = None,
    allow_val_change: bool | None = None,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    force: bool | None = None,
    reinit: bool | str | None = None,
    resume: bool | str | None = None,
    resume_from: str | None = None,
    fork_from: str | None = None,
    save_code: bool | None = None,
    tensorboard: bool | None = None,
    sync_tensorboard: bool | None = None,
    monitor_gym: bool | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    anonymous: Any = None,
    magic: Any = None,
) -> Run:
    """Open a run in the default store. What is not given comes from `settings`, or WANDB_*.

    Of the modes only "disabled" differs from the others: it writes nothing.
    """
    ignoring("wandb.init", fork_from=fork_from, monitor_gym=monitor_gym, magic=magic)
    settings = Settings(**settings) if isinstance(settings, Mapping) else settings or Settings()
    chosen = _chosen(locals(), settings)
    if previous := _make_way(chosen["reinit"]):
        return previous
    values = _defaults() | ({} if config is None else _config_of(config))
    if config_include_keys is not None:
        values = {key: values[key] for key in config_include_keys if key in values}
    for key in config_exclude_keys or ():
        values.pop(key, None)
    swept = _sweep_parameters(settings)
    values |= swept
    back_to = None
    if resume_from:
        if not (place := re.fullmatch(r"(.+)\?_step=(\d+)", resume_from)):
            raise InvalidError(f"resume_from is 'ID?_step=STEP', not {resume_from!r}")
        chosen["id"], chosen["resume"], back_to = place[1], "must", int(place[2])
    run = _open(chosen, values, back_to)
    run.config._locked.update(swept)
    own = {"project": run.project, "run_id": run.id, "mode": chosen["mode"] or "offline"}
    run.settings = Settings(**vars(settings) | own | {"run_name": run.name})
    if sync_tensorboard or tensorboard or settings.sync_tensorboard:
        log_dirs.sync_to(run._link)
    if chosen["reinit"] != "create_new" or current.get() is None:
        current.choose(run)
    _opened[:] = [*(other for other in _opened if other._link.is_owner), run]
    return run


def _chosen(arguments: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    chosen = {}
    for name, (setting, variable) in _SOURCES.items():
        sources = arguments.get(name), getattr(settings, setting), os.environ.get(variable)
        value = next((value for value in sources if value not in (None, "")), None)
        is_label = name in ("entity", "project", "id", "name", "notes", "group", "job_type")
        if is_label and value is not None:
            value = str(value)
        elif isinstance(value, str) and name == "tags":
            value = value.split(",")
        elif isinstance(value, str) and name != "dir":
            value = {"true": True, "1": True, "false": False, "0": False}.get(value.lower(), value)
        chosen[name] = value
    chosen["resume"] = "auto" if chosen["resume"] is True else chosen["resume"] or None
    if chosen["resume"] not in _RESUME:
        raise InvalidError(
            f"resume is 'allow', 'auto', 'must' or 'never', not {chosen['resume']!r}"
        )
    return chosen


def _make_way(reinit: object) -> Run | None:
    """Finish open runs as `reinit` asks, or return the one that `init` is to return."""
    if reinit in (None, "default"):
        reinit = "ipykernel" in sys.modules
    own = [run for run in _opened if run._link.is_owner]
    if reinit in (True, "finish_previous"):
        for run in own:
            run.finish()
    elif reinit != "create_new" and own:
        warn_once("wandb.init() returns the open run: finish() it first, or pass reinit=True")
        return own[-1]
    return None


def _open(chosen: dict[str, Any], config: dict[str, Any], back_to: int | None) -> Run:
    disabled = chosen["mode"] == "disabled" or chosen["disabled"] is True
    run_id, project, resume = chosen["id"], chosen["project"], chosen["resume"]
    note = Path(chosen["dir"] or ".", "wandb", "runstore-resume.id")
    remembers = resume == "auto" and not (run_id or disabled)
    if remembers:
        with suppress(OSError):
            last = stored(noted := note.read_text())
            if last and last["status"] not in ("finished", "running"):
                run_id = noted if project in (None, last["project"]) else None
    if resume == "must" and not run_id:
        resume = None
    tags = chosen["tags"] and list(map(str, chosen["tags"]))
    link = Link(
        project,
        run_id and as_id(run_id),
        alone=not run_id,
        name=chosen["name"],
        config=config,
        resume=_RESUME[resume],
        tags=tags,
        group=chosen["group"],
        notes=chosen["notes"],
        capture=_capture_of(chosen),
        disabled=disabled,
        quiet=chosen["silent"] is True or chosen["quiet"] is True,
    )
    if remembers:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(link.id)
    resumed = link.run.resumed and bool(resume or not run_id)  # RUNSTORE_RUN_ID always resumes
    if link.run.resumed and not resumed:
        warn_once(
            f"run {run_id!r} exists, and resume is not set: its steps count from 0 again, and "
            "values logged at a step supersede the earlier ones there"
        )
    if back_to is not None:
        link.run.rewind(back_to)
    given = (chosen[name] for name in ("entity", "group", "job_type", "notes"))
    labels = Labels(run_id or link.id, tuple(tags or ()), *given)
    return Run.opened(link, labels, config, resumed)


def _capture_of(chosen: dict[str, Any]) -> list[str]:
    """Choose what to capture. What a script keeps from W&B is kept from the store too."""
    off = {
        "provenance": chosen["disable_git"] is True,
        "source": chosen["disable_code"] is True or chosen["save_code"] is False,
        "console": chosen["console"] == "off",
        "system": False,
    }
    return [name for name, is_off in off.items() if not is_off]


def _defaults() -> dict[str, Any]:
    paths = ["config-defaults.yaml"] if os.path.isfile("config-defaults.yaml") else []
    paths += filter(None, os.environ.get("WANDB_CONFIG_PATHS", "").split(","))
    return {key: value for path in paths for key, value in _config_of(path).items()}


def _sweep_parameters(settings: Settings) -> dict[str, Any]:
    """The values that the agent of a real sweep, which started this script, has chosen for it."""
    if path := settings.sweep_param_path or os.environ.get("WANDB_SWEEP_PARAM_PATH"):
        return _config_of(path)
    if settings.sweep_id or os.environ.get("WANDB_SWEEP_ID"):
        refuse("Joining a sweep by its id", "Unset WANDB_SWEEP_ID and pass the values as config")
    return {}


def _config_of(config: Any) -> dict[str, Any]:
    values = readable(config)
    if not isinstance(config, str | os.PathLike):
        return values
    values.pop("wandb_version", None)
    return {
        key: entry["value"] if isinstance(entry, dict) and "value" in entry else entry
        for key, entry in values.items()
    }
