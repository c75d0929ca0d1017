"""Configs from YAML, JSON and TOML files, and back to YAML and JSON. Nothing in them is run."""

import json
import re
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError, NoFileError, storage_errors
from runstore.values import output_files, text_files

_YAML = (".yaml", ".yml")
# YAML 1.1 leaves 1e-3 as text. Not "1234e56", which may be a commit's hash.
EXPONENT = re.compile(r"[+-]?(\d(\.\d*)?[eE]\d\d?|(\d+\.?\d*|\.\d+)[eE][+-]\d+)$", re.ASCII)
# Up to a line's value. Text that is copied from a page may have no-break spaces there.
_NAME = re.compile(r'^[ \xa0]*(?:(?:[\w.-]+|"[\w.-]+")[ \xa0]*[:=][ \xa0]*)?', re.MULTILINE)


def read(path: Path, encoding: str | None = None, flag: str | None = None) -> dict[Any, Any]:
    """Read a config file. `encoding` and `flag` are as for `text_files.decode`."""
    suffix = path.suffix.lower()
    if suffix not in (*_YAML, ".json", ".toml"):
        raise InvalidError(f"config {str(path)!r} is not a .yaml, .json or .toml file")
    with storage_errors(f"read {path}"):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise NoFileError(f"there is no config file {path}") from None
    try:
        text = re.sub(r"\r+\n|\r", "\n", text_files.decode(content, encoding, flag))
        text = _NAME.sub(lambda name: name[0].replace("\xa0", " "), text)
        if suffix == ".toml":
            import tomllib

            values = tomllib.loads(text)
        else:
            values = _from_yaml(text) if suffix in _YAML else text_files.from_json(text)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict | None):
        raise InvalidError(
            f"{path} must hold names with their values, not a {type(values).__name__}"
        )
    return values or {}


def write(config: dict[str, Any], path: Path) -> None:
    """Write a config as YAML or JSON, as the path's suffix says."""
    if path.suffix.lower() in _YAML:
        import yaml

        text = yaml.dump(
            config, Dumper=_with_floats(yaml.SafeDumper), sort_keys=False, allow_unicode=True
        )
    elif path.suffix.lower() == ".json":
        text = json.dumps(config, ensure_ascii=False, indent=2) + "\n"
    else:
        raise InvalidError(f"cannot export a config to {path.name!r}: end it in .yaml or .json")
    output_files.write(path, [text.encode()])


def _with_floats(base: Any) -> Any:
    kind: Any = type(base.__name__, (base,), {})
    kind.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("+-.0123456789"))
    return kind


def _from_yaml(text: str) -> Any:
    import yaml

    from runstore.values.config.yaml_data import DataLoader

    try:
        return yaml.load(text, _with_floats(DataLoader))
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "")) from None
