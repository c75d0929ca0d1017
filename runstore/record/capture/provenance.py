"""Where an attempt came from. No environment variable is stored, but for SLURM's job id."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from runstore import events
from runstore.errors import warn
from runstore.events import Inspected, Launched
from runstore.record.attempt.recorder import Recorder
from runstore.record.capture import git, gpu, inspection
from runstore.record.process import background
from runstore.record.request import Request
from runstore.values import source
from runstore.values.masking import HIDDEN, is_secret_name
from runstore.values.scalars import as_text

_MAX_LEFT_OUT = 1000


def launched(directory: str, arguments: list[str]) -> Launched:
    """Make the event that says how the process was started, without the command's secrets."""
    import platform

    job = os.environ.get("SLURM_JOB_ID")
    return Launched(
        events.now(),
        command=tuple(map(as_text, without_secrets(arguments))),
        directory=as_text(directory),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        slurm_job=job and as_text(job),
    )


def inspect(recorder: Recorder, directory: Path, script: Path | None) -> None:
    """Record the GPUs, packages, git state and source. Only rank 0 records the last two."""
    request = recorder.request
    found = _read(request, directory, script)
    fields = found.get("git", {})
    details = source.Details(found.get("packages", {}), request.mask.text(found.get("diff")))
    if "provenance" in request.capture:
        fields["gpus"] = tuple(gpu.names())
    blob_writer = recorder.blob_writer("values")
    try:
        if "files" in found:
            files = {
                name: source.File(request.mask.content(content), is_executable)
                for name, (content, is_executable) in found["files"].items()
            }
            fields["source"] = source.store(files, blob_writer)
            details.source_files = tuple(sorted(files))
            details.source_left_out = _reported(found["left_out"])
        digest = blob_writer.put(msgspec.msgpack.encode(details), compress=True)
        recorder.write_control(Inspected(events.now(), digest, **fields))
    finally:
        recorder.release(blob_writer)


def own_script(file: str | None) -> Path | None:
    """Return the path of the user's script. None for a tool's, such as pytest or a kernel."""
    if not (file and os.path.isfile(file)):
        return None
    path = Path(os.path.realpath(file))
    in_bin = path.parent == Path(os.path.realpath(Path(sys.executable).parent))
    return None if in_bin or {"site-packages", "dist-packages"} & set(path.parts) else path


def without_secrets(arguments: list[str]) -> list[str]:
    """Hide the values of arguments that are named as secrets, and the credentials in URLs."""
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, is_pair, _ = argument.partition("=")
        if before.startswith("-") and is_secret_name(before) and argument[:1] != "-":
            argument = HIDDEN
        elif is_pair and is_secret_name(name):
            argument = f"{name}={HIDDEN}"
        shown.append(git.without_credentials(argument))
    return shown


def _read(request: Request, directory: Path, script: Path | None) -> dict[str, Any]:
    """Inspect the packages and the project. A project takes long, so another process reads it."""
    repository = None if request.rank else git.top_of(script.parent if script else directory)
    top = repository or (script.parent if script and not request.rank else None)
    import_path = [os.fspath(folder) for folder in sys.path if isinstance(folder, str | Path)]
    wanted, patterns = request.capture, request.source_ignore
    if not top:
        return inspection.inspect(wanted, import_path, None, False, patterns, set())
    arguments = wanted, import_path, str(top), bool(repository), patterns, _open_files(top)
    return background.call_in_process(inspection.inspect, *arguments)


def _open_files(folder: Path) -> set[str]:
    """List the files under a folder that this process has open."""
    import psutil

    inside = os.path.realpath(folder)
    try:
        return {f.path for f in psutil.Process().open_files() if f.path.startswith(inside)}
    except (psutil.Error, OSError):  # as for a handle that has gone stale on NFS
        return set()


def _reported(left_out: dict[str, str]) -> dict[str, str]:
    if cut := [name for name, reason in left_out.items() if reason.startswith("past the limit")]:
        with suppress(Warning):
            warn(
                f"the source snapshot leaves out {cut[0]} and {len(cut) - 1} more, "
                f"{left_out[cut[0]]}: name what it need not hold in source_ignore"
            )
    shallow_first = sorted(left_out.items(), key=lambda item: (item[0].count("/"), item[0]))
    more = len(left_out) - _MAX_LEFT_OUT
    return dict(shallow_first[:_MAX_LEFT_OUT]) | ({"...": f"{more} more"} if more > 0 else {})
