"""The config file that lies beside a log."""

import os
from pathlib import Path
from typing import Any

from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.values.config import config_files
from runstore.values.config.plain import merged, plain_config

# Where several give a name, the later wins.
_STEMS = ("hyp", "opt", "params", "hyperparameters", "args", "config", "hparams")
NAMES = [stem + suffix for stem in _STEMS for suffix in (".toml", ".json", ".yml", ".yaml")]


def beside(folder: Path, reading: Reading) -> dict[str, Any]:
    """Merge the config files in a folder. One that cannot be read is reported and skipped."""
    present = {name.lower(): folder / name for name in sorted(os.listdir(folder))}
    paths = [folder / ".hydra/config.yaml", *(present[name] for name in NAMES if name in present)]
    config: dict[str, Any] = {}
    for path in filter(Path.is_file, paths):
        with reading.trying(path):
            with path.open("rb") as file:
                refuse_pointer(file.read(100))
            values = config_files.read(path, reading.encoding, "--encoding")
            config = merged(config, plain_config(values))
    return config
