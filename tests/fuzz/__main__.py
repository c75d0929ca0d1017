"""Fuzz one decoder with atheris: `python -m tests.fuzz TARGET [libFuzzer's options]`."""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["runstore.events", "runstore.storage", "runstore.values", "runstore.history"]
):
    from runstore.storage import fs
    from tests.fuzz.targets import Targets

if len(sys.argv) < 2 or sys.argv[1] not in Targets.NAMES:
    sys.exit(f"name a target: {' '.join(Targets.NAMES)}")
warnings.simplefilter("ignore")
fs.sync = fs.sync_folder = lambda _: None
name = sys.argv[1]
# libFuzzer ends the process without Python's exit, so the folder is under one that git ignores.
os.makedirs("build", exist_ok=True)
folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-", dir="build")).absolute()
targets = Targets(folder)
(corpus := folder / "corpus").mkdir()
for number, seed in enumerate(targets.seeds[name]):
    (corpus / str(number)).write_bytes(seed)
options = [f"-artifact_prefix={folder}/", "-rss_limit_mb=2048", "-timeout=120", *sys.argv[2:]]
atheris.Setup([sys.argv[0], *options, str(corpus)], getattr(targets, name))
atheris.Fuzz()
